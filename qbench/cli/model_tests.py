"""The options that say which prompts and generations of a model to time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qbench.cli import options

if TYPE_CHECKING:
    from qbench.suites.throughput import ThroughputSpec


def _counts(text: str, default: str) -> Any:
    return typer.Option(metavar="N", help=f"{text} Default: {default}.")


@dataclass
class Tests:
    prompt: Annotated[list[str] | None, _counts("Tokens to read at once; 0 for no such test.", "512")] = None
    generate: Annotated[list[str] | None, _counts("Tokens to generate; 0 for no such test.", "32")] = None
    depth: Annotated[list[str] | None, _counts("Tokens that are in the cache before a test.", "0")] = None
    batch: Annotated[list[str] | None, _counts("Sequences that run together.", "1")] = None
    threads: Annotated[list[str] | None, _counts("Threads to run on.", "all cores")] = None

    def thread_counts(self) -> list[int]:
        from qbench_kernels.codegen.threads import MAX_THREADS, get_num_threads

        counts = options.parse_counts(self.threads, "--threads") if self.threads else [get_num_threads()]
        if max(counts) > MAX_THREADS:
            raise ValueError(f"--threads must be at most {MAX_THREADS}, not {max(counts)}")
        return counts

    def spec(self, sources: Sequence[str]) -> ThroughputSpec:
        from qbench.suites import throughput

        prompts, generations = (
            list(filter(None, options.parse_counts(texts, flag, with_zero=True)))
            for texts, flag in ((self.prompt or "512", "--prompt"), (self.generate or "32", "--generate"))
        )
        if not prompts and not generations:
            raise ValueError("--prompt and --generate are both 0, which leaves nothing to time")
        return throughput.ThroughputSpec(
            prompts=prompts,
            generations=generations,
            depths=options.parse_counts(self.depth or "0", "--depth", with_zero=True),
            batches=options.parse_counts(self.batch or "1", "--batch"),
            threads=self.thread_counts(),
            models=throughput.open_models(sources),
        )

"""`qbench throughput`."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from qbench._terminal import printable
from qbench.bench.definition import Benchmark
from qbench.cli import options, output, recording
from qbench.cli.model_tests import Tests


@options.with_groups
def throughput(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="GGUF files, or Hub names as in org/repo:Q4_K_M. With --text, checkpoints too.",
        ),
    ],
    *,
    tests: Tests,
    requests: Annotated[
        list[str] | None,
        typer.Option(metavar="N", help="Time so many requests of mixed lengths instead, beside the peers."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Embed or rerank its paragraphs instead, beside the peers."),
    ] = None,
    iters: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Timed runs of each test. Default: 10, or 3 with --requests or --text."
        ),
    ] = None,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also time llama.cpp, OpenVINO and the other engines.")
    ] = False,
    ik_lib: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="ik_llama.cpp's libllama.so, or its llama-bench; implies --peers. Default: $IK_LLAMA_LIB.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Time only engines with this in their name.")
    ] = None,
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Time whole models' prompts, generation and embedding, beside their peers.

    --prompt, --generate, --depth, --batch, --requests and --threads take lists, as in --depth 0,4096.
    """
    from qbench._errors import import_for_models
    from qbench.suites import throughput as suite
    from qbench.suites import throughput_requests

    named = {"text": text, "requests": requests, **vars(tests)}
    given = [f"--{name}" for name, value in named.items() if value and name != "threads"]
    if (text or requests) and given[1:]:
        raise ValueError(f"{given[0]} is a test of its own, so it takes no {given[1]}")
    counts = tests.thread_counts()
    if ik_lib and not ik_lib.is_file():
        raise ValueError(f"there is no ik_llama.cpp library or program at {ik_lib}")
    import_for_models("transformers")
    time = functools.partial(
        _time, threads=counts, only=options.parse_list(only), outputs=outputs, save=not no_save
    )
    if text:
        from qbench.suites import throughput_texts

        with tempfile.TemporaryDirectory(prefix="qbench-", ignore_cleanup_errors=True) as folder:
            time(throughput_texts.benchmark(sources, text, counts, Path(folder)), iters or 3)
    elif requests:
        sizes = options.parse_counts(requests, "--requests")
        if max(sizes) > throughput_requests.MOST_REQUESTS:
            raise ValueError(f"--requests must be at most {throughput_requests.MOST_REQUESTS:,}")
        time(throughput_requests.benchmark(suite.open_models(sources), sizes, counts, ik_lib), iters or 3)
    else:
        spec = replace(tests.spec(sources), peers=peers or ik_lib is not None, ik_library=ik_lib)
        time(spec.benchmark(), iters or 10)


def _time(
    benchmark: Benchmark,
    iters: int,
    *,
    threads: list[int],
    only: list[str],
    outputs: recording.Outputs,
    save: bool,
) -> None:
    from qbench.bench import runner
    from qbench.bench.settings import Settings
    from qbench.cli import throughput_table

    benchmark.samples = iters
    cases, settings = benchmark.instances(), Settings(iters, warmup=0, only=only, roofline=True)
    models = dict.fromkeys(case.config.parameters["model"] for case in cases)
    print(output.machine_line(threads), end="\n\n", flush=True)

    with recording.recorded(" ".join(["throughput", *models]), outputs, save=save) as saved:
        try:
            with output.progress() as show, contextlib.closing(runner.results(cases, settings)) as results:
                for number, case in enumerate(cases, 1):
                    show(f"[{number}/{len(cases)}] {throughput_table.title(case.config.parameters)}")
                    entries = next(results)
                    if not entries[0].parameters["implementation"] and not entries[0].failed:
                        raise ValueError(f"--only left nothing to time: {entries[0].message}")
                    saved.add(entries)
        finally:
            if saved.record.entries:
                print(throughput_table.render(saved.record.entries), flush=True)
    entries = saved.record.entries
    if broken := [entry for entry in entries if entry.failed and entry.parameters.get("kind") != "peer"]:
        print(f"Error: {printable(broken[0].name)}: {printable(broken[0].message)}", file=sys.stderr)
        raise typer.Exit(1)
    if not any(entry.timing for entry in entries):
        raise ValueError(f"nothing was timed: {entries[0].message}")


COMMANDS = (throughput,)
GROUP = "Models"

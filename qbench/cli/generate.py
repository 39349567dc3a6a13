"""`qbench generate`."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from qbench._terminal import without_controls
from qbench.cli import options, output

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, as in org/repo:Q4_K_M, or a checkpoint to run in floats."
    ),
]
Precision = Annotated[str, typer.Option(metavar="int8|float", help="Whether activations are quantized.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: all cores.")]


_MAX_TOKENS = 128  # after a prompt


def generate(
    source: Model,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to continue. Without one, a conversation.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, by the chat template.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The most tokens to add. Default: 128 after --prompt."),
    ] = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample within this much probability.")] = 0.95,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="For sampling.")] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A smaller model that guesses ahead, or none. Default: lookup."),
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="PATH", help="A PEFT folder or a llama.cpp LoRA file.")
    ] = None,
    precision: Precision = "int8",
    device: Device = "cpu",
    threads: Threads = None,
) -> None:
    """Stream a model's text, and report tokens per second. Under torchrun, the model is sharded."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be finite and not negative; got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1; got {top_p}")
    precision = options.parse_choices(precision, "--precision", ("int8", "float"))[0]
    is_sharded = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if prompt is None and (is_sharded or sys.stdin is None):
        raise ValueError("a conversation needs standard input, and no torchrun; give --prompt")
    from qbench._evaluate.writers import open_writer

    start = time.perf_counter()
    writer = open_writer(
        source, precision, device, threads, is_sharded=is_sharded, draft=draft, adapter=adapter
    )
    loaded = f"loaded in {output.figure(time.perf_counter() - start)} s"
    is_silent = is_sharded and os.environ["RANK"] != "0"

    def answer(given: Any, limit: int | None, pieces: list[str]) -> str:
        """Write it, and give the report on it."""
        ids, times = writer.encode(given), [time.perf_counter()]
        if (room := writer.context - len(ids)) < 1:
            raise ValueError(f"the prompt's {len(ids)} tokens fill the context of {writer.context}")

        def put(text: str) -> None:
            times.append(time.perf_counter())
            pieces.append(text)
            if not is_silent:
                _write(text)

        new, cached = writer.write(ids, put, min(room, limit or room), temperature, top_p, seed)
        return _summary(len(ids), cached, new, [*times, time.perf_counter()])

    if prompt is None:
        writer.encode([_turn("user", "Hello")])  # a model that cannot chat says so before anyone types
        print(loaded, file=sys.stderr)
        _converse(lambda turns, pieces: answer(turns, max_tokens, pieces))
        return
    report = answer([_turn("user", prompt)] if chat else prompt, max_tokens or _MAX_TOKENS, [])
    writer.close()
    if not is_silent:
        _write("\n")
        print(f"\n{loaded}\n{report}", file=sys.stderr)


def _converse(answer: Callable[[list[dict[str, str]], list[str]], str]) -> None:
    """Each line of standard input is a turn. In a terminal, Ctrl-C ends only the answer."""
    turns, is_typed = list[dict[str, str]](), sys.stdin.isatty()
    while True:
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        asked, pieces = [*turns, _turn("user", line)], list[str]()
        try:
            report = answer(asked, pieces)
        except (KeyboardInterrupt, ValueError) as error:
            if not is_typed:
                raise
            report = without_controls(f"Error: {error}") if isinstance(error, ValueError) else "interrupted"
        if pieces:
            turns = [*asked, _turn("assistant", "".join(pieces))]
        _write("\n")
        print(report.replace("\n", "; "), file=sys.stderr)


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(without_controls(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def _summary(prompt: int, cached: int, new: int, times: list[float]) -> str:
    # The first new token comes with the prompt, so the rate of generation is that of the others.
    start, first, end = times[0], times[1], times[-1]
    rate = f", {output.figure((new - 1) / (end - first))} tokens/s" if new > 1 and end > first else ""
    reused = f" ({cached} cached)" * bool(cached)
    return (
        f"prompt: {prompt} tokens{reused}, {output.figure((prompt - cached) / (first - start))} tokens/s\n"
        f"generated: {new} tokens{rate}"
    )


COMMANDS = (generate,)
GROUP = "Models"

"""`qbench quantize`."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qbench.cli import output
from qbench.cli.inspect import printable, shape_text, size_text

if TYPE_CHECKING:
    from qbench._quantizer.pipeline import Step


def quantize(
    source: Annotated[
        str, typer.Argument(help="A float GGUF file or a Hugging Face checkpoint, by path or Hub name.")
    ],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    format: Annotated[
        str, typer.Option(metavar="MIX", help="One of llama.cpp's mixes, such as q4_k_m, q8_0 or f16.")
    ] = "q4_k_m",
    tensor_type: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=TYPE",
            help="A type for the tensors whose GGUF names match a regular expression, as in attn_v=q8_0. "
            "May be repeated; the first match counts.",
        ),
    ] = None,
    imatrix_name: Annotated[
        str | None, typer.Option("--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix.")
    ] = None,
    pure: Annotated[bool, typer.Option("--pure", help="Give every matrix the mix's base type.")] = False,
    allow_requantize: Annotated[
        bool, typer.Option("--allow-requantize", help="Accept a source that is quantized already.")
    ] = False,
    pre_tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="tokenizer.ggml.pre, where it is not recognized.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="[default: the physical cores]")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the types, and write nothing.")] = False,
) -> None:
    """Quantize a model into a GGUF file, and print each tensor's error."""
    import qbench
    from qbench._families.mixes import find_mix
    from qbench._hub import expanded, fetch_if_gguf
    from qbench._quantizer import pipeline
    from qbench._quantizer.imatrix import read_imatrix
    from qbench.gguf._writer import checked_target

    mix, overrides = find_mix(format), list(map(pipeline.Override.parse, tensor_type or ()))
    if threads is not None:
        qbench.set_num_threads(threads)
    out, imatrix = expanded(out), expanded(fetch_if_gguf(imatrix_name)) if imatrix_name else None
    target = checked_target(out)
    importance = read_imatrix(imatrix) if imatrix else None
    model = pipeline.open_source(fetch_if_gguf(source), pre_tokenizer)
    if target.exists() and any(map(target.samefile, filter(None, [*model.files, imatrix]))):
        raise ValueError(f"{out} is one of the inputs; write to another file")
    steps = pipeline.plan(
        model, mix, overrides=overrides, imatrix=importance, pure=pure, requantize=allow_requantize
    )
    metadata = pipeline.output_metadata(model, mix, imatrix)
    if not dry_run:
        done = [0, *itertools.accumulate(math.prod(step.source.shape) for step in steps)]
        with _unwinding_on_signals(), output.progress() as show:

            def announce(index: int) -> None:
                name, kind = printable(steps[index].source.name), steps[index].type.name
                show(f"[{index + 1}/{len(steps)}] {done[index] / done[-1]:4.0%} {name} to {kind}")

            pipeline.carry_out(out, steps, metadata, announce)
    _report(steps, measured=not dry_run, guided=bool(imatrix))
    total = pipeline.output_size(steps, metadata)
    print(f"With its header, the file takes {size_text(total)} ({total:,} bytes).")
    print("Nothing was written." if dry_run else f"Wrote {printable(str(out))} as {mix.name}.")


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Let `kill` and a closed terminal remove the partial file, as Ctrl-C does."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]  # not under nohup
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _report(steps: list[Step], measured: bool, guided: bool) -> None:
    def error(*some: Step) -> str:
        total = sum(step.squared_weights for step in some)
        return f"{sum(step.squared_error for step in some) / total:.2e}" if total else "-"

    rows = [
        (
            printable(step.source.name),
            shape_text(step.source.shape),
            step.source.type.name,
            step.type.name + f" (for {step.wanted})" * (step.wanted != step.type.name),
            size_text(step.nbytes),
            error(step),
        )
        for step in steps
    ]
    print(output.table(("tensor", "shape", "from", "to", "size", "NMSE"), rows), end="\n\n")
    size, weights = sum(step.nbytes for step in steps), sum(math.prod(step.source.shape) for step in steps)
    print(f"{weights:,} weights in {size_text(size)}: {8 * size / weights:.2f} bits each.")
    if measured and any(step.squared_weights for step in steps):
        print(f"NMSE (squared error over squared weights) of all converted tensors: {error(*steps)}.")
    if fallbacks := sum(step.wanted != step.type.name for step in steps):
        print(f"{fallbacks} tensors have a fallback type, since the mix's blocks do not fill their rows.")
    if guided:
        packed = [step for step in steps if step.converts and step.type.block_size > 1]
        covered = sum(step.importance is not None for step in packed)
        print(f"The importance matrix covers {covered} of the {len(packed)} quantized tensors.")


COMMANDS = (quantize,)
GROUP = "Models"

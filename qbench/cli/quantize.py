"""`qbench quantize`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qbench.cli import output
from qbench.cli.inspect import printable, shape_text, size_text

if TYPE_CHECKING:
    from qbench._quantizer.measured import Measurements
    from qbench._quantizer.pipeline import Step

_MIX = "q4_k_m"
_TOKENS = 16384
_NAMES_SHOWN = 8


def quantize(
    source: Annotated[
        str, typer.Argument(help="A float GGUF file or a Hugging Face checkpoint, by path or Hub name.")
    ],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    format: Annotated[
        str | None,
        typer.Option(metavar="MIX", help=f"One of llama.cpp's mixes, such as q8_0 or f16. [default: {_MIX}]"),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES", help="In place of a mix: the best types for a file of this size, as in 4GB."
        ),
    ] = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Round for the least error in the model's outputs on a text.")
    ] = False,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A UTF-8 text for --calibrate and --size. [default: the model samples its own]",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=4, max=1 << 20, help=f"The most tokens of that text. [default: {_TOKENS}]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For the sampled text and --size.")] = 0,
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
    from qbench._families.tokens.differences import llama_cpp_differences
    from qbench._hub import expanded, fetch_if_gguf
    from qbench._quantizer import pipeline, resuming
    from qbench._quantizer.budget import Budget, parse_size
    from qbench._quantizer.imatrix import read_imatrix
    from qbench.gguf._writer import checked_target

    most = None if size is None else parse_size(size)
    if most is not None and (format is not None or pure):
        raise ValueError("--size chooses the types itself, so it takes no --format or --pure")
    if calibrate and imatrix_name:
        raise ValueError("--calibrate measures all that an importance matrix has, so it takes no --imatrix")
    if (text or tokens) and not calibrate and most is None:
        raise ValueError("--text and --tokens are for --calibrate and --size")
    mix = find_mix(_MIX if format is None else format)
    overrides = list(map(pipeline.Override.parse, tensor_type or ()))
    if threads is not None:
        qbench.set_num_threads(threads)
    out, text = expanded(out), expanded(text) if text else None
    imatrix = expanded(fetch_if_gguf(imatrix_name)) if imatrix_name else None
    target = checked_target(out)
    if text:
        text.stat()  # a dry run may never read it
    importance = read_imatrix(imatrix) if imatrix else None
    model = pipeline.open_source(fetch_if_gguf(source), pre_tokenizer)
    if target.exists() and any(map(target.samefile, filter(None, [*model.files, imatrix, text]))):
        raise ValueError(f"{out} is one of the inputs; write to another file")
    steps = pipeline.choose_types(
        model,
        mix if most is None else find_mix("f32"),  # a type that any tensor may take, until the budget chooses
        overrides=overrides,
        imatrix=importance,
        pure=pure,
        requantize=allow_requantize,
        calibrated=calibrate,
    )
    metadata = pipeline.output_metadata(model, mix, imatrix)
    budget = None if most is None else Budget(most, steps, metadata, overrides, allow_requantize)
    notes = list(map(printable, llama_cpp_differences(metadata)))
    with _unwinding_on_signals(), output.progress() as progress, contextlib.ExitStack() as stack:

        def show(line: str) -> None:
            progress(printable(line))

        @functools.cache
        def measurements() -> Measurements:
            from qbench._evaluate.models import use_threads
            from qbench._quantizer.measured import Measurements

            use_threads(threads)
            folder = stack.enter_context(resuming.folder_beside(target, resumes=not dry_run))
            made = Measurements(model, folder, text, tokens or _TOKENS, seed, show)
            count, wanted = made.windows.numel(), tokens or _TOKENS
            notes.append(
                f"Measured on {count:,} tokens{', as the text has no more' * (2 * count <= wanted)}."
            )
            return made

        if budget:
            mix = measurements().spend(budget) if budget.has_choice else budget.spend({})
            metadata = pipeline.output_metadata(model, mix, imatrix)
        if calibrate and not any(step.packs for step in steps):
            notes.append("No tensor is quantized, so there is nothing to calibrate.")
        elif calibrate and not dry_run:
            shortfalls = measurements().calibrate(steps)
            notes.append("Calibration raises the weights' NMSE, to lower the error of the model's outputs.")
            notes += itertools.starmap(_shortfall_note, shortfalls.items())
        elif mix.needs_importance and not (calibrate or imatrix or budget):
            notes.append(f"With so few bits, {mix.name} needs --calibrate or --imatrix to be of use.")
        if not dry_run:
            _write(out, steps, metadata, show)
    _report(steps, measured=not dry_run, guided=bool(imatrix))
    total = pipeline.output_size(steps, metadata)
    print(*notes, f"With its header, the file takes {size_text(total)} ({total:,} bytes).", sep="\n")
    kind = f"mostly {mix.base}" if budget else mix.name
    print("Nothing was written." if dry_run else f"Wrote {printable(str(out))} as {kind}.")


def _write(out: Path, steps: list[Step], metadata: dict[str, Any], show: Callable[[str], None]) -> None:
    from qbench._quantizer.pipeline import write_gguf

    done = [0, *itertools.accumulate(math.prod(step.source.shape) for step in steps)]

    def announce(index: int) -> None:
        step = steps[index]
        show(
            f"[{index + 1}/{len(steps)}] {done[index] / done[-1]:4.0%} {step.source.name} to {step.type.name}"
        )

    write_gguf(out, steps, metadata, announce)


def _shortfall_note(shortfall: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return printable(f"{shortfall[0].upper()}{shortfall[1:]}: {', '.join(names[:_NAMES_SHOWN])}{more}.")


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
        packed = [step for step in steps if step.packs]
        covered = sum(step.importance is not None for step in packed)
        print(f"The importance matrix covers {covered} of the {len(packed)} quantized tensors.")


COMMANDS = (quantize,)
GROUP = "Models"

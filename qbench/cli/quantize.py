"""`qbench quantize`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qbench.cli import output
from qbench.cli.inspect import printable, shape_text, size_text

if TYPE_CHECKING:
    from qbench._quantizer.model import Report


def quantize(
    source: Annotated[
        str, typer.Argument(help="A float GGUF file or a Hugging Face checkpoint, by path or Hub name.")
    ],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    format: Annotated[
        str | None,
        typer.Option(metavar="MIX", help="One of llama.cpp's mixes, such as q8_0 or f16. [default: q4_k_m]"),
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
        typer.Option(help="The most tokens of that text. [default: 16384]"),
    ] = None,
    seed: Annotated[int, typer.Option(help="For the sampled text and --size.")] = 0,
    tensor_type: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=TYPE",
            help="A type for the tensors whose GGUF names match a regular expression, as in attn_v=q8_0. "
            "May be repeated; the first match counts.",
        ),
    ] = None,
    imatrix: Annotated[
        str | None, typer.Option(metavar="FILE", help="An importance matrix from llama-imatrix.")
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
    no_proof: Annotated[
        bool, typer.Option("--no-proof", help="Do not compare the file with its source.")
    ] = False,
) -> None:
    """Quantize a model into a GGUF file, and print each tensor's error."""
    from qbench._quantizer.model import quantize_model

    with output.progress() as show:
        report = quantize_model(
            source,
            out,
            format=format,
            size=size,
            calibrate=calibrate,
            text=text,
            tokens=tokens,
            seed=seed,
            tensor_type=tensor_type or (),
            imatrix=imatrix,
            pure=pure,
            allow_requantize=allow_requantize,
            pre_tokenizer=pre_tokenizer,
            threads=threads,
            dry_run=dry_run,
            proof=not no_proof,
            progress=lambda line: show(printable(line)),
        )
    _print(report)
    kind = "mostly " * (size is not None) + report.format
    print("Nothing was written." if dry_run else f"Wrote {printable(str(out))} as {kind}.")


def _print(report: Report) -> None:
    tensors = report.tensors
    rows = [
        (
            printable(each.name),
            shape_text(each.shape),
            each.source_type,
            each.type + f" (for {each.wanted})" * (each.wanted != each.type),
            size_text(each.nbytes),
            "-" if each.nmse is None else f"{each.nmse:.2e}",
        )
        for each in tensors
    ]
    print(output.table(("tensor", "shape", "from", "to", "size", "NMSE"), rows), end="\n\n")
    size, weights = sum(each.nbytes for each in tensors), sum(math.prod(each.shape) for each in tensors)
    print(f"{weights:,} weights in {size_text(size)}: {8 * size / weights:.2f} bits each.")
    if report.nmse is not None:
        print(f"NMSE (squared error over squared weights) of all converted tensors: {report.nmse:.2e}.")
    if fallbacks := sum(each.wanted != each.type for each in tensors):
        print(f"Tensors with a fallback type, since the mix's blocks do not fill their rows: {fallbacks}")
    for note in report.notes:
        print(printable(note))
    print(f"With its header, the file takes {size_text(report.nbytes)} ({report.nbytes:,} bytes).")


COMMANDS = (quantize,)
GROUP = "Models"

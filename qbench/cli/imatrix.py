"""`qbench imatrix`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from qbench.cli import output
from qbench.cli.generate import Threads
from qbench.cli.inspect import printable

_SAMPLED_CHUNKS = 32


def imatrix(
    model: Annotated[
        str, typer.Argument(help="A GGUF file or a Hugging Face checkpoint, by path or Hub name.")
    ],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A UTF-8 text. [default: the model samples its own]")
    ] = None,
    context: Annotated[int, typer.Option(min=4, help="The tokens in a chunk.")] = 512,
    chunks: Annotated[
        int | None,
        typer.Option(min=1, help=f"The most chunks. [default: the whole text, or {_SAMPLED_CHUNKS} sampled]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For sampling the text.")] = 0,
    pre_tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="tokenizer.ggml.pre, where it is not recognized.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Measure a model's importance matrix, and write the file that llama-imatrix would."""
    from qbench._errors import import_for_models
    from qbench._hub import expanded, fetch_if_gguf
    from qbench.gguf._writer import checked_target

    out, text = expanded(out), expanded(text) if text else None
    target = checked_target(out)
    import_for_models("torch")
    from qbench._evaluate.models import use_threads
    from qbench._quantizer.imatrix import write_imatrix
    from qbench._quantizer.importance import measure_importance
    from qbench._quantizer.pipeline import check_is_no_input, open_source
    from qbench._quantizer.resuming import folder_beside
    from qbench._quantizer.text import calibration_windows, consecutive_chunks

    use_threads(threads)
    source = open_source(fetch_if_gguf(model), pre_tokenizer)
    check_is_no_input(target, [*source.files, text])
    with output.progress() as show:
        if text:
            ids = consecutive_chunks(source, text, context=context, most=chunks)
        else:
            count = chunks or _SAMPLED_CHUNKS
            with folder_beside(target, resumes=False) as folder:
                ids = calibration_windows(
                    source,
                    None,
                    tokens=count * context,
                    context=context,
                    seed=seed,
                    folder=folder,
                    progress=show,
                )[:count]
        sums = measure_importance(source, ids, show)
    write_imatrix(out, sums, str(text or f"sampled with seed {seed}"), *ids.shape)
    print(f"Measured {len(sums)} tensors on {ids.numel():,} tokens, in chunks of {ids.shape[1]}.")
    for name, each in sums.items():
        if idle := int((each.counts == 0).sum()):
            print(f"{name}: {idle} of {len(each.counts)} experts got no token, and will be rounded plainly.")
    print(f"Wrote {printable(str(out))}.")


COMMANDS = (imatrix,)
GROUP = "Models"

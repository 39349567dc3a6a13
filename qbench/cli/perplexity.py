"""`qbench perplexity`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from qbench.cli import options, output
from qbench.cli.generate import Device, Model, Precision, Threads


def perplexity(
    source: Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score, in UTF-8.")],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to report the KL divergence from.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=4, metavar="N", help="Tokens in a chunk. Default: 512.")
    ] = None,
    chunks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only this many.")] = None,
    precision: Precision = "int8",
    device: Device = "cpu",
    threads: Threads = None,
) -> None:
    """Report a model's perplexity on a text, as llama.cpp does, and its KL divergence from a base model."""
    precision = options.parse_choices(precision, "--precision", ("int8", "float"))[0]
    from qbench.nn import _scoring, _text

    content = _text.read_text(text)
    _text.use_threads(threads)
    model, tokenizer = _text.open_model(source, precision, device)
    base_model, base_tokenizer = _text.open_model(base, "float", device) if base else (None, None)
    models = [each for each in (model, base_model) if each is not None]
    longest = min(map(_text.context_length, models))
    if (length := context or int(min(512, longest))) > longest:
        raise ValueError(f"--context {length} is longer than the model's context of {longest}")
    if length < _scoring.SHORTEST_CHUNK:
        raise ValueError(
            f"the model's context of {length} is too short to score; it takes {_scoring.SHORTEST_CHUNK}"
        )
    rows = _scoring.chunks_of(tokenizer, content, length, chunks)
    if rows.max() >= min(each.config.vocab_size for each in models):
        raise ValueError(f"the text has the token {int(rows.max())}, which a model's embedding lacks")
    if base_tokenizer is not None:
        used = rows.unique().tolist()
        if tokenizer.convert_ids_to_tokens(used) != base_tokenizer.convert_ids_to_tokens(used):
            raise ValueError(f"{base} has another vocabulary than {source}, so they cannot be compared")
    with output.progress() as show:
        scores = _scoring.score(
            model, base_model, rows, lambda done: show(f"chunk {done + 1} of {len(rows)}")
        )

    lines = [_exponential("perplexity", scores.losses)]
    if scores.base_losses is not None:
        lines += [
            _exponential("base perplexity", scores.base_losses),
            _exponential("ratio to base", scores.losses - scores.base_losses),
            ("KL divergence", *(f"{value:.6f}" for value in _mean_and_error(scores.divergences))),
            ("same top token", *(f"{value:.2%}" for value in _mean_and_error(scores.agreements))),
        ]
    print(f"{len(scores.losses)} tokens scored, in {len(rows)} x {rows.shape[1]}\n")
    print(output.table(("", "mean", "+/-"), lines))


def _mean_and_error(values: Any) -> tuple[Any, Any]:
    return values.mean(), values.std() / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _exponential(label: str, logarithms: Any) -> tuple[str, ...]:
    mean, error = _mean_and_error(logarithms)
    return label, f"{mean.exp():.4f}", f"{mean.exp() * error:.4f}"


COMMANDS = (perplexity,)
GROUP = "Models"

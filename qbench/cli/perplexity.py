"""`qbench perplexity`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qbench._terminal import printable
from qbench.bench.record import Entry, Record
from qbench.cli import options, output, recording, run
from qbench.cli.generate import Device, Precision, Threads

if TYPE_CHECKING:
    import torch

    from qbench._evaluate.comparison import ScoredModel

Text = Annotated[Path, typer.Option(metavar="FILE", help="The text to score, in UTF-8.")]
Context = Annotated[int | None, typer.Option(min=4, metavar="N", help="Tokens in a chunk. Default: 512.")]

# The lines for a single model: a label, the estimate's name, and its format.
_LINES = (
    ("perplexity", "perplexity", ".4f"),
    ("base perplexity", "base_perplexity", ".4f"),
    ("ratio to base", "perplexity_ratio", ".4f"),
    ("KL divergence", "kl", ".6f"),
    ("same top token", "same_top_token", ".2%"),
)


@options.with_groups
def perplexity(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="GGUF files, as in org/repo:Q4_K_M, or checkpoints to run in floats."
        ),
    ],
    *,
    text: Text,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to report the KL divergence from.")
    ] = None,
    context: Context = None,
    chunks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score only this many.")] = None,
    precision: Precision = "int8",
    device: Device = "cpu",
    threads: Threads = None,
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Report models' perplexity on a text, as llama.cpp does, and their KL divergence from a base model."""
    from qbench._calibration.chunks import read_text
    from qbench._evaluate.comparison import ModelComparison
    from qbench._evaluate.models import use_threads

    precision = options.parse_choices(precision, "--precision", ("int8", "float"))[0]
    content, sources = read_text(text), list(dict.fromkeys(sources))
    outputs.check(*inputs(text, [*sources, base]))
    use_threads(threads)
    comparison = ModelComparison(sources, base, precision, device)
    rows = comparison.chunks(content, context, chunks)
    shared = setting(text, rows, base, device)

    with recording.recorded(f"perplexity {' '.join(sources)}", outputs, save=not no_save) as saved:
        with output.progress() as show:
            comparison.score(rows, lambda step: show(printable(step)))
        entries = [_entry(each.source, each, shared) for each in comparison.models]
        if comparison.base:
            entries.append(_entry(f"{base} (base)", comparison.base, shared))
        saved.add(entries)
        scores = comparison.models[0].scores
        print(f"{len(scores.losses)} tokens scored, in {len(rows)} x {rows.shape[1]}\n")
        if len(sources) > 1:
            print(run.render(entries), flush=True)
        else:
            found = scores.estimates()
            lines = [
                (label, *(format(figure, spec) for figure in found[name]))
                for label, name, spec in _LINES
                if name in found
            ]
            print(output.table(("", "mean", "+/-"), lines), flush=True)


def inputs(text: Path, sources: Iterable[str | None]) -> list[Record]:
    """The files that no output may replace."""
    from qbench._hub import expanded

    return [Record({}, [], str(path)) for path in (text, *map(expanded, filter(None, sources)))]


def setting(text: Path, rows: torch.Tensor, base: str | None, device: str) -> dict[str, object]:
    """What the scores depend on, as parameters of their entries."""
    return {"text": text.name, "chunks": len(rows), "context": rows.shape[1], "base": base, "device": device}


def _entry(name: str, model: ScoredModel, shared: dict[str, object]) -> Entry:
    import qbench
    from qbench._measure.timing import Timing

    parameters = {"benchmark": "perplexity", "model": model.source, "precision": model.precision, **shared}
    return Entry(name, qbench.get_num_threads(), Timing(model.seconds), parameters, counters=model.counters())


COMMANDS = (perplexity,)
GROUP = "Models"

"""`qbench choose`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from qbench._terminal import printable
from qbench.bench import export, record
from qbench.cli import options, output, perplexity, recording, report, run
from qbench.cli.generate import Threads

_GENERATED = 32


@options.with_groups
def choose(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="GGUF files of one model, or Hub names as in org/repo:Q4_K_M."
        ),
    ],
    *,
    base: Annotated[
        str, typer.Option(metavar="MODEL", help="The model before quantization: a checkpoint or a GGUF file.")
    ],
    text: perplexity.Text,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plot, as .png or .svg.")
    ] = None,
    context: perplexity.Context = None,
    chunks: Annotated[int, typer.Option(min=1, metavar="N", help="Score at most this many.")] = 8,
    generate: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"Time so many new tokens. Default: {_GENERATED}.")
    ] = None,
    prompt: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Time a prompt of so many tokens instead.")
    ] = None,
    depth: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens in the cache before that.")] = 0,
    iters: Annotated[int, typer.Option(min=2, metavar="N", help="Timed runs of each file.")] = 10,
    threads: Threads = None,
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Compare files of a model by size, speed and KL divergence, and mark those that no other beats."""
    import qbench
    from qbench._calibration.chunks import read_text
    from qbench._evaluate.comparison import ModelComparison
    from qbench._evaluate.models import use_threads
    from qbench.suites import choice, throughput

    if prompt and generate:
        raise ValueError("give either --generate or --prompt, since files are judged by one speed")
    content, inputs = read_text(text), perplexity.inputs(text, [*sources, base])
    outputs.check(*inputs)
    if plot:
        others = [
            record.Record({}, [], str(each)) for each in (outputs.json, outputs.csv, outputs.markdown) if each
        ]
        report.check_plot_file(plot, [*inputs, *others])
    use_threads(threads)
    models, count = throughput.open_models(sources), qbench.get_num_threads()
    test = choice.SpeedTest(
        models, "prompt" if prompt else "generate", prompt or generate or _GENERATED, depth, count
    )
    comparison = ModelComparison([str(each.path) for each in models.values()], base, "int8", "cpu")
    rows = comparison.chunks(content, context, chunks)
    print(output.machine_line([count]), end="\n\n", flush=True)

    with recording.recorded(" ".join(["choose", *models]), outputs, save=not no_save) as saved:
        with output.progress() as show:
            comparison.score(rows, lambda step: show(printable(step)))
            comparison.close()
            timed = test.run(iters, lambda step: show(printable(step)))
        scored = dict(zip(models, comparison.models, strict=True))
        saved.add(entries := choice.judged(timed, scored, perplexity.setting(text, rows, base, "cpu")))
        print(run.render(entries), export.choice_legend(entries[0]), sep="\n\n", flush=True)
    if plot and any(entry.timing for entry in entries):
        report.write_plot_file(plot, saved.record)
    if untimed := next((entry for entry in entries if not entry.timing), None):
        print(printable(f"Error: {untimed.name} was not timed: {untimed.message}"), file=sys.stderr)
        raise typer.Exit(1)


COMMANDS = (choose,)
GROUP = "Models"

"""`qbench tune`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from qbench._terminal import printable
from qbench.cli import options, output
from qbench.suites import models

if TYPE_CHECKING:
    from qbench.tune import Winner

Texts = list[str] | None


def tune(
    shape: Annotated[Texts, typer.Option(metavar="ROWSxCOLS", help="Outputs by inputs.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Tune a model's shapes: {models.HELP}."),
    ] = None,
    formats: Annotated[
        Texts, typer.Option("--format", metavar="NAME", help="GGML formats, or all. Default: q4_0.")
    ] = None,
    batch: Annotated[Texts, typer.Option(metavar="N", help="Tokens in a call. Default: 1,8,128.")] = None,
    threads: Annotated[Texts, typer.Option(metavar="N", help="Default: all cores.")] = None,
    precision: Annotated[Texts, typer.Option(metavar="NAME", help="int8 or float. Default: int8.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Tune again what has a winner already.")] = False,
    show: Annotated[bool, typer.Option("--show", help="List the cached winners.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Forget every cached winner.")] = False,
) -> None:
    """Find this CPU's fastest kernel for some shapes, or show or clear the winners.

    Later calls of qmatmul use the winners. Options take lists, as in --batch 1,8.
    """
    import qbench
    from qbench._backends.cpu.tuning import client
    from qbench.formats import _resolve
    from qbench_kernels.codegen.threads import MAX_THREADS
    from qbench_kernels.cpu.panels import layout_for
    from qbench_kernels.cpu.plan import Problem
    from qbench_kernels.cpu.trust import trusted_isa

    tunes = bool(shape) or model is not None
    if tunes + show + clear > 1:
        raise ValueError("choose one: tune (--shape or --model), --show or --clear")
    if not tunes:
        if formats or batch or threads or precision or force:
            raise ValueError("say what to tune with --shape or --model; --show and --clear take no options")
        if clear:
            print(f"Winners cleared: {qbench.tune.clear()}")
        else:
            print(_render(qbench.tune.winners()) or "No winners are cached. Tune with --shape or --model.")
        return

    current = trusted_isa()
    cases = itertools.product(
        options.parse_counts(threads or str(qbench.get_num_threads()), "--threads"),
        options.parse_formats(formats or "q4_0"),
        options.parse_choices(precision or "int8", "--precision", ("int8", "float")),
        [*({} if model is None else models.projections(model)), *options.parse_shapes(shape or [])],
        options.parse_counts(batch or "1,8,128", "--batch"),
    )
    problems = []
    for count, name, kind, (rows, cols), tokens in cases:
        if count > MAX_THREADS:
            raise ValueError(f"--threads must be from 1 to {MAX_THREADS}, not {count}")
        layout = layout_for(_resolve(name, cols).scheme, current.lanes)
        label = f"{name} {kind} {rows}x{cols}, batch {tokens}, threads: {count}"
        problems.append((label, Problem(current, layout, kind, rows, cols, tokens, count)))

    found: dict[Problem, Winner] = {}  # shapes of one bucket share a race
    try:
        with output.progress() as say:
            for index, (label, problem) in enumerate(problems, 1):
                say(f"[{index}/{len(problems)}] tuning {label}")
                if (bucket := client.largest(problem)) not in found:
                    found[bucket] = client.tune(problem, force=force)
    finally:  # an interrupted run has saved its finished keys
        if found:
            print(_render(list(found.values())))


def _render(winners: Sequence[Winner]) -> str:
    from qbench._backends.cpu.tuning import is_outdated
    from qbench.tune import _key

    def lines(winner: Winner) -> list[output.Row]:
        best, default = winner.seconds[winner.name], next(iter(winner.seconds.values()))
        cells = (
            printable(f"{winner.operation} {winner.layout}"),
            _key.describe(winner.bucket),
            str(winner.threads),
            str(len(winner.seconds)),
            f"{default / best:.2f}x" if best else "-",
        )
        outdated = " (not used: the kernels have changed)" if is_outdated(winner) else ""
        notes = [f"winner: {winner.name}{outdated}"]
        notes += [f"skipped {name}, {reason}" for name, reason in winner.skipped.items()]
        return [cells, *(f"  {printable(note)}" for note in notes)]

    header = ("operation", "bucket", "threads", "timed", "vs default")
    return "\n\n".join(
        f"{printable(device)}\n{output.table(header, [row for winner in group for row in lines(winner)])}"
        for device, group in itertools.groupby(winners, lambda winner: winner.device)
    )


COMMANDS = (tune,)
GROUP = "Kernels"

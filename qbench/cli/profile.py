"""`qbench profile`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from qbench.bench import export, record, trace
from qbench.bench.record import Entry
from qbench.cli import options, output, recording
from qbench.cli.model_tests import Tests

_CLOSE = 0.05
_HEADINGS = ("operator", "calls", "time", "share", "GB/s", "GOPS", "limit", "loss", "waited for")
_LEGEND = """\
calls, time: in one step, or in the whole prompt. A mean, of all threads and the middle half of the runs.
GB/s, GOPS: of the least that the operator must read and compute, in its time and the wait for it.
limit: share of the roofline that binds (memory, int8 or float32). ~: doubtful. !: above the limit.
loss: the share of the step that it takes beyond its roofline, or all of its share if it has none.
waited for: its part of the row for waiting threads."""


@options.with_groups
def profile(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GGUF file, or a Hub name as in org/repo:Q4_K_M.")
    ],
    *,
    tests: Tests,
    iters: Annotated[
        int, typer.Option(min=1, metavar="N", help="Timed runs, with and without profiling.")
    ] = 10,
    trace_file: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write each test's last run, for Perfetto.")
    ] = None,
    no_save: recording.NoSave = False,
    outputs: recording.Outputs,
) -> None:
    """Show where a model's time goes, by operator, format and shape.

    --prompt, --generate, --depth, --batch and --threads take lists, as in --depth 0,4096.
    """
    from qbench.bench import runner
    from qbench.bench.settings import Settings
    from qbench.cli.throughput_table import title
    from qbench.suites.profile import Profile

    if trace_file:
        record.check_writable(trace_file)
        if trace_file.resolve() in [
            path.resolve() for path in (outputs.json, outputs.csv, outputs.markdown) if path
        ]:
            raise ValueError("--trace needs a file of its own")
    spec = tests.spec([source])
    [(name, model)] = spec.models.items()
    if not model.generates and spec.prompts and not tests.generate:
        spec = replace(spec, generations=[])
    found, timelines, reasons = Profile(spec), {}, []
    found.benchmark.samples, cases = iters, found.benchmark.instances()
    print(output.machine_line(spec.threads), end="\n\n", flush=True)

    results = runner.results(cases, Settings(iters, warmup=0, roofline=True))
    with (
        recording.recorded(f"profile {name}", outputs, save=not no_save) as saved,
        contextlib.closing(results),
    ):
        for number, case in enumerate(cases, 1):
            with output.progress() as show:
                show(f"[{number}/{len(cases)}] {(heading := title(case.config.parameters))}")
                entries = next(results)
            if untimed := next((entry for entry in entries if not entry.timing), None):
                saved.add(entries)
                reasons.append(untimed)
                print(f"{heading}\n{export.printable(export.notes(untimed))}\n", flush=True)
                continue
            saved.add([*entries, *(rows := found.rows(*entries))])
            print(f"{heading}\n{_table(entries[0], entries[1], rows)}\n", flush=True)
            if trace_file and found.last:
                timelines[heading] = found.last.spans()
        if len(reasons) == len(cases):
            raise ValueError(f"nothing was timed: {reasons[0].message}")
        print(_LEGEND, flush=True)
        if trace_file:
            record.write_text(trace_file, trace.dumps(timelines))
    if any(entry.failed for entry in reasons):
        raise typer.Exit(1)


def _table(plain: Entry, profiled: Entry, rows: Sequence[Entry]) -> str:
    from qbench.cli.throughput_table import limit

    steps = plain.parameters["tokens"] if plain.parameters["test"] == "generate" else 1
    total = sum(map(_seconds, rows))

    def rates(entry: Entry) -> list[str]:
        assert entry.timing
        amounts, seconds = [entry.work.get(key) for key in ("bytes", "operations")], entry.timing.median
        return [
            *(export.digits(each / seconds / 1e9) if each and seconds else "" for each in amounts),
            limit(entry),
        ]

    def operator(entry: Entry) -> list[str]:
        counters, share = entry.counters, _seconds(entry) / total
        return [
            export.printable(entry.parameters["operator"]),
            f"{counters['calls'] / steps:.0f}" if counters["calls"] else "",
            export.duration(_seconds(entry) / steps),
            f"{share:.1%}",
            *rates(entry),
            f"{max(0, share - counters.get('roofline_seconds', 0) / total):.1%}",
            f"{counters['waited_for_seconds'] / total:.1%}" if counters["calls"] else "",
        ]

    assert plain.timing
    lines: list[output.Row] = [
        *map(operator, rows),
        ["all rows", "", export.duration(total / steps), *[""] * 6],
        ["without profiling", "", export.duration(_seconds(plain) / steps), "", *rates(plain), "", ""],
        f"The rows add up to {total / _seconds(plain):.1%} of the time without profiling, which is "
        f"{output.figure(plain.work['tokens'] / _seconds(plain))} tokens/s, +-{plain.timing.spread:.0%}.",
        *dict.fromkeys(map(export.printable, plain.warnings + profiled.warnings)),
    ]
    if abs(total / _seconds(plain) - 1) > _CLOSE:
        lines.append(f"That is more than {_CLOSE:.0%} apart, as on a busy machine. More --iters may help.")
    return output.table(_HEADINGS, lines)


def _seconds(entry: Entry) -> float:
    return entry.counters["typical_seconds"]


COMMANDS = (profile,)
GROUP = "Models"

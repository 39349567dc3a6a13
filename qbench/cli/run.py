"""`qbench run` and `qbench list`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import qbench
from qbench import suites
from qbench._backends import missing_device
from qbench.bench import export, runner, sources
from qbench.bench.definition import Benchmark, Instance
from qbench.bench.record import Entry
from qbench.cli import options, output, recording
from qbench_kernels.codegen.threads import MAX_THREADS

_SOURCES_HELP = "Python files, TOML files or built-in suites."


def _count(text: str, least: int = 1, most: int | None = None) -> typer.models.OptionInfo:
    return typer.Option(min=least, max=most, metavar="N", help=text)


@dataclass
class Choice:
    names: Annotated[
        list[str] | None,
        typer.Option("--filter", "-k", metavar="NAME", help="A case's name, a part of it, or a pattern."),
    ] = None
    tag: Annotated[list[str] | None, typer.Option(metavar="TAG", help="Such as short or long.")] = None
    device: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only the cases on it.")] = None
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUES", help="Other values for a parameter.")
    ] = None

    def instances(self, benchmarks: Sequence[Benchmark]) -> list[Instance]:
        changes: dict[str, list[str]] = {}
        for change in self.changes or ():
            key, _, texts = change.partition("=")
            if not (values := options.parse_list(texts)):
                raise ValueError(f"--set takes KEY=VALUES, as in --set batch=1,8; got {change!r}")
            changes.setdefault(key.strip(), []).extend(values)
        names, tags, devices = map(options.parse_list, (self.names, self.tag, self.device))
        return sources.select(
            sources.with_parameters(benchmarks, changes), names=names, tags=tags, devices=devices
        )


@dataclass
class Timing(recording.Conditions):
    iters: Annotated[int | None, _count("Timed calls of each implementation. Default: calibrated.")] = None
    seconds: Annotated[float, typer.Option(metavar="S", help="For each, when calibrated.")] = 1.0
    warmup: Annotated[int, _count("Untimed calls, after the one that is checked.", 0)] = 1
    repetitions: Annotated[int, _count("Passes over all cases, whose samples are pooled.")] = 1
    threads: Annotated[
        int | None, _count("For qbench, torch and BLAS. Default: all cores.", 1, MAX_THREADS)
    ] = None
    no_save: recording.NoSave = False


@options.with_groups
def run(
    source: Annotated[list[str], typer.Argument(metavar="FILE|SUITE...", help=_SOURCES_HELP)],
    choice: Choice,
    timing: Timing,
    outputs: recording.Outputs,
    cuda_graph: Annotated[
        bool, typer.Option("--cuda-graph", help="Time CUDA cases by replaying a graph, without launches.")
    ] = False,
) -> None:
    """Run the benchmarks in your files, or built-in suites."""
    code = next((Path(each).resolve().parent for each in source if Path(each).suffix), None)
    instances = choice.instances(_load(source))
    if (choice.device or choice.changes) and all(missing_device(each.device) for each in instances):
        raise ValueError(missing_device(instances[0].device))
    measure(" ".join(source), instances, timing, outputs, code=code, cuda_graph=cuda_graph)


@options.with_groups
def list_(
    choice: Choice,
    source: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE|SUITE]...", help=f"{_SOURCES_HELP} Default: all suites."),
    ] = None,
    short: Annotated[bool, typer.Option("--short", help="Show the short form of each name.")] = False,
) -> None:
    """List cases with their tags, without making or running any."""
    instances = choice.instances(_load(source or list(suites.built_in())))
    names = [export.printable(each.short_name if short else each.name) for each in instances]
    width = max(map(len, names))
    for name, instance in zip(names, instances, strict=True):
        print(f"{name:{width}}  {export.printable(' '.join(instance.config.tags))}".rstrip())


def measure(
    title: str,
    instances: Sequence[Instance],
    timing: Timing,
    outputs: recording.Outputs,
    *,
    code: Path | None = None,
    cuda_graph: bool = False,
) -> None:
    settings = runner.Settings(
        iterations=timing.iters,
        seconds=timing.seconds,
        warmup=timing.warmup,
        repetitions=timing.repetitions,
        threads=timing.threads,
        cuda_graph=cuda_graph,
        roofline=timing.iters is None,  # with a fixed count, a profile should show the case alone
        **timing.settings(),
    )
    print(output.machine_line([timing.threads or qbench.get_num_threads()]), end="\n\n", flush=True)
    with recording.recorded(title, outputs, save=not timing.no_save, code=code) as saved:
        try:
            with output.progress() as show:
                for entries in runner.results(instances, settings, lambda step: show(export.printable(step))):
                    saved.add(entries)
        finally:
            if saved.record.entries:
                print(render(saved.record.entries), flush=True)
    entries = saved.record.entries
    if failed := [entry.name for entry in entries if entry.failed]:
        print(
            f"Error: {len(failed)} of {len(entries)} failed, first {export.printable(failed[0])}",
            file=sys.stderr,
        )
        raise typer.Exit(1)
    if settings.only and not any(entry.timing for entry in entries):
        raise ValueError(f"--only left nothing to time: {entries[0].message}")


def render(entries: Sequence[Entry]) -> str:
    headings, figures = export.summary(entries)
    rows: list[output.Row] = []
    warnings = []
    for case, group in export.by_case(entries).items():
        if export.case_of(group[0])[1]:
            rows.append(export.printable(case))
        for entry in group:
            implementation, note = export.case_of(entry)[1], export.printable(export.notes(entry))
            label = export.printable(f"  {implementation}" if implementation else case)
            if entry.timing and note:
                warnings.append(f"! {export.printable(entry.name)}: {note}")
            rows.append([label + " !" * bool(note), *figures[entry.name]] if entry.timing else [label, note])
    table = output.table([export.subject(entries), *headings], rows)
    return "\n\n".join(filter(None, [table, "\n".join(warnings)]))


def _load(names: Sequence[str]) -> list[Benchmark]:
    return [benchmark for name in dict.fromkeys(names) for benchmark in sources.load(name, suites.built_in)]


COMMANDS = (run, list_)
GROUP = "Benchmarks"

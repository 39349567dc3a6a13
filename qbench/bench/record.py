"""The record of a run, in Google Benchmark's JSON format. It knows no particular operator."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import os
import platform
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from qbench._measure import machine
from qbench._measure.timing import Timing
from qbench_kernels.files import atomic_write

RECORD_VERSION = 1
_INPUT_SUFFIXES = (".py", ".toml", ".gguf")
_AGGREGATES = {"mean": statistics.fmean, "median": statistics.median, "stddev": statistics.stdev}


@dataclass
class Entry:
    """One implementation on one case. Without a timing, `message` says why there is none."""

    name: str  # the same from run to run
    threads: int
    timing: Timing | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    work: Mapping[str, float] = field(default_factory=dict)  # in one call; written as NAME_per_second
    counters: Mapping[str, float] = field(default_factory=dict)
    message: str = ""
    failed: bool = False
    warnings: list[str] = field(default_factory=list)
    # The noise probe's time beside each sample, under the name that `bench.run`'s callers and records know.
    yardstick: list[float] = field(default_factory=list)


@dataclass
class Record:
    context: dict[str, Any]
    entries: list[Entry]
    source: str = ""  # what to call it in messages


def check_writable(path: Path, inputs: Iterable[Record] = ()) -> None:
    """Fail now, rather than after the measuring. No result may take the place of what it came from."""
    try:
        if path.suffix.lower() in _INPUT_SUFFIXES and path.exists():  # as after `run --json a.py b.py`
            raise ValueError(f"cannot write {path}: results would replace a {path.suffix} file")
        if any(path.resolve() == Path(each.source).resolve() for each in inputs):
            raise ValueError(f"cannot write {path}: that would overwrite the results being read")
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, entries: Iterable[Entry], extra_context: Mapping[str, Any] | None = None) -> None:
    write_text(path, dumps(Record(new_context() | dict(extra_context or {}), list(entries))))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path.resolve()) as file:
        file.write(text.encode(errors="replace"))


def dumps(record: Record) -> str:
    """A run to a line, since a record may have many thousands of them."""
    parts = []
    for key, value in to_json(record).items():
        if isinstance(value, list):
            body = "[" + ",".join(f"\n {json.dumps(item, allow_nan=False)}" for item in value) + "\n]"
        else:
            body = json.dumps(value, indent=1)
        parts.append(f'"{key}": {body}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def to_json(record: Record) -> dict[str, Any]:
    benchmarks: list[dict[str, Any]] = []
    untimed = []
    for family, entry in enumerate(record.entries):
        if entry.timing:
            benchmarks.extend(_runs(entry, entry.timing, family))
        else:
            # Kept apart: as benchmarks that took no time, they would spoil other tools' ratios.
            reason = {"error_occurred": entry.failed, "message": entry.message}
            untimed.append({"name": entry.name, **reason, "parameters": dict(entry.parameters)})
    return {"context": record.context, "benchmarks": benchmarks, "untimed": untimed}


def _runs(entry: Entry, timing: Timing, family: int) -> Iterator[dict[str, Any]]:
    def run(name: str, seconds: float, iterations: int, **kind: Any) -> dict[str, Any]:
        return {
            "name": name,
            "family_index": family,
            "per_family_instance_index": 0,
            "run_name": entry.name,
            **kind,
            "repetitions": len(timing.samples),
            "threads": entry.threads,
            "iterations": iterations,
            "real_time": seconds * 1e9,
            "cpu_time": seconds * 1e9,  # required; true CPU time would count threads that only spin
            "time_unit": "ns",
        }

    def rates(seconds: float) -> dict[str, float]:
        return {f"{name}_per_second": amount / seconds for name, amount in entry.work.items() if seconds}

    for index, seconds in enumerate(timing.samples):
        sample = run(entry.name, seconds, timing.calls, run_type="iteration", repetition_index=index)
        if len(entry.yardstick) == len(timing.samples):
            sample["yardstick_ns"] = round(entry.yardstick[index] * 1e9)
        yield sample | rates(seconds)
    for name, aggregate in _AGGREGATES.items():
        if name == "stddev" and len(timing.samples) < 2:
            continue
        seconds = aggregate(timing.samples)  # type: ignore[operator]
        kind = {"run_type": "aggregate", "aggregate_name": name, "aggregate_unit": "time"}
        summary = run(f"{entry.name}_{name}", seconds, len(timing.samples), **kind)
        if name == "median":
            # A counter never takes the place of one of the format's own fields.
            extras = {**rates(seconds), **entry.counters}.items()
            summary |= {key: value for key, value in extras if key not in summary and math.isfinite(value)}
            summary |= {"label": entry.message, "parameters": dict(entry.parameters)}
            summary |= {"warnings": entry.warnings} if entry.warnings else {}
        yield summary


def new_context(folder: Path | None = None) -> dict[str, Any]:
    """The machine and its software just now, with the commit of the code in `folder` or the current one."""
    megahertz = 0
    with contextlib.suppress(AttributeError, OSError, NotImplementedError):  # not every system says
        megahertz = round(frequency.current) if (frequency := psutil.cpu_freq()) else 0
    load: list[float] = []
    with contextlib.suppress(OSError, RuntimeError):  # Windows may lack the performance counter
        load = list(psutil.getloadavg())
    caches = dict.fromkeys((*cache[:3], len(cache.cpus)) for cache in machine.caches())
    return {
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "host_name": platform.node(),
        "executable": "qbench",
        "num_cpus": os.cpu_count(),
        "mhz_per_cpu": megahertz,
        "caches": [dict(zip(("type", "level", "size", "num_sharing"), row, strict=True)) for row in caches],
        "load_avg": load,
        "library_build_type": "release",
        "json_schema_version": 1,
        "qbench_record_version": RECORD_VERSION,
        **machine.describe(),
        **machine.git_state(folder or Path()),
    }

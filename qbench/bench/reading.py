"""Reading a record: one of ours, or any other in Google Benchmark's JSON format."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qbench._measure.timing import Timing
from qbench.bench.fields import Fields, is_number
from qbench.bench.record import RECORD_VERSION, Entry, Record
from qbench.bench.rows import Rows, by_benchmark

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_NOT_COUNTERS = {
    *("family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads"),
    *("iterations", "real_time", "cpu_time", "yardstick_ns"),
}


def read(path: Path) -> Record:
    try:
        return _record(json.loads(path.read_bytes()), str(path))  # from bytes, it knows byte-order marks
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: not JSON, or cut short: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _record(document: Any, source: str) -> Record:
    top = Fields(document, "")
    context = Fields(top.get("context", dict, {}), "context")
    if (version := context.get("qbench_record_version", float, 0)) > RECORD_VERSION:
        raise ValueError(f"context.qbench_record_version is {version}, which needs a newer qbench")
    entries = [_entry(name, rows) for name, rows in by_benchmark(top.objects("benchmarks")).items()]
    for run in top.objects("untimed", []):
        entry = Entry(run.get("name", str), 1, None, run.get("parameters", dict, {}))
        entry.message, entry.failed = run.get("message", str, ""), bool(run.values.get("error_occurred"))
        entries.append(entry)
    return Record(context.values, entries, source)


def _entry(name: str, rows: Rows) -> Entry:
    entry, raw = Entry(name, int(rows.all[0].get("threads", float, 1))), rows.samples
    # A user's counter may be called `skipped`, and is then a number.
    for flag, reason in (("error_occurred", "error_message"), ("skipped", "skip_message")):
        if run := next((run for run in rows.all if run.values.get(flag) is True), None):
            entry.failed, entry.message = flag == "error_occurred", run.get(reason, str, "no reason given")
            return entry
    # A file of aggregates alone still gives a time, as its one sample.
    summary = rows.aggregates.get("median") or rows.aggregates.get("mean") or (raw[-1] if raw else None)
    if summary is None:
        entry.message = "the file has neither samples nor a median"
        return entry
    entry.parameters, entry.message = (
        _unless_counter(summary, "parameters", dict),
        _unless_counter(summary, "label", str),
    )
    calls = int(raw[0].get("iterations", float, 1)) if raw else 1
    entry.timing = Timing(
        list(map(_seconds, raw or [summary])), calls, entry.parameters.get("dropped") is True
    )
    entry.warnings = list(map(str, _unless_counter(summary, "warnings", list)))
    if all("yardstick_ns" in run for run in raw):
        entry.yardstick = [run.get("yardstick_ns", float) * 1e-9 for run in raw]
    entry.work, entry.counters = _measures(summary.values, _seconds(summary))
    return entry


def _unless_counter(run: Fields, key: str, kind: type) -> Any:
    return kind() if type(run.values.get(key)) in (int, float) else run.get(key, kind, kind())


def _seconds(run: Fields) -> float:
    unit = run.get("time_unit", str, "ns")
    if unit not in _SECONDS:
        raise ValueError(f"{run.prefix}time_unit must be one of {', '.join(_SECONDS)}, not {unit!r}")
    return float(run.get("real_time", float) * _SECONDS[unit])


def _measures(fields: Mapping[str, Any], seconds: float) -> tuple[dict[str, float], dict[str, float]]:
    work, counters = {}, {}
    for key, value in fields.items():
        if key not in _NOT_COUNTERS and is_number(value) and math.isfinite(value):
            if key.endswith("_per_second"):
                work[key.removesuffix("_per_second")] = value * seconds
            else:
                counters[key] = value
    return work, counters

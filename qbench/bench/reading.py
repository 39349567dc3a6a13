"""Reading a record: one of ours, or any other in Google Benchmark's JSON format."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qbench._measure.timing import Timing
from qbench.bench.record import RECORD_VERSION, Entry, Record

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_NOT_COUNTERS = {
    *("family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads"),
    *("iterations", "real_time", "cpu_time", "yardstick_ns"),
}
_KINDS = {str: "text", dict: "an object", list: "a list", float: "a number that is not negative"}
_REQUIRED: Any = object()
_LARGEST = 1e30  # beyond any measurement, and small enough to square


def read(path: Path) -> Record:
    try:
        return _record(json.loads(path.read_bytes()), str(path))  # from bytes, it knows byte-order marks
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: not JSON, or cut short: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


class _Object:
    """A JSON object whose faults are named by their place in the file."""

    def __init__(self, value: Any, place: str) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{place or 'the top level'} must be an object, not {value!r:.40}")
        self.fields, self._prefix = value, f"{place}." if place else ""

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.fields.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"the field {self._prefix}{key} is missing")
            return default
        if not (is_number(value) and value >= 0 if kind is float else isinstance(value, kind)):
            raise ValueError(f"{self._prefix}{key} must be {_KINDS[kind]}, not {value!r:.40}")
        return value.encode(errors="replace").decode() if kind is str else value

    def objects(self, key: str, default: Any = _REQUIRED) -> list[_Object]:
        return [_Object(item, f"{key}[{index}]") for index, item in enumerate(self.get(key, list, default))]

    def seconds(self) -> float:
        unit = self.get("time_unit", str, "ns")
        if unit not in _SECONDS:
            raise ValueError(f"{self._prefix}time_unit must be one of {', '.join(_SECONDS)}, not {unit!r}")
        return float(self.get("real_time", float) * _SECONDS[unit])


def _record(document: Any, source: str) -> Record:
    top = _Object(document, "")
    context = _Object(top.get("context", dict, {}), "context")
    if (version := context.get("qbench_record_version", float, 0)) > RECORD_VERSION:
        raise ValueError(f"context.qbench_record_version is {version}, which needs a newer qbench")
    groups: dict[str, list[_Object]] = {}
    for run in top.objects("benchmarks"):
        if run.get("aggregate_name", str, "") not in ("BigO", "RMS"):  # fits over a family, not times
            groups.setdefault(run.get("run_name", str, "") or run.get("name", str), []).append(run)
    entries = [_entry(name, runs) for name, runs in groups.items()]
    for run in top.objects("untimed", []):
        entry = Entry(run.get("name", str), 1, None, run.get("parameters", dict, {}))
        entry.message, entry.failed = run.get("message", str, ""), bool(run.fields.get("error_occurred"))
        entries.append(entry)
    return Record(context.fields, entries, source)


def _entry(name: str, runs: list[_Object]) -> Entry:
    entry = Entry(name, int(runs[0].get("threads", float, 1)))
    for run in runs:
        if run.fields.get("error_occurred") or run.fields.get("skipped"):
            entry.failed = bool(run.fields.get("error_occurred"))
            entry.message = run.get(
                "error_message" if entry.failed else "skip_message", str, "no reason given"
            )
            return entry
    aggregates = {run.get("aggregate_name", str, ""): run for run in runs}
    raw = [run for run in runs if not run.get("aggregate_name", str, "")]
    # A file of aggregates alone still gives a time, as its one sample.
    summary = aggregates.get("median") or aggregates.get("mean") or aggregates.get("")
    if summary is None:
        entry.message = "the file has neither samples nor a median"
        return entry
    entry.parameters, entry.message = summary.get("parameters", dict, {}), summary.get("label", str, "")
    calls = int(raw[0].get("iterations", float, 1)) if raw else 1
    samples = [run.seconds() for run in raw or [summary]]
    entry.timing = Timing(samples, calls, entry.parameters.get("dropped") is True)
    entry.warnings = [str(warning) for warning in summary.get("warnings", list, [])]
    if all("yardstick_ns" in run.fields for run in raw):
        entry.yardstick = [run.get("yardstick_ns", float) * 1e-9 for run in raw]
    entry.work, entry.counters = _measures(summary.fields, summary.seconds())
    return entry


def _measures(fields: Mapping[str, Any], seconds: float) -> tuple[dict[str, float], dict[str, float]]:
    work, counters = {}, {}
    for key, value in fields.items():
        if key not in _NOT_COUNTERS and is_number(value) and math.isfinite(value):
            if key.endswith("_per_second"):
                work[key.removesuffix("_per_second")] = value * seconds
            else:
                counters[key] = value
    return work, counters

"""Timelines in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

Span = tuple[str, int, float, float]  # a name, a thread, and the seconds at its start and its stop


def dumps(timelines: Mapping[str, Iterable[Span]]) -> str:
    """Each is a process with that title, and a track for each thread."""
    events: list[dict[str, Any]] = []
    for process, (title, spans) in enumerate(timelines.items(), 1):
        threads = set()
        for name, thread, start, stop in spans:
            # In whole nanoseconds, lest rounding let one span overlap the next.
            begin, end = round(start * 1e9), round(stop * 1e9)
            place = {"pid": process, "tid": _track(process, thread)}
            events.append({"ph": "X", "name": name, "ts": begin / 1e3, "dur": (end - begin) / 1e3, **place})
            threads.add(thread)
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for thread in sorted(threads):
            place = {"pid": process, "tid": _track(process, thread)}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"thread {thread}"}, **place})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))


def _track(process: int, thread: int) -> int:
    """Perfetto wants a number that no other thread or process has."""
    return 10_000 * process + thread

"""Ctrl-C at a chosen line of qbench."""

import contextlib
import sys


def _traced(call, on_line):
    def on_call(frame, *_):
        return on_event if frame.f_globals.get("__name__", "").startswith("qbench") else None

    def on_event(frame, event, _):
        if event == "line":
            on_line((frame.f_globals["__name__"], frame.f_lineno))
        return on_event

    sys.settrace(on_call)
    try:
        call()
    finally:
        sys.settrace(None)


def lines_of(call, *modules):
    """The (module, line) that a call runs, in the modules whose names end so."""
    seen = set()
    _traced(call, seen.add)
    return sorted(line for line in seen if line[0].endswith(modules))


def interrupt(call, line, visit=2):
    """At this visit to the line, since a loop is most fragile when it is half done."""
    visits = []

    def on_line(here):
        if here == line and (visits.append(here) or len(visits) == visit):
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        _traced(call, on_line)


def interrupt_after(call, lines):
    """Says whether the call was still running after so many lines."""
    seen = []

    def on_line(here):
        seen.append(here)
        if len(seen) > lines:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        _traced(call, on_line)
    return len(seen) > lines

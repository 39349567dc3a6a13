"""The message for a name that does not exist."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_LISTED = 12


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    choices = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(name.lower(), choices, cutoff=0.6)
    if not nearest and len(choices) <= _LISTED:
        advice = f"choose from {', '.join(choices.values())}" if choices else "there are none"
    else:
        nearest = nearest or difflib.get_close_matches(name.lower(), choices, cutoff=0)
        advice = f"did you mean {' or '.join(choices[each] for each in nearest)}?"
    return f"unknown {kind} {name!r}; {advice}"

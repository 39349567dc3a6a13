"""Text from a file, made safe to print."""

from __future__ import annotations

import re

# What steers a terminal: the C0 and C1 controls, but for the tab and the newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """The text on one line, with escapes for invisible characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def without_controls(text: str) -> str:
    """For running text, which keeps its lines, and the joiners and marks that some scripts need."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text.replace("\r\n", "\n"))

"""What reaches a terminal: text from a file, made safe to print, and the progress of a long call."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

# What steers a terminal: the C0 and C1 controls, but for the tab and the newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUIET_SECONDS = 2.0


def printable(text: object) -> str:
    """The text on one line, with escapes for invisible characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def without_controls(text: str) -> str:
    """For running text, which keeps its lines, and the joiners and marks that some scripts need."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text.replace("\r\n", "\n"))


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """A function that takes the count so far. The bar shows after a while, in a terminal, and then goes."""
    if total in (0, 1) or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, delay=_QUIET_SECONDS, leave=False) as bar:
        yield lambda count: bar.update(count - bar.n)

"""A failure in a user's code, as one line."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path

from qbench._measure import comparison
from qbench.bench.definition import Skip

_PACKAGE = Path(__file__).parents[1]


def explain(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed through."""
    text = " ".join(str(error).split())
    if isinstance(error, Skip | comparison.Mismatch):
        return text or "skipped"
    libraries = (str(_PACKAGE), sys.prefix, sys.base_prefix, "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' * bool(text)}{text}{place}"

"""The manual's pages, and the examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return [code for named, code in FENCED.findall(text) if named == language]


def example(page, word, language="python"):
    """The page's one example that has this word."""
    (code,) = (each for each in blocks(page, language) if word in each)
    return code

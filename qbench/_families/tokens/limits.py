"""The texts that a tokenizer takes. Within these limits its time is in proportion to a text's length."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

LONGEST_TEXT = 50_000_000  # characters, each of which takes the tokenizer some 250 bytes
LONGEST_RUN = 1_000_000  # of one kind of character, well before the library's matcher gives up
LONGEST_NUMBER = 10_000  # where digits are grouped from the right, since each group looks at all that follow
_KINDS = {"blanks": r"\s", "digits": r"\d", "letters": r"[^\W\d]", "signs": r"[^\w\s]"}
_FROM_THE_RIGHT = re.compile(rb"\(\?=[^)]*\{3\}\)[*+]")


def check_limits(tokenizer: Any, text: Any) -> None:
    """Before a `tokenizers.Tokenizer` gets a text, or nested lists of texts."""
    if isinstance(text, list | tuple):
        for each in text:
            check_limits(tokenizer, each)
    if not isinstance(text, str) or len(text) <= LONGEST_NUMBER:
        return
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"a text of {len(text):,} characters is past the limit of {LONGEST_TEXT:,}")
    for kind, one in _KINDS.items() if len(text) > LONGEST_RUN else ():
        if re.search(f"(?<!{one}){one}{{{LONGEST_RUN + 1}}}", text):
            raise ValueError(f"the text has a run of {kind} that is past the limit of {LONGEST_RUN:,}")
    cuts = tokenizer.pre_tokenizer
    if cuts is not None and _FROM_THE_RIGHT.search(cuts.__getstate__()):
        from tokenizers import Regex, pre_tokenizers  # Python's own patterns lack \p{N}

        number = Regex(rf"(?<!\p{{N}})\p{{N}}{{{LONGEST_NUMBER + 1}}}")
        if pre_tokenizers.Split(number, "removed", invert=True).pre_tokenize_str(text):
            raise ValueError(f"the text has a run of digits that is past the limit of {LONGEST_NUMBER:,}")


@contextlib.contextmanager
def without_panics() -> Iterator[None]:
    """The library's panics are no `Exception`, so they would pass every handler."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # which no module exports
            raise
        raise ValueError(f"the tokenizer failed: {error}") from None

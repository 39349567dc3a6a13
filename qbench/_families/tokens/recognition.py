"""llama.cpp's name for a tokenizer's way of cutting text into words.

One way has many spellings in tokenizer.json, so it is known by how it cuts a text made to tell them apart.
"""

from __future__ import annotations

import random
from typing import Any

from tokenizers import pre_tokenizers

from qbench._families.tokens.backend import cuts_of, normalizer_of, stages_from
from qbench._families.tokens.pre_tokenizers import PRE_TOKENIZERS

# Other scripts' letters have no case or stand alone, since llama.cpp sees case only in ASCII.
_PARTS = [
    *"aBz'''   \n\n\r\t./-_$`<[17",
    *("'s", "'LL", "'re", "the", "Word", "AB", "1234567", "2024", "     ", " é "),
    *("中文", "かな", "한", "، ", "。", "२", "²", "कि", "\u200c", "\u00a0", "€", "🙂"),
]
_PROBE = "".join(random.Random(0).choices(_PARTS, k=4000))


def pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    stages = {key: tokenizer.get(key) for key in ("normalizer", "pre_tokenizer")}
    try:
        own = stages_from(stages)
    except Exception as error:  # the library raises Exception itself
        raise ValueError(f"its pre-tokenizer is malformed: {error}") from None
    wanted = own.pre_tokenizer and _words(own.normalizer, own.pre_tokenizer)
    alike = {
        way
        for way in set(PRE_TOKENIZERS.values())
        if _words(normalizer_of(way), pre_tokenizers.Sequence(cuts_of(way))) == wanted
    }
    if not (names := [name for name, way in PRE_TOKENIZERS.items() if way in alike]):
        raise ValueError(
            "it cuts text into words in a way that qbench does not know. "
            "Give llama.cpp's name for that way (tokenizer.ggml.pre) with --pre-tokenizer"
        )
    # The first, but not one that takes a word whole if this tokenizer does not.
    takes_words = tokenizer["model"].get("ignore_merges", True)
    return min(names, key=lambda name: PRE_TOKENIZERS[name].ignore_merges and not takes_words)


def _words(normalizer: Any, pre_tokenizer: Any) -> list[str]:
    text = _PROBE if normalizer is None else normalizer.normalize_str(_PROBE)
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

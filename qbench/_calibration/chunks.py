"""A text file as rows of token ids, for calibration and for scoring."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

SHORTEST_CHUNK = 4  # whose second half has a token to predict
_WINDOW = 1 << 16  # characters that are tokenized at a time, since each takes the tokenizer some 250 bytes


def read_text(path: Path) -> str:
    """With any line ends, so that a text scores the same wherever it was saved."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None


def chunks_of(tokenizer: Any, text: str, context: int, most: int | None) -> torch.Tensor:
    """The text as rows of `context` tokens, cut as llama.cpp cuts it. A shorter text is one shorter row."""
    ids = list(islice(chain.from_iterable(_tokens(tokenizer, text)), most and most * context))
    if len(ids) < SHORTEST_CHUNK:
        raise ValueError(f"the text has {len(ids)} tokens, and at least {SHORTEST_CHUNK} are needed")
    length = min(context, len(ids))
    chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)[:most]
    if ids[0] == tokenizer.bos_token_id:
        chunks[:, 0] = ids[0]
    return chunks


def _tokens(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """The ids of the whole text, from windows that overlap.

    A window's ends are tokenized as if the text ended there. So one hands over to the next in the middle of
    their overlap, if they agree on all the tokens around that place, and otherwise it grows.
    """
    if not getattr(tokenizer, "is_fast", False):  # one in Python does not say where its tokens lie
        yield tokenizer.encode(text, split_special_tokens=True, verbose=False)
        return

    def window(start: int, size: int) -> list[tuple[int, int]]:
        """Each token's place in the text, and its id."""
        found = tokenizer(
            text[start : start + size], split_special_tokens=True, verbose=False, return_offsets_mapping=True
        )
        spans = zip(found["offset_mapping"], found["input_ids"], strict=True)
        # The token that closes a text has no span.
        return [
            (start + (first if last or not index else size), id_)
            for index, ((first, last), id_) in enumerate(spans)
        ]

    start, size, done, overlap = 0, _WINDOW, -1, _WINDOW // 8
    current = window(start, size)
    while start + size < len(text):
        following = window(start + size - overlap, _WINDOW)
        middle = start + size - overlap // 2
        near = [
            [token for token in each if abs(token[0] - middle) < overlap // 4]
            for each in (current, following)
        ]
        if near[0] and near[0] == near[1]:
            yield [id_ for place, id_ in current if done <= place < middle]
            start, size, done, current = start + size - overlap, _WINDOW, middle, following
        else:
            current = window(start, size := 2 * size)
    yield [id_ for place, id_ in current if place >= done]

"""Whole texts through a step's graph, end to end and with no padding."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qbench._decoding.runner import Feed, Runner
from qbench_kernels.attention import ragged
from qbench_kernels.codegen import memory

_COUNTING = array("i", range(1 << 13))


class Text(NamedTuple):
    """`types` and `positions` are None for zeros, and for the model's own way of counting."""

    number: int  # its place among the caller's
    ids: Sequence[int]
    types: Sequence[int] | None = None
    positions: Sequence[int] | None = None


class Reader(Runner):
    """`pooling` says which tokens get a row of output: the first ("cls"), the last, or else all."""

    @property
    def is_causal(self) -> bool:
        """If so, its texts go through the cache as prompts do, and threads take turns."""
        return bool(self.graph.cached)

    def read(self, texts: Sequence[Text], pooling: str) -> np.ndarray:
        """Float32 rows, text by text. Each has at least one token, and has passed `check`."""
        if not self.is_causal:
            return self._read_at_once(texts, pooling)
        ends = [1 if pooling == "cls" else len(text.ids) for text in texts]
        feeds = [
            Feed(self.cache.empty, text.ids[:end], 1 if pooling == "lasttoken" else end, text.positions)
            for text, end in zip(texts, ends, strict=True)
        ]
        return self.run(feeds)[1]

    def check(self, text: Text) -> None:
        """Kernels trust their indices."""
        graph = self.graph
        self.check_ids(text.ids)
        if text.types is not None and graph.type_rows:
            self.check_ids(text.types, graph.type_rows)
        if text.positions is not None and graph.position_rows:
            self.check_ids(text.positions, graph.position_rows)
        if text.positions is None and len(text.ids) > graph.context:
            raise ValueError(f"{len(text.ids):,} tokens are past the model's context of {graph.context:,}")

    def _read_at_once(self, texts: Sequence[Text], pooling: str) -> np.ndarray:
        ids, types, positions, kept_rows = array("i"), array("i"), array("i"), array("i")
        for text in texts:
            start, count = len(ids), len(text.ids)
            ids += array("i", text.ids)
            types += array("i", bytes(4 * count) if text.types is None else text.types)
            positions += self._positions(text.ids) if text.positions is None else array("i", text.positions)
            if pooling in ("cls", "lasttoken"):
                kept_rows.append(start if pooling == "cls" else start + count - 1)
        kept_rows = kept_rows or _counting(len(ids))
        runs = ragged.describe([(len(text.ids), 0, 0, 0) for text in texts])
        rows = np.empty((len(kept_rows), self.graph.vocabulary), np.float32)
        inputs = [each.buffer_info()[0] for each in (ids, positions, positions, runs, runs, kept_rows, types)]
        self._call(self.program, (len(ids), len(kept_rows)), [*inputs, memory.address(rows)])
        return rows

    def _positions(self, ids: Sequence[int]) -> array[int]:
        """RoBERTa counts on from its padding token's id, and passes over that token."""
        if (padding := self.graph.padding_id) is None:
            return _counting(len(ids))
        counter = itertools.count(padding + 1)
        return array("i", [padding if each == padding else next(counter) for each in ids])


def _counting(stop: int) -> array[int]:
    return _COUNTING[:stop] if stop <= len(_COUNTING) else array("i", range(stop))

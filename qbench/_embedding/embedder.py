"""A file's model as an embedder or a reranker: texts in, and one row for each out."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from qbench._decoding import options
from qbench._embedding.prompted import encoding_of
from qbench._embedding.reader import Reader, Text
from qbench._embedding.steps import read_all
from qbench._errors import blaming
from qbench._families import pooled
from qbench._families.tokens.special import PREFIX
from qbench._families.weights import FileWeights
from qbench._terminal import progress_bar

_SMALLEST_NORM = 1e-12  # as in torch, so that zeros stay zeros


class Embedder:
    """Nothing in it changes, so threads and forked children can share it."""

    def __init__(self, reader: Reader, weights: FileWeights, context: int | None) -> None:
        self._reader, self._pooling = reader, pooled.pooling_of(weights.config, reader.is_causal)
        self._is_reranker = pooled.is_reranker(weights.config)
        self._normalizes = pooled.normalizes(weights.config)
        self._has_answers = pooled.has_answers(weights.config)
        self._dense = [weights.floats(part) for part in weights.parts if part.stem in pooled.DENSE]
        has_vocabulary = f"{PREFIX}tokens" in weights.metadata
        self._encoding = encoding_of(weights, reader.graph.context, context) if has_vocabulary else None
        self.context = self._encoding.length if self._encoding else context or reader.graph.context

    def embed(self, texts: Any, normalize: bool | None) -> np.ndarray:
        if self._is_reranker:
            raise ValueError("this model is a reranker, which gives no vectors; call score(query, documents)")
        normalize = self._normalizes if normalize is None else options.flag("normalize", normalize)
        texts = _listed(texts, "embed takes a list of texts; for a single one, call embed([text])")
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                with blaming(f"texts[{number}]"):
                    texts[number] = self._checked_ids(text)
        return self._rows("texts", len(texts), lambda number: self._tokens(texts[number]), normalize)

    def score(self, query: Any, documents: Any) -> np.ndarray:
        if not self._is_reranker:
            raise ValueError("this model is an embedder, which scores no pairs; call embed(texts)")
        if (labels := self._reader.graph.vocabulary) != 1 and not self._has_answers:
            raise ValueError(f"this model gives {labels} labels for a pair, and not one score")
        if not isinstance(query, str):
            raise TypeError(f"the query must be a text, not {query!r:.40}")
        documents = _listed(documents, "score takes a list of documents; for a single one, pass [document]")
        for number, each in enumerate(documents):
            if not isinstance(each, str):
                raise TypeError(f"documents[{number}] must be a text, not {each!r:.40}")
        rows = self._rows("documents", len(documents), lambda at: self._tokens(query, documents[at]), False)
        return rows[:, 0] - rows[:, 1] if self._has_answers else rows[:, 0]

    def _checked_ids(self, given: Any) -> list[int]:
        ids = given.tolist() if isinstance(given, np.ndarray) else given
        if not (isinstance(ids, list | tuple) and all(map(options.is_integer, ids))):
            raise TypeError(f"it must be a text or a list of token ids, not {given!r:.40}")
        if len(ids) > self.context:
            raise ValueError(f"its {len(ids):,} tokens are past the context of {self.context:,}")
        if ids:
            self._reader.check_ids(ids)
        return list(ids)

    def _tokens(self, *parts: Any) -> tuple[list[int], list[int] | None, bool]:
        if not isinstance(parts[0], str):
            return parts[0], None, False
        if self._encoding is None:
            raise ValueError("this file has no vocabulary, so it takes only lists of token ids")
        ids, types, is_cut = self._encoding.encode(*parts)
        if ids and self._encoding.tokens > self._reader.graph.embeddings:
            self._reader.check_ids(ids)
        # A model of one token type, such as RoBERTa, gets none from its tokenizer.
        if types is None or (rows := self._reader.graph.type_rows) < 2:
            return ids, None, is_cut
        self._reader.check_ids(types or [0], rows)
        return ids, types, is_cut

    def _rows(self, name: str, count: int, tokens_at: Callable[[int], Any], normalize: bool) -> np.ndarray:
        """A text without tokens gets zeros."""
        result = np.zeros((count, self._reader.graph.vocabulary), np.float32)
        is_cut, done, lock = np.zeros(count, bool), 0, threading.Lock()

        def text_at(number: int) -> Text:
            try:
                ids, types, is_cut[number] = tokens_at(number)
            except ValueError as error:
                raise ValueError(f"{name}[{number}]: {error}") from None
            return Text(number, ids, types)

        def take(texts: list[Text], rows: np.ndarray) -> None:
            nonlocal done
            rows = _means(texts, rows) if self._pooling == "mean" else rows
            for matrix in self._dense:  # row by row and without BLAS, whose sums depend on the batch
                rows = np.stack([np.einsum("ij,j->i", matrix, row) for row in rows])
            if not np.isfinite(rows).all():
                number = texts[np.isfinite(rows).all(1).argmin()].number
                raise ValueError(f"the result for {name}[{number}] is not finite; the file may be damaged")
            result[[text.number for text in texts]] = _normalized(rows) if normalize else rows
            with lock:
                show(done := done + len(texts))

        with progress_bar(count, "text") as show:
            read_all(self._reader, count, text_at, self._pooling, take)
        if self._reader.is_causal:
            self._reader.shrink()
        if cut := int(is_cut.sum()):
            warnings.warn(
                f"{cut:,} of the {count:,} {name} had to be cut to {self.context:,} tokens; "
                f"the first is {name}[{is_cut.argmax()}]",
                stacklevel=4,
            )
        return result


def _listed(given: Any, hint: str) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | bytearray | Mapping | Set):
        raise TypeError(hint)
    if hasattr(given, "columns"):  # a table, whose iterator gives its columns' names
        raise TypeError("a table is not a list of texts; pass one of its columns")
    return list(given)


def _means(texts: list[Text], rows: np.ndarray) -> np.ndarray:
    """Each sum goes row by row, so it has the same bits wherever its text lies."""
    means, start = np.empty((len(texts), rows.shape[1]), np.float32), 0
    for mean, text in zip(means, texts, strict=True):
        np.add.reduce(rows[start : start + len(text.ids)], out=mean)
        mean /= len(text.ids)
        start += len(text.ids)
    return means


def _normalized(rows: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(rows, dtype=np.float64).sum(1, keepdims=True))
    return rows / np.maximum(norms, _SMALLEST_NORM)

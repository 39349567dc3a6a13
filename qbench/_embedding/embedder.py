"""A file's model as an embedder or a reranker: texts in, and one row for each out."""

from __future__ import annotations

import threading
import warnings
from typing import Any

import numpy as np

from qbench._decoding import options
from qbench._embedding.inputs import Inputs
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
        hint = "embed takes a list of texts; for a single one, call embed([text])"
        return self._rows(Inputs("texts", texts, self._checked_text_or_ids, hint), (), normalize)

    def score(self, query: Any, documents: Any) -> np.ndarray:
        if not self._is_reranker:
            raise ValueError("this model is an embedder, which scores no pairs; call embed(texts)")
        if (labels := self._reader.graph.vocabulary) != 1 and not self._has_answers:
            raise ValueError(f"this model gives {labels} labels for a pair, and not one score")
        with blaming("the query"):
            query = self._checked_text(query)
        hint = "score takes a list of documents; for a single one, pass [document]"
        rows = self._rows(Inputs("documents", documents, self._checked_text, hint), (query,), False)
        return rows[:, 0] - rows[:, 1] if self._has_answers else rows[:, 0]

    def _checked_text(self, given: Any) -> str:
        if not isinstance(given, str):
            raise TypeError(f"it must be a text, not {given!r:.40}")
        if self._encoding is None:
            raise ValueError("this file has no vocabulary, so it takes only lists of token ids")
        return self._encoding.checked(given)

    def _checked_text_or_ids(self, given: Any) -> str | list[int]:
        if isinstance(given, str):
            return self._checked_text(given)
        ids = given.tolist() if isinstance(given, np.ndarray) else given
        if not (isinstance(ids, list | tuple) and all(map(options.is_integer, ids))):
            raise TypeError(f"it must be a text or a list of token ids, not {given!r:.40}")
        if len(ids) > self.context:
            raise ValueError(f"its {len(ids):,} tokens are past the context of {self.context:,}")
        if ids:
            self._reader.check_ids(ids)
        return list(ids)

    def _tokens(self, *parts: Any) -> tuple[list[int], list[int] | None, bool]:
        if self._encoding is None or not isinstance(parts[0], str):
            return parts[0], None, False
        ids, types, is_cut = self._encoding.encode(*parts)
        if ids and self._encoding.tokens > self._reader.graph.embeddings:
            self._reader.check_ids(ids)
        # A model of one token type, such as RoBERTa, gets none from its tokenizer.
        if types is None or (rows := self._reader.graph.type_rows) < 2:
            return ids, None, is_cut
        self._reader.check_ids(types or [0], rows)
        return ids, types, is_cut

    def _rows(self, inputs: Inputs, query: tuple[str, ...], normalize: bool) -> np.ndarray:
        """A row for each input, which follows the `query` if there is one. One without tokens gets zeros."""
        name, width = inputs.name, self._reader.graph.vocabulary
        result, is_cut = np.zeros((inputs.count or 0, width), np.float32), bytearray()
        start, done, lock = 0, 0, threading.Lock()

        def text_at(offset: int) -> Text:
            number = start + offset
            try:
                ids, types, is_cut[number] = self._tokens(*query, portion[offset])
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

        with progress_bar(inputs.count, "text") as show:
            for portion in inputs.portions():
                is_cut += bytes(len(portion))
                if len(is_cut) > len(result):  # in place, since a copy would double the memory
                    result.resize((len(is_cut), width), refcheck=False)
                read_all(self._reader, len(portion), text_at, self._pooling, take)
                start = done = len(is_cut)
        if self._reader.is_causal:
            self._reader.shrink()
        if cut := is_cut.count(True):
            warnings.warn(
                f"{cut:,} of the {len(is_cut):,} {name} had to be cut to {self.context:,} tokens; "
                f"the first is {name}[{is_cut.index(True)}]",
                stacklevel=4,
            )
        return result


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

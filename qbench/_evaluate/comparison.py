"""Several models on one text, of which the base runs only once.

If they all fit in memory, they take each chunk in turn. Otherwise one is loaded at a time, for a round of as
many chunks as there is room for the base's logits: a chunk's take 265 MB with a vocabulary of 260,000.
"""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qbench._backends import checked_device
from qbench._calibration.chunks import SHORTEST_CHUNK, chunks_of
from qbench._errors import blaming
from qbench._evaluate import scoring
from qbench._evaluate.models import context_length, open_model
from qbench._hub import gguf_behind, gguf_path
from qbench._memory import available_memory
from qbench.gguf import open_gguf

_USUAL_CONTEXT = 512
_MODELS_SHARE = 0.7  # of the free memory
_LOGITS_SHARE = 0.25
_MOST_LOGITS_BYTES = 4 << 30
_MOST_OTHER_TOKENS = 0.05  # of the ids that two vocabularies share: fine-tunes rename spare tokens


class ScoredModel:
    """One model, which can be let go and loaded again, and what it has scored."""

    def __init__(self, source: str, precision: str, device: str) -> None:
        self.source, self.precision, self._device = source, precision, device
        self.file_bytes = _file_bytes(source)  # None for a checkpoint
        self.seconds: list[float] = []  # of each chunk's forward pass
        self._scored: list[torch.Tensor] = []
        self._model: Any = None

    def open(self) -> Any:
        """Returns the tokenizer."""
        self._model, tokenizer = open_model(self.source, self.precision, self._device)
        self.context = context_length(self._model)
        self.vocabulary = self._model.config.get_text_config().vocab_size
        self.nbytes = self.file_bytes or self._model.get_memory_footprint()
        return tokenizer

    def close(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()  # a loaded model has cycles

    def take(self, chunk: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
        """Score a chunk, and return the logits."""
        if self._model is None:
            self.open()
        start = time.perf_counter()
        with blaming(self.source):
            logits = scoring.predict(self._model, chunk)
        self.seconds.append(time.perf_counter() - start)
        self._scored.append(scoring.score(chunk, logits, base))
        return logits

    @property
    def scores(self) -> scoring.Scores:
        return scoring.Scores(*torch.cat(self._scored, 1))

    def counters(self) -> dict[str, float]:
        """Its size and its scores, as a run stores them."""
        scores = self.scores
        found: dict[str, float] = {"file_bytes": self.file_bytes} if self.file_bytes else {}
        found["scored_tokens"] = len(scores.losses)
        for key, (value, error) in scores.estimates().items():
            found |= {key: value} | ({f"{key}_error": error} if math.isfinite(error) else {})
        return found


class ModelComparison:
    """Opens every model once as it is made, so that a bad one is found before any scoring."""

    def __init__(self, sources: Sequence[str], base: str | None, precision: str, device: str) -> None:
        self.models = [ScoredModel(source, precision, device) for source in sources]
        self.base = ScoredModel(base, "float", device) if base else None
        self._all = [self.base, *self.models] if self.base else self.models
        room, needed = _MODELS_SHARE * _free_memory(device), sum(each.file_bytes or 0 for each in self._all)
        self._tokens: dict[ScoredModel, list[str]] = {}
        for each in self._all:
            tokenizer = each.open()
            self._tokens[each] = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
            if each is self.models[0]:
                self._tokenizer = tokenizer
            needed += each.nbytes - (each.file_bytes or 0)
            self._fits = needed <= room or len(self._all) == 1
            self._make_room()

    def chunks(self, text: str, context: int | None, most: int | None) -> torch.Tensor:
        """The text as rows of ids from the first model's tokenizer, checked against every model."""
        longest = min(each.context for each in self._all)
        if (length := context or int(min(_USUAL_CONTEXT, longest))) > longest:
            raise ValueError(f"--context {length} is longer than the model's context of {longest}")
        if length < SHORTEST_CHUNK:
            raise ValueError(
                f"the model's context of {length} is too short to score; it takes {SHORTEST_CHUNK}"
            )
        chunks = chunks_of(self._tokenizer, text, length, most)
        first, used = self.models[0], chunks.unique().tolist()
        for each in self._all:
            if not _are_alike(self._tokens[first], self._tokens[each], used):
                raise ValueError(
                    f"{each.source} has another vocabulary than {first.source}, so they cannot be compared"
                )
            if used[-1] >= each.vocabulary:
                raise ValueError(f"the text has the token {used[-1]}, which {each.source}'s embedding lacks")
        return chunks

    def score(self, chunks: torch.Tensor, progress: Callable[[str], object]) -> None:
        size = self._round(chunks)
        for start in range(0, len(chunks), size):
            expected: dict[int, torch.Tensor] = {}
            for each in self._all:
                for index in range(start, min(start + size, len(chunks))):
                    if not self._fits or each is self._all[0]:
                        progress(
                            f"chunk {index + 1} of {len(chunks)}" + f", {each.source}" * (not self._fits)
                        )
                    if each is self.base:
                        expected[index] = each.take(chunks[index], None).cpu()
                    else:
                        each.take(chunks[index], expected.get(index))
                self._make_room()

    def close(self) -> None:
        """Free the models' memory, and keep their scores."""
        for each in self._all:
            each.close()

    def _round(self, chunks: torch.Tensor) -> int:
        """How many chunks a model takes before the next one has its turn."""
        if self._fits:
            return 1
        if self.base is None:
            return len(chunks)
        room = min(_MOST_LOGITS_BYTES, int(_LOGITS_SHARE * available_memory()))
        return max(1, room // (4 * self.base.vocabulary * len(scoring.targets_in(chunks[0]))))

    def _make_room(self) -> None:
        if not self._fits:
            self.close()


def _file_bytes(source: str) -> int | None:
    if (path := gguf_behind(source)) is None:
        return None
    with open_gguf(gguf_path(path)) as file:
        splits = {path, *(info.file.path for info in file.tensors.infos.values())}
    return sum(split.stat().st_size for split in {each.resolve() for each in splits})


def _free_memory(device: str) -> int:
    target = torch.device(checked_device(device))
    return torch.cuda.mem_get_info(target)[0] if target.type == "cuda" else available_memory()


def _are_alike(ours: Sequence[str], theirs: Sequence[str], used: Sequence[int]) -> bool:
    same = {id_ for id_, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one == other}
    return same.issuperset(used) and len(same) >= (1 - _MOST_OTHER_TOKENS) * min(len(ours), len(theirs))

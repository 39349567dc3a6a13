"""The tokens of a model that reads its texts within words of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from qbench._embedding.encoding import Encoding
from qbench._families import pooled
from qbench._families.weights import FileWeights

_PLACE = re.compile(r"\{(query|document)\}")


def encoding_of(weights: FileWeights, context: int, length: int | None) -> Encoding:
    metadata, ranks = weights.metadata, pooled.is_reranker(weights.config)
    if (key := pooled.PAIR_TEMPLATE if ranks else pooled.TEXT_TEMPLATE) not in metadata:
        return (_Prefixed if pooled.PROMPT in metadata else Encoding)(metadata, context, length)
    if {*_PLACE.findall(str(metadata[key]))} != {"document", *["query"] * ranks}:
        raise ValueError(f"{key} must have a place for {'{query} and ' * ranks}{{document}}")
    return _Templated(metadata, context, length, str(metadata[key]))


class _Prefixed(Encoding):
    def __init__(self, metadata: Mapping[str, Any], context: int, length: int | None) -> None:
        super().__init__(metadata, context, length)
        self._prompt = self.checked(str(metadata[pooled.PROMPT]))

    def _encode(self, *texts: str) -> tuple[list[int], list[int] | None, bool]:
        return super()._encode(self._prompt + texts[0], *texts[1:])


class _Templated(Encoding):
    """A long text loses its end, but not the template's, after which the model answers."""

    def __init__(self, metadata: Mapping[str, Any], context: int, length: int | None, template: str) -> None:
        super().__init__(metadata, context, length)
        self._template = self.checked(template)
        self._ending = self._start_of(_PLACE.split(self._template)[-1]).ids
        if self.length < (own := len(self._start_of(_PLACE.sub("", self._template)))) + 2:
            raise ValueError(
                f"a context of {self.length} leaves no room beside the {own} tokens of its prompt"
            )

    def _encode(self, *texts: str) -> tuple[list[int], list[int] | None, bool]:
        ids = self._start_of(
            _PLACE.sub(lambda place: texts[0 if place[1] == "query" else -1], self._template)
        ).ids
        if len(ids) <= self.length:
            return ids, None, False
        return ids[: self.length - len(self._ending)] + self._ending, None, True

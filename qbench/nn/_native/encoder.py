"""The `forward` of a model without a head, such as a `BertModel`, on the native step.

A pooler, and the head of a model around it, run in torch on the hidden states.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qbench._arrays import as_numpy
from qbench._embedding.reader import Reader, Text
from qbench._embedding.steps import read_all
from qbench.nn._native import calls
from qbench.nn._native.adapter import LiveAdapter
from qbench.nn._native.forward import NativeForward
from qbench.nn._native.step import capture, precision_of


class EncoderStep(Reader):
    def __init__(self, model: Any, precision: str) -> None:
        self.adapter = LiveAdapter(model, precision_of(model, precision))
        graph, weights, self.output_class = capture(model, precision, self.adapter.factors, is_headless=True)
        super().__init__(graph, weights)


class NativeEncoder(NativeForward):
    """Padding gets hidden states of zero. A call that runs in torch is logged, but no cause for a warning."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "forward")

    def step_for(self, given: dict[str, Any], more: int = 0) -> Any:
        found: Any = calls.other_purpose(self.model, given) or self._obstacle(given) or self._current_step()
        if isinstance(found, EncoderStep) and found.is_causal and self._setting(given, "use_cache"):
            found = "use_cache is on"
        elif isinstance(found, EncoderStep) and not found.is_causal and not _mask(given)[:, 0].all():
            found = "a row starts with padding, whose hidden state a pooler reads"
        self._note(found if isinstance(found, str) else "")
        return None if isinstance(found, str) else found

    def _obstacle(self, given: dict[str, Any]) -> str:
        types = given.get("token_type_ids")
        if reason := calls.obstacle(self.model, given | {"token_type_ids": None}):
            return reason
        if calls.cache_in(given) is not None:
            return "the call has a cache"
        if types is not None and not (calls.is_integer_matrix(types) and types.shape == _mask(given).shape):
            return "token_type_ids do not have the shape of input_ids"
        starts = np.diff(_mask(given).astype(np.int8), prepend=0) > 0
        return "the attention mask has padding between tokens" if starts.sum(1).max() > 1 else ""

    def _step_or_reason(self) -> Any:
        try:
            return EncoderStep(self.model, self._precision)
        except ValueError as error:
            return str(error)

    def _run(self, step: Any, given: dict[str, Any]) -> Any:
        ids, is_real = as_numpy(given["input_ids"], "input_ids"), _mask(given)
        types, positions = (
            None if given.get(name) is None else np.broadcast_to(as_numpy(given[name], name), ids.shape)
            for name in ("token_type_ids", "position_ids")
        )
        states = torch.zeros((*ids.shape, step.graph.vocabulary), dtype=torch.float32, device="cpu")
        whole, starts, counts = states.numpy(), is_real.argmax(1).tolist(), is_real.sum(1).tolist()

        def text_at(row: int) -> Text:
            own = slice(starts[row], starts[row] + counts[row])
            # transformers counts the padding that comes first.
            counted = range(own.start, own.stop) if own.start else None
            text = Text(
                row,
                ids[row, own].tolist(),
                None if types is None else types[row, own].tolist(),
                counted if positions is None else positions[row, own].tolist(),
            )
            if text.ids:
                step.check(text)
            return text

        def take(texts: list[Text], rows: np.ndarray) -> None:
            for row, *_ in texts:
                whole[row, starts[row] : starts[row] + counts[row]], rows = np.split(rows, [counts[row]])

        read_all(step, len(ids), text_at, "none", take)
        fields = {"last_hidden_state": states.to(self.model.dtype)}
        if (pooler := getattr(self.model, "pooler", None)) is not None:
            fields["pooler_output"] = pooler(fields["last_hidden_state"])
        result = step.output_class(**fields)
        return result if self._setting(given, "return_dict") else result.to_tuple()


def _mask(given: dict[str, Any]) -> np.ndarray:
    if (mask := given.get("attention_mask")) is None:
        return np.ones(given["input_ids"].shape, bool)
    return as_numpy(mask, "attention_mask") != 0

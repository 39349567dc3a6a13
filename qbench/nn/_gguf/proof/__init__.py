"""The proof of a conversion: the written file, read back, against its source as transformers runs it.

Rounding is set apart. `check_read_back` shows that each of the file's matrices is a rounding of one that
went into the writer, and the file then runs with those, so it has to give the source's very outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from qbench._families.pooled import DENSE
from qbench._families.read_back import MismatchError
from qbench.gguf import GGUFFile
from qbench.gguf._lazy import LazyTensor
from qbench.nn._gguf.proof import outputs, text
from qbench.nn._gguf.proof.deferred import Deferred
from qbench.nn._gguf.proof.original import Original, UncheckedError, quietly
from qbench.nn._gguf.streamed import StoredMatrix, streamed_model


class Verdict(NamedTuple):
    agreed: list[str]  # the subjects
    unchecked: list[str]  # a sentence for each reason


def prove(file: GGUFFile, unrounded: Iterable[LazyTensor], original: Original) -> Verdict:
    """Raises MismatchError at the first difference. The `unrounded` tensors run in place of the file's."""
    agreed: list[str] = []
    unchecked: dict[str, list[str]] = {}
    with quietly(), torch.no_grad():
        written = _written_model(file, unrounded)
        for subject, compare in _comparisons(file, written, original):
            try:
                compare()
                agreed.append(subject)
            except UncheckedError as cause:
                unchecked.setdefault(str(cause), []).append(subject)
    return Verdict(
        agreed, [f"not checked: {', '.join(each)}, since {why}" for why, each in unchecked.items()]
    )


def _comparisons(
    file: GGUFFile, written: Any, original: Original
) -> Sequence[tuple[str, Callable[[], None]]]:
    found: list[tuple[str, Callable[[], None]]] = []
    if original.has_tokenizer:
        tokens = text.Tokenizers(file.metadata, original)
        found += [("token ids", tokens.compare_ids), ("chat template", tokens.compare_templates)]
    if hasattr(written, "lm_head"):
        found.append(("end tokens", lambda: text.compare_ends(file.metadata, written, original)))
    if original.is_embedder or "pooling" in written.config:
        found.append(("pooling", lambda: outputs.compare_pooling(file.metadata, original)))
    if hasattr(written, DENSE[0]):
        found.append(("Dense steps", lambda: outputs.compare_dense_steps(written, original)))
    return [
        *found,
        ("context length", lambda: outputs.compare_context(written, original)),
        ("outputs", lambda: outputs.compare_outputs(written, original)),
    ]


def _written_model(file: GGUFFile, unrounded: Iterable[LazyTensor]) -> Any:
    tensors = {name: LazyTensor.of(name, tensor) for name, tensor in file.tensors.items()}
    tensors |= {each.name: each for each in unrounded}
    try:
        model = streamed_model(SimpleNamespace(metadata=file.metadata, tensors=list(tensors.values())))
    except ValueError as error:
        raise MismatchError(f"that it does not load ({error})") from None
    for layer in model.modules():
        if isinstance(layer, StoredMatrix) and len(layer.shape) == 2:  # a whole output layer is too large
            vars(layer)["forward"] = _by_chunks(layer)
    return model


def _by_chunks(layer: StoredMatrix) -> Callable[[torch.Tensor], torch.Tensor]:
    tensor, first, bias = layer.tensor, layer.rows.start, layer.bias

    def read(rows: slice) -> torch.Tensor:
        stored = tensor.read(slice(first + rows.start, first + rows.stop))
        if tensor.type.name in ("f16", "bf16"):  # which torch widens several times as fast as NumPy
            return torch.from_numpy(stored.view("int16")).view(getattr(torch, stored.dtype.name))
        return torch.from_numpy(tensor.floats(stored))

    weight = Deferred(layer.shape, torch.float32, read)
    return lambda x: torch.nn.functional.linear(x, weight, bias)

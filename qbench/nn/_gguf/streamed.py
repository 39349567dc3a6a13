"""A file's tensors as a transformers model in float32, whose matrices are read only when they are used.

The layers here work in the file's layout, so what is measured at them holds for the file's tensors.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from qbench._families.file_tensors import floats
from qbench._families.mixes import is_quantizable
from qbench._families.parts import Part
from qbench._families.weights import FileWeights
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._writer import row_chunks
from qbench.nn._gguf.load import Builder
from qbench.nn._modules.model_layers import regrouped
from qbench.nn._modules.stand_ins import embedding_scale, replace

_LOOKUP_ELEMENTS = 1 << 18  # rows of a table that lie this close share a read, which may have to open a file


class Source(Protocol):
    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def tensors(self) -> Sequence[LazyTensor]: ...


def streamed_model(source: Source) -> nn.Module:
    """It is in eval mode, and no parameter needs a gradient. One thread may use it at a time."""
    try:
        model = (builder := _StreamedBuilder(source)).build()
    except ValueError as error:
        raise ValueError(f"cannot run the model: {error}") from None
    model.file_parts = builder.parts
    return model.requires_grad_(False)


def routers(model: Any) -> dict[str, nn.Module]:
    """The float layers of a streamed model that weigh its experts, by their tensors' names."""
    parts = (part for part in model.file_parts if "ffn_gate_inp" in part.stem and part.attribute == "weight")
    return {part.name: model.get_submodule(part.module) for part in parts}


class _LastUsed:
    """The floats of one matrix, for all the layers of a model."""

    def __init__(self) -> None:
        self._held: dict[Hashable, torch.Tensor] = {}

    def get(self, key: Hashable, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key not in self._held:
            self._held.clear()
            self._held[key] = read()
        return self._held[key]


class StoredMatrix(nn.Module):
    """A linear layer, or one projection of every expert, over some `rows` of the file's tensor `name`."""

    def __init__(self, tensor: LazyTensor, rows: slice, bias: torch.Tensor | None, cache: _LastUsed) -> None:
        super().__init__()
        self.tensor, self.name, self.rows, self.bias, self._cache = tensor, tensor.name, rows, bias, cache
        self.shape = (*tensor.shape[:-2], rows.stop - rows.start, tensor.shape[-1])

    def weights(self, expert: int = 0) -> torch.Tensor:
        """Float32 (rows, cols), which the caller must not write to."""
        first = expert * self.tensor.shape[-2] + self.rows.start
        return self._cache.get((self.name, first), lambda: self._read(first))

    def _read(self, first: int) -> torch.Tensor:
        values = np.empty(self.shape[-2:], np.float32)
        for chunk in row_chunks(*values.shape):
            values[chunk] = self.tensor.floats(
                self.tensor.read(slice(first + chunk.start, first + chunk.stop))
            )
        with torch.inference_mode(False):  # the next to use them may want gradients
            return torch.from_numpy(values)

    def forward(self, x: torch.Tensor, ids: torch.Tensor | None = None) -> torch.Tensor:
        """For experts: (tokens, cols) and `ids` of (tokens, chosen) give (tokens, chosen, rows)."""
        if ids is None:
            y = _Product.apply(x, self, 0)
            return y if self.bias is None else y + self.bias
        y = x.new_empty((*ids.shape, self.shape[-2]))
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            y[tokens, places] = _Product.apply(x[tokens], self, expert)
        return y

    def extra_repr(self) -> str:
        return f"{self.name}, {self.shape}"


class _Product(torch.autograd.Function):
    """The backward pass reads the weights again, where autograd would keep those of every layer."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, matrix: StoredMatrix, expert: int) -> torch.Tensor:
        context.matrix, context.expert = matrix, expert
        return F.linear(x, matrix.weights(expert))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient @ context.matrix.weights(context.expert), None, None


class StoredTable(nn.Module):
    """An embedding: the rows of the file's tensor `name`, times `embed_scale`."""

    def __init__(self, tensor: LazyTensor, embed_scale: float) -> None:
        super().__init__()
        self.tensor, self.name, self.shape, self.embed_scale = tensor, tensor.name, tensor.shape, embed_scale
        self.rows = slice(0, tensor.shape[0])

    def forward(
        self, ids: torch.Tensor, change: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> torch.Tensor:
        wanted, places = ids.unique(return_inverse=True)
        rows = F.embedding(places, torch.from_numpy(change(read_rows(self.tensor, wanted.numpy()))))
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def extra_repr(self) -> str:
        return f"{self.name}, {self.shape}"


def read_rows(tensor: LazyTensor, numbers: np.ndarray) -> np.ndarray:
    """Float32 rows of the flattened matrix, by their ascending numbers."""
    if not 0 <= numbers[0] <= numbers[-1] < tensor.rows:
        raise ValueError(
            f"{tensor.name!r} has {tensor.rows} rows, and not rows {numbers[0]} to {numbers[-1]}"
        )
    span = max(1, _LOOKUP_ELEMENTS // tensor.shape[-1])
    groups = (np.array(list(near)) for _, near in itertools.groupby(numbers, lambda row: row // span))
    return tensor.floats(np.concatenate([tensor.picked(near).read(slice(None)) for near in groups]))


class _Rearranged(nn.Module):
    """Gives a matrix its input in the file's order, and its output to transformers in transformers'."""

    def __init__(self, matrix: nn.Module, groups: tuple[int, int] | None, order: np.ndarray | None) -> None:
        super().__init__()
        self.matrix, self.groups = matrix, groups
        self.order = None if order is None else torch.from_numpy(order)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.matrix(regrouped(x, self.groups) if self.groups else x)
        return y if self.order is None else y[..., self.order]


class _Scaled(nn.Module):
    """The factor that a file may have beside a matrix, or beside each expert, as NVFP4's do."""

    def __init__(self, matrix: StoredMatrix, scales: list[float]) -> None:
        super().__init__()
        self.matrix, self.scales = matrix, torch.tensor(scales)

    def forward(self, x: torch.Tensor, ids: torch.Tensor | None = None) -> torch.Tensor:
        return self.matrix(x * self.scales) if ids is None else self.matrix(x, ids) * self.scales[ids, None]


class _StreamedBuilder(Builder):
    def __init__(self, source: Source) -> None:
        self._stored = {each.name: each for each in source.tensors if is_quantizable(each.name, each.shape)}
        self._cache = _LastUsed()
        tensors = {each.name: each if each.name in self._stored else each.whole() for each in source.tensors}
        shapes = {each.name: each.shape for each in source.tensors}
        super().__init__(
            FileWeights(source.metadata, tensors, shapes), "float", torch.device("cpu"), torch.float32
        )

    def _fill(self, model: Any, part: Part) -> None:
        if not is_quantizable(part.name, part.shape):
            super()._fill(model, part)
        elif isinstance(empty := model.get_submodule(part.module), nn.Embedding):
            name, _ = self.tensors.claim(part.name, part.shape)
            replace(model, part.module, StoredTable(self._stored[name], float(embedding_scale(empty))))
        else:
            layer, order = self._projection(part), part.rows_in_file(self.config)
            if part.column_groups or order is not None:
                layer = _Rearranged(layer, part.column_groups, order)
            replace(model, part.module, layer)

    def _projection(self, part: Part) -> nn.Module:
        is_tied = self.weights.is_tied(part)
        name, index = (self.parts[0].name, None) if is_tied else self.tensors.claim(part.name, part.shape)
        bias = None
        if len(part.shape) == 2 and part.bias.name in self.tensors.extras:
            bias = torch.from_numpy(floats(self.tensors.take(part.bias.name, part.bias.shape)))
        rows = index[-1] if index else slice(0, part.shape[-2])
        matrix = StoredMatrix(self._stored[name], rows, bias, self._cache)
        return _Scaled(matrix, scales) if (scales := self._scales(part)) else matrix

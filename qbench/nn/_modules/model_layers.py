"""The further layers that GGUF models need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qbench._torch import operators
from qbench._torch.private import is_traced
from qbench._torch.products import autocast, converted, float_experts, widened_linear
from qbench.nn._pickles import stored
from qbench.nn.layers import FrozenEmbedding, QLinear, _PackedModule
from qbench.ops import qmatmul_experts
from qbench.tensor import QTensor


def _widened(x: torch.Tensor) -> torch.Tensor:
    return converted(x, torch.promote_types(x.dtype, torch.float32))


@stored
class ScaledQLinear(QLinear):
    """Weights with one more factor, as NVFP4's have. float16 holds neither it nor the product before it."""

    def __init__(self, w: QTensor, bias: Any, scale: float, **options: Any) -> None:
        super().__init__(w, bias, **options)
        self.scale = scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = autocast(x)
        return self._product(_widened(x) * self.scale, self.bias).to(x.dtype)

    def dequantize(self) -> torch.Tensor:
        return super().dequantize() * self.scale

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.scale, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.scale = float(state)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scale={self.scale:g}"


@stored
class RegroupedQLinear(QLinear):
    """The input has (a, b) `groups` of columns, which `weight` has as (b, a), since blocks cannot move."""

    def __init__(self, w: QTensor, bias: Any, groups: Sequence[int], **options: Any) -> None:
        super().__init__(w, bias, **options)
        self.groups = tuple(groups)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(regrouped(x, self.groups))

    def dequantize(self) -> torch.Tensor:
        return regrouped(super().dequantize(), self.groups[::-1])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, groups={self.groups}"


def regrouped(x: torch.Tensor, groups: Sequence[int]) -> torch.Tensor:
    return x.unflatten(-1, (*groups, -1)).transpose(-3, -2).flatten(-3)


@stored
class QExperts(_PackedModule):
    """One projection of every expert. `weight` has their rows one after another."""

    def __init__(self, w: QTensor, scales: list[float] | None, *, precision: str) -> None:
        self.experts, rows, cols = w.shape
        super().__init__(QTensor._wrap(w._storage, (self.experts * rows, cols)))
        self.precision = precision
        # As integers, which no `.half()` rounds.
        bits = None if scales is None else torch.tensor(scales, dtype=torch.float32).view(torch.int32)
        self.register_buffer("scale_bits", None if bits is None else bits.to(w.device))

    scale_bits: torch.Tensor | None
    stacked: QTensor

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            rows, cols = value.shape
            self.stacked = QTensor._wrap(value._storage, (self.experts, rows // self.experts, cols))
            self._handle, self._rows = operators.handle_for(self.stacked), rows // self.experts

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "stacked"}

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.scale_bits is None:
            return self._product(x, ids)
        return (
            self._product(_widened(x), ids) * F.embedding(ids, self.scale_bits.view(torch.float32)[:, None])
        ).to(x.dtype)

    def _product(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if is_traced(x):
            return operators.experts(x, self._handle, ids, self._rows, self.precision)
        return qmatmul_experts(x, self.stacked, ids, precision=self.precision)

    def extra_repr(self) -> str:
        return f"{self.stacked.shape}, format={self.weight.format}, precision={self.precision}"


@stored
class FloatExperts(nn.Module):
    """One projection of every expert, for weights that the file keeps in floats."""

    weight: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return float_experts(x, self.weight, ids)


@stored
class GatedExperts(nn.Module):
    """Stands for the `experts` of a transformers model."""

    def __init__(
        self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.act_fn = gate, up, down, activation

    def forward(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        hidden = self._gated(self.gate(x, ids), self.up(x, ids))
        return (_down(self.down, hidden, ids) * shares[..., None]).sum(1).to(x.dtype)

    def _gated(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return self.act_fn(gate) * up


@stored
class OwnGateExperts(GatedExperts):
    """For a model with a gate of its own: `act_fn` takes both projections, one after the other."""

    def _gated(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return self.act_fn(torch.cat([gate, up], -1).flatten(0, 1)).view_as(gate)


@stored
class ClampedExperts(nn.Module):
    """gpt-oss's experts: a clamped SwiGLU, and a bias of (experts, rows) for each projection."""

    def __init__(
        self, projections: Sequence[nn.Module], biases: Sequence[nn.Parameter], alpha: float, limit: float
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down = projections
        self.gate_bias, self.up_bias, self.down_bias = biases
        self.alpha, self.limit = alpha, limit

    def forward(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        gate = (self.gate(x, ids) + F.embedding(ids, self.gate_bias)).clamp(max=self.limit)
        up = (self.up(x, ids) + F.embedding(ids, self.up_bias)).clamp(min=-self.limit, max=self.limit)
        hidden = (up + 1) * (gate * torch.sigmoid(gate * self.alpha))
        y = _down(self.down, hidden, ids) + F.embedding(ids, self.down_bias)
        return (y * shares[..., None]).sum(1).to(x.dtype)


def _down(projection: nn.Module, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each of a token's experts has an input of its own here."""
    y = projection(hidden.flatten(0, 1), ids.reshape(-1, 1))
    return y.reshape(*ids.shape, y.shape[-1])


@stored
class HalfLinear(nn.Linear):
    """16-bit weights in a model of another dtype. They are widened as they are used.

    They are a buffer, since transformers takes a model's dtype from its first parameter.
    """

    weight: torch.Tensor

    def __init__(
        self, weight: torch.Tensor, bias: nn.Parameter | None, dtype: torch.dtype = torch.float32
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.register_buffer("weight", weight)
        self.register_buffer("_like", weight.new_empty(0, dtype=dtype), persistent=False)
        self.register_parameter("bias", bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = widened_linear(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.weight.dtype}"


@stored
class HalfEmbedding(FrozenEmbedding):
    weight: torch.Tensor
    _like: torch.Tensor

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.register_buffer("weight", weight)
        self.register_buffer("_like", weight.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        rows = F.embedding(indices, self.weight).to(self._like.dtype)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.weight.dtype}"


@stored
class ScaledEmbedding(nn.Embedding):
    """What a scaled embedding becomes in order to be trained."""

    embed_scale = 1.0

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        return super().forward(indices) * self.embed_scale

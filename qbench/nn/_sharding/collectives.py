"""Sharded layers, and the communication around them. Every rank is taken to compute the same loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from qbench._errors import BadIndexError
from qbench.nn._pickles import stored

Collective = Callable[[torch.Tensor], torch.Tensor]


@stored
@dataclass(frozen=True)
class Split:
    """A last dimension, of which rank r has the part from `edges[r]` to `edges[r + 1]`."""

    edges: tuple[int, ...]
    group: Any

    @property
    def own(self) -> slice:
        rank = dist.get_rank(self.group)
        return slice(*self.edges[rank : rank + 2])

    def times(self, factor: int) -> Split:
        return Split(tuple(edge * factor for edge in self.edges), self.group)

    def keep(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.shape[-1:] != self.edges[-1:]:
            raise ValueError(f"x must have the shape (..., {self.edges[-1]}), not {tuple(whole.shape)}")
        return whole[..., self.own].contiguous()

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        sizes = [stop - start for start, stop in zip(self.edges, self.edges[1:], strict=False)]
        padded = F.pad(part, (0, max(sizes) - part.shape[-1])).contiguous()  # gloo takes only equal parts
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self.group)
        return torch.cat([each[..., :size] for each, size in zip(parts, sizes, strict=True)], -1)

    def add_up(self, partial: torch.Tensor) -> torch.Tensor:
        total = partial.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def share_random_state(self, layer: nn.Module, *_: Any) -> None:
        """A forward hook. Whatever each rank's seed, all then draw the first rank's token from the logits."""
        weights: Any = (each.weight for each in layer.modules() if hasattr(each, "weight"))
        device = torch.device(next(weights).device)
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        dist.broadcast(state := generator.get_state().to(device), group=self.group, group_src=0)
        generator.set_state(state.cpu())

    def __deepcopy__(self, memo: dict[int, Any]) -> Split:
        return self


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: Collective, backward: Collective) -> torch.Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.step(grad), None, None


def _exchange(x: torch.Tensor, forward: Collective, backward: Collective) -> torch.Tensor:
    return (
        _Exchange.apply(x, forward, backward) if torch.is_grad_enabled() and x.requires_grad else forward(x)
    )


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


@stored
class RowShard(nn.Module):
    """Some of a layer's outputs. Unless `gathers`, they stay apart, for a ColumnShard to take."""

    def __init__(self, share: nn.Module, split: Split, *, gathers: bool) -> None:
        super().__init__()
        self.share, self.split, self.gathers = share, split, gathers

    def forward(self, x: torch.Tensor, *expert_ids: torch.Tensor) -> torch.Tensor:
        y = self.share(_exchange(x, _same, self.split.add_up), *expert_ids)
        return _exchange(y, self.split.gather, self.split.keep) if self.gathers else y


@stored
class ColumnShard(nn.Module):
    """Some of a layer's inputs. Unless `selects`, they come as a RowShard left them."""

    def __init__(self, share: nn.Module, split: Split, bias: nn.Parameter | None, *, selects: bool) -> None:
        super().__init__()
        self.share, self.split, self.bias, self.selects = share, split, bias, selects

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _exchange(x, self.split.keep, self.split.gather) if self.selects else x
        y = _exchange(self.share(x), self.split.add_up, _same)
        return y if self.bias is None else y + self.bias.to(y.dtype)


@stored
class EmbeddingShard(nn.Module):
    """Some of an embedding's rows."""

    def __init__(self, share: nn.Module, split: Split) -> None:
        super().__init__()
        self.share, self.split = share, split

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        own, rows = self.split.own, self.split.edges[-1]
        if (outside := indices[(indices < 0) | (indices >= rows)]).numel():
            raise BadIndexError(f"index {int(outside[0])} is out of range for an embedding of {rows} rows")
        is_own = (indices >= own.start) & (indices < own.stop)
        found = self.share(indices[is_own] - own.start)
        y = found.new_zeros((*indices.shape, found.shape[-1]))
        y[is_own] = found
        return self.split.add_up(y)

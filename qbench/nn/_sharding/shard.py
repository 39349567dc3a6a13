"""shard: choosing how each packed layer is split over the ranks, and cutting out this rank's share."""

from __future__ import annotations

import copy
import math
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from qbench import _families
from qbench._families.family import Pairing
from qbench._torch import private
from qbench.nn._modules.model_layers import QExperts, RegroupedQLinear
from qbench.nn._modules.stand_ins import replace
from qbench.nn._native import forward
from qbench.nn._sharding.collectives import ColumnShard, EmbeddingShard, RowShard, Split
from qbench.nn.layers import QEmbedding, QLinear, _PackedModule
from qbench.tensor import QTensor

_SPLITS = ("auto", "rows", "columns")
_CHUNK_BYTES = 4 << 20


def shard(model: nn.Module, *, split: str = "auto", group: Any = None) -> nn.Module:
    """Keep only this rank's share of each packed layer, and return the model. Every rank must call it.

    Afterwards every rank gives the model the same input, and gets the whole result. `split` is "rows",
    "columns" or "auto", which uses both so that a transformer block communicates only twice.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(split, str) or split not in _SPLITS:
        raise ValueError(f"split must be one of {', '.join(_SPLITS)}, not {split!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    if any(isinstance(module, RowShard | ColumnShard | EmbeddingShard) for module in modules.values()):
        raise ValueError("the model is sharded already")
    layers = {name: module for name, module in modules.items() if isinstance(module, _PackedModule)}
    if not layers:
        raise ValueError("the model has no packed layers to shard; see quantize_module and load_gguf")
    _join()
    _check_same_model(layers, split, group)

    cutter = _Cutter(group, {id(layer.weight) for layer in layers.values() if isinstance(layer, QEmbedding)})
    if split == "auto":
        for module in model.modules():
            family = _families.of_module(module)
            for pairing in family.pairings if family else ():
                cutter.pair(module, pairing)
    for layer in layers.values():
        cutter.cut(layer, by_columns=split == "columns")
    for name, layer in layers.items():
        if name:
            replace(model, name, cutter.shards[layer])
    if (head := _source_of_logits(model)) is not None:
        head.register_forward_hook(Split((), group).share_random_state)
    forward.forget_step(model)
    return cutter.shards.get(model, model)


def _source_of_logits(model: Any) -> nn.Module | None:
    """transformers' head, or the whole of any other model that reads tokens."""
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings()
    return model if any(isinstance(each, nn.Embedding | EmbeddingShard) for each in model.modules()) else None


def _join() -> None:
    if dist.is_initialized():
        return
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ):
        raise ValueError("shard needs a process group: start with torchrun, or call init_process_group")
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")


def _check_same_model(layers: dict[str, _PackedModule], split: str, group: Any) -> None:
    """Ranks that differ would hang, or add up what does not belong together."""
    own = [split, *((name, layer.weight.shape, layer.weight.format) for name, layer in layers.items())]
    everyone = [own] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    for rank, other in enumerate(everyone):
        if other != everyone[0]:
            raise ValueError(f"ranks 0 and {rank} differ in their packed layers, or in `split`")


class _Cutter:
    def __init__(self, group: Any, embedded: set[int]) -> None:
        self.group, self.ranks, self.embedded = group, dist.get_world_size(group), embedded
        self.shards: dict[nn.Module, nn.Module] = {}
        self._shares: dict[tuple[Any, ...], QTensor] = {}  # so that tied weights stay tied

    def pair(self, block: Any, pairing: Pairing) -> None:
        """Split an attention or an MLP by heads or channels, if its last layer's blocks allow it."""
        layers: list[Any] = [getattr(block, name, None) for name in (*pairing.first, pairing.last)]
        if not all(isinstance(layer, QLinear) for layer in layers) or layers[0] in self.shards:
            return
        *first, last = layers
        if isinstance(last, RegroupedQLinear):  # whose columns are in another order than its input's
            return
        # What cannot be divided: a key-value head with its query heads, or a channel.
        units = (
            getattr(block, pairing.heads_of).out_features // block.head_dim
            if pairing.heads_of
            else last.in_features
        )
        unit_cols = last.in_features // units
        step = math.lcm(unit_cols, _block_size(last)) // unit_cols
        if units // step < self.ranks:
            return
        split = self._even(units // step).times(step)
        for layer in first:
            self.shards[layer] = self._rows(layer, split.times(layer.out_features // units), gathers=False)
        self.shards[last] = self._columns(last, split.times(unit_cols), selects=False)
        for norm in (getattr(block, name) for name in pairing.norms if hasattr(block, name)):
            if norm.weight.requires_grad:  # each rank sees the gradient of its own heads
                norm.weight.register_hook(split.add_up)

    def cut(self, layer: _PackedModule, *, by_columns: bool) -> None:
        if layer in self.shards:
            return
        rows, cols = layer.weight.shape
        blocks = cols // _block_size(layer)
        if isinstance(layer, QEmbedding):
            split = self._even(rows)
            self.shards[layer] = EmbeddingShard(self._share(layer, split.own, slice(0, cols)), split)
        elif isinstance(layer, QExperts):
            self.shards[layer] = self._rows(layer, self._even(rows // layer.experts), gathers=True)
        elif isinstance(layer, RegroupedQLinear):
            self.shards[layer] = self._rows(layer, self._even(rows), gathers=True)
        elif by_columns and blocks >= self.ranks and id(layer.weight) not in self.embedded:
            self.shards[layer] = self._columns(layer, self._even(blocks).times(cols // blocks), selects=True)
        else:
            self.shards[layer] = self._rows(layer, self._even(rows), gathers=True)

    def _even(self, count: int) -> Split:
        return Split(tuple(count * rank // self.ranks for rank in range(self.ranks + 1)), self.group)

    def _rows(self, layer: Any, split: Split, *, gathers: bool) -> RowShard:
        share = self._share(layer, split.own, slice(0, layer.weight.shape[1]))
        if (bias := getattr(layer, "bias", None)) is not None:
            share.bias = nn.Parameter(bias.detach()[split.own].clone(), bias.requires_grad)
        return RowShard(share, split, gathers=gathers)

    def _columns(self, layer: Any, split: Split, *, selects: bool) -> ColumnShard:
        share = self._share(layer, slice(0, len(layer.weight)), split.own)
        share.bias = None
        return ColumnShard(share, split, layer.bias, selects=selects)

    def _share(self, layer: Any, rows: slice, cols: slice) -> Any:
        """The layer with a part of its weights, and without its hooks, which the shard takes over."""
        key = (id(layer.weight), rows.start, rows.stop, cols.start, cols.stop)
        if key not in self._shares:
            self._shares[key] = _cut_out(layer.weight, getattr(layer, "experts", 1), rows, cols)
        share = copy.copy(layer)
        nn.Module.__init__(share)
        for table in (private.own_parameters, private.own_buffers):
            table(share).update(table(layer))
        share.weight = self._shares[key]
        return share


def _block_size(layer: _PackedModule) -> int:
    return layer.weight._storage.format.block_size


def _cut_out(weight: QTensor, matrices: int, rows: slice, cols: slice) -> QTensor:
    """A copy of these rows and whole blocks of each stacked matrix, which keeps nothing else alive."""
    storage, fmt = weight._storage, weight._storage.format
    first, last = fmt.row_bytes(cols.start), fmt.row_bytes(cols.stop)
    raw = np.empty((matrices, rows.stop - rows.start, last - first), np.uint8)
    step = max(1, _CHUNK_BYTES // fmt.row_bytes(storage.cols))
    for index, matrix in enumerate(raw):
        top = index * (storage.rows // matrices) + rows.start
        for start in range(0, len(matrix), step):
            stop = min(start + step, len(matrix))
            matrix[start:stop] = storage.raw(slice(top + start, top + stop))[:, first:last]
    shape = (matrices * raw.shape[1], cols.stop - cols.start)
    return QTensor._adopt(raw, fmt, shape).to(weight.device)

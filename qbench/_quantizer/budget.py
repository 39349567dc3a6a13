"""A size for the whole file: which types each tensor may have, and the choice among them that costs least."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from qbench._families.mixes import MIXES, Mix
from qbench._families.tensor_types import Override
from qbench._quantizer.pipeline import Step, _is_weight, output_size
from qbench.gguf import _spec
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._writer import padded

# Those that llama.cpp's mixes use for ordinary models, so its backends have kernels for them.
_TYPES = (
    "iq1_s iq1_m iq2_xxs iq2_xs iq2_s q2_k iq3_xxs iq3_s q3_k iq4_xs q4_k q5_k q6_k q8_0",
    "mxfp4 iq4_nl q4_0 q4_1 q5_0 q5_1 q8_0",  # for rows that are not a multiple of 256
)
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) *(?:([kmgt])(i?)b?|b)?", re.ASCII)
_CELLS = 1 << 16  # of the knapsack's table


def parse_size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(
            f"--size takes a size such as 4GB, 3.5GiB or 900MB, or a number of bytes; got {text!r}"
        )
    number, prefix, is_binary = found.groups()
    return int(Decimal(number) * (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " ")))


class Budget:
    """Chooses the types of `steps`, but for the tensors that `overrides` pin. It reads no weights."""

    def __init__(
        self,
        size: int,
        steps: Sequence[Step],
        metadata: dict[str, Any],
        overrides: Sequence[Override],
        requantize: bool,
    ) -> None:
        self._steps, self._alignment = steps, _spec.alignment_of(metadata)
        self.free = {
            step.source.name: step
            for step in steps
            if _is_weight(step.source) and not any(one.pattern.search(step.source.name) for one in overrides)
        }
        self.types = {name: _types_for(step.source, requantize) for name, step in self.free.items()}
        smallest = [replace(step, type=self.types.get(step.source.name, [step.type])[0]) for step in steps]
        if (least := output_size(smallest, metadata)) > size:
            is_packed = any(step.source.type.block_size > 1 for step in self.free.values())
            raise ValueError(
                f"the model does not fit in {size:,} bytes; the least that it fits in is --size {least}"
                f" ({least / 1e6:,.1f} MB)"
                + ", with the types that --tensor-type pins" * bool(overrides)
                + ". Its quantized tensors shrink only with --allow-requantize"
                * (is_packed and not requantize)
            )
        self._room = size - least
        if sum(self._extra_bytes(name)[-1] for name in self.free) <= self._room:
            self.types = {name: kinds[-1:] for name, kinds in self.types.items()}

    @property
    def has_choice(self) -> bool:
        return any(len(kinds) > 1 for kinds in self.types.values())

    def _extra_bytes(self, name: str) -> list[int]:
        shape = self.free[name].source.shape
        sizes = [padded(_spec.size_in_bytes(kind, shape), self._alignment) for kind in self.types[name]]
        return [size - sizes[0] for size in sizes]

    def spend(self, costs: Mapping[str, np.ndarray]) -> Mix:
        """Set the steps' types, given the cost of each of `types`. The mix is what to call the file."""
        sizes = list(map(self._extra_bytes, self.free))
        chosen = cheapest(sizes, [list(costs.get(name, [0.0])) for name in self.free], self._room)
        for (name, step), index in zip(self.free.items(), chosen, strict=True):
            step.type = self.types[name][index]
            step.wanted = step.type.name

        def weights_in(mix: Mix) -> int:
            return sum(math.prod(step.source.shape) for step in self._steps if step.type.name == mix.base)

        return max(MIXES.values(), key=weights_in)


def _types_for(tensor: LazyTensor, requantize: bool) -> list[_spec.TensorType]:
    """From the smallest, up to the tensor's own type, which loses nothing."""
    cols, own = tensor.shape[-1], tensor.type
    if own.block_size > 1 and not requantize:
        return [own]
    kinds = [_spec.TYPES_BY_NAME[name] for name in (*_TYPES[cols % 256 > 0].split(), "f16")]
    fitting = (kind for kind in kinds if cols % kind.block_size == 0)
    smaller = [kind for kind in fitting if kind.row_bytes(cols) < own.row_bytes(cols)]
    return [*smaller, _spec.PLAIN["f32"] if own.name == "f64" else own]


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], room: int) -> list[int]:
    """The multiple-choice knapsack: an index for each item, whose first size is 0, that fit `room` together.

    Taking the best cost for each byte in turn would do badly where one item is a fifth of the model.
    """
    cell = max(math.gcd(*(size for own in sizes for size in own)), -(-room // _CELLS), 1)
    widths = [[-(-size // cell) for size in own] for own in sizes]
    best, picks = np.zeros(min(room // cell, sum(map(max, widths))) + 1), []
    for own, own_costs in zip(widths, costs, strict=True):
        totals = np.full((len(own), len(best)), np.inf)
        for total, width, cost in zip(totals, own, own_costs, strict=True):
            total[width:] = best[: max(0, len(best) - width)] + cost
        best = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    chosen, cells = [0] * len(sizes), len(best) - 1
    for item in reversed(range(len(sizes))):
        chosen[item] = int(picks[item][cells])
        cells -= widths[item][chosen[item]]

    # Sizes were rounded up to whole cells, which leaves some room.
    while True:
        left = room - sum(own[now] for own, now in zip(sizes, chosen, strict=True))
        upgrades = [
            (costs[item][now] - cost, item, index)
            for item, now in enumerate(chosen)
            for index, cost in enumerate(costs[item])
            if cost < costs[item][now] and sizes[item][index] - sizes[item][now] <= left
        ]
        if not upgrades:
            return chosen
        _, item, chosen[item] = max(upgrades)

"""Planes: the common form of every format, and its meaning in plain NumPy.

    weight = 2**exponent * block_scale * group_scale * code  +  min_sign * block_min * group_min

A factor that a format lacks counts as one, and a format without a block min has no second term.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import numpy as np

UE4M3_NAN = 0x7F  # the bit pattern after the greatest number


@dataclass(frozen=True)
class Levels:
    """What a stored integer of `bits` bits stands for: `table[stored]`, or else `stored - offset`."""

    bits: int
    offset: int = 0
    table: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.table is not None and (self.bits > 4 or len(self.table) != 1 << self.bits):
            raise ValueError("a table has one entry for each stored value, and at most 16")

    @property
    def values(self) -> tuple[int, ...]:
        return self.table or tuple(range(-self.offset, (1 << self.bits) - self.offset))


class ScaleType(enum.Enum):
    """How a block's scale and min are stored."""

    FP16 = enum.auto()
    E8M0 = enum.auto()
    UE4M3 = enum.auto()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self is ScaleType.FP16 else np.uint8)


@functools.cache
def scale_values(scale_type: ScaleType, exponent: int = 0) -> np.ndarray:
    """The float32 value of every bit pattern of a scale, times 2**exponent."""
    stored = np.arange(256**scale_type.dtype.itemsize)
    with np.errstate(over="ignore", invalid="ignore"):
        if scale_type is ScaleType.FP16:
            values = stored.astype(np.uint16).view(np.float16).astype(np.float64)
        elif scale_type is ScaleType.E8M0:
            values = np.ldexp(1.0, stored - 127)
        else:
            power, fraction = stored >> 3 & 15, stored & 7
            values = np.where(power, np.ldexp(8.0 + fraction, power - 10), fraction / 512)
            values[UE4M3_NAN] = 0  # as GGML reads it
        return np.ldexp(values, exponent).astype(np.float32)


@dataclass(frozen=True)
class Scheme:
    """Which factors a format has, and their widths: all that a kernel knows of it."""

    block_size: int
    codes: Levels
    group_size: int = 32
    group_scales: Levels | None = None
    group_mins: Levels | None = None
    min_sign: int = 0
    scale_type: ScaleType = ScaleType.FP16
    exponent: int = 0

    def __post_init__(self) -> None:
        if self.group_size not in (16, 32) or self.block_size % self.group_size:
            raise ValueError("a block is a whole number of groups of 16 or 32 weights")
        if self.group_mins and not self.min_sign:
            raise ValueError("group mins need a min_sign")

    def __hash__(self) -> int:
        """It is in the key of every plan and kernel, and all of its fields take long to hash."""
        return hash((self.block_size, self.codes.bits, self.codes.offset, self.group_size, self.min_sign))

    @property
    def groups(self) -> int:
        """Groups in a block."""
        return self.block_size // self.group_size

    @functools.cached_property
    def plane_shapes(self) -> dict[str, tuple[int, np.dtype]]:
        """For each plane that exists, its entries per block and their type."""
        byte = np.dtype(np.uint8)
        shapes = {"codes": (self.block_size, byte), "block_scales": (1, self.scale_type.dtype)}
        if self.min_sign:
            shapes["block_mins"] = (1, self.scale_type.dtype)
        if self.group_scales:
            shapes["group_scales"] = (self.groups, byte)
        if self.group_mins:
            shapes["group_mins"] = (self.groups, byte)
        return shapes


# The formats that have each scheme, and so share its kernels. It serves only to name those in a profile.
FORMATS_OF: dict[Scheme, list[str]] = {}


@dataclass(frozen=True)
class Planes:
    """A chunk of rows: one contiguous (rows, blocks, entries) array of stored integers per factor."""

    scheme: Scheme
    arrays: dict[str, np.ndarray]

    @classmethod
    def zeros(cls, scheme: Scheme, rows: int, cols: int) -> Planes:
        blocks = cols // scheme.block_size
        shapes = scheme.plane_shapes.items()
        return cls(scheme, {name: np.zeros((rows, blocks, size), dtype) for name, (size, dtype) in shapes})

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def select(self, rows: slice | np.ndarray) -> Planes:
        return Planes(self.scheme, {name: array[rows] for name, array in self.arrays.items()})

    @property
    def shape(self) -> tuple[int, int]:
        rows, blocks, size = self["codes"].shape
        return rows, blocks * size

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The reference meaning: float64 scaled codes and signed mins, whose sum is the weights."""
        scheme = self.scheme

        def per_weight(name: str, levels: Levels | None) -> np.ndarray:
            if levels is None:
                return np.ones(scheme.block_size)
            values = np.array(levels.values, np.float64)[self[name]]
            return values.repeat(scheme.block_size // values.shape[-1], axis=-1)

        scaled = per_weight("codes", scheme.codes) * per_weight("group_scales", scheme.group_scales)
        scaled *= scale_values(scheme.scale_type, scheme.exponent)[self["block_scales"]]
        mins = np.zeros_like(scaled)
        if scheme.min_sign:
            block_mins = scale_values(scheme.scale_type)[self["block_mins"]]
            mins += scheme.min_sign * block_mins * per_weight("group_mins", scheme.group_mins)
        return scaled.reshape(self.shape), mins.reshape(self.shape)

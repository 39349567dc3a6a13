"""Seeded weights and activations that show a kernel's faults. Each table starts with its plainest entry."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from qbench._parity.bound import SMALLEST_BLOCK, TOP_CODE
from qbench.tensor import QTensor
from qbench_kernels.formats.format import Format
from qbench_kernels.formats.sample import random_blocks
from qbench_kernels.planes import Planes, ScaleType

# The bit patterns that scales are drawn from. Ordinary ones make weights of about unit size.
SCALES: dict[str, dict[ScaleType, range]] = {
    "ordinary scales": {},
    "some scales of zero": {},
    "subnormal scales": {
        ScaleType.FP16: range(1, 0x400),
        ScaleType.E8M0: range(2),
        ScaleType.UE4M3: range(1, 8),
    },
    "very large scales": {
        ScaleType.FP16: range(0x7800, 0x7C00),
        ScaleType.E8M0: range(144, 151),
        ScaleType.UE4M3: range(0x70, 0x7F),
    },
    "scales of every size": {
        ScaleType.FP16: range(0x7C00),
        ScaleType.E8M0: range(100, 151),
        ScaleType.UE4M3: range(0x7F),
    },
}
_SIGN_BIT = 0x8000
_ONE = TOP_CODE / 64  # the peak of a token, before it is scaled; int8's step is then a power of two


def weights(
    fmt: Format, rows: int, cols: int, random: Generator, *, scales: str, negative: bool, extreme: bool
) -> QTensor:
    """Random payloads, with finite scales of the kind that `scales` names."""
    planes = fmt.to_planes(random_blocks(fmt, rows * cols // fmt.block_size, random).reshape(rows, -1))
    if extreme:
        _make_extreme(fmt, planes, random)
    for name in [name for name in ("block_scales", "block_mins") if name in planes.arrays]:
        plane = planes[name]
        if patterns := SCALES[scales].get(fmt.scheme.scale_type):
            plane[...] = random.integers(patterns.start, patterns.stop, plane.shape)
        if scales == "some scales of zero":
            plane[_some(plane.shape, random)] = 0
        if negative:
            plane[_some(plane.shape, random)] |= _SIGN_BIT
    return QTensor.from_bytes(fmt.from_planes(planes), fmt.name, (rows, cols))


def _some(shape: tuple[int, ...], random: Generator) -> np.ndarray:
    """About half, and never none."""
    draws = random.random(shape)
    return draws <= max(0.5, draws.min())


def _make_extreme(fmt: Format, planes: Planes, random: Generator) -> None:
    """Each row gets the lowest or the highest of each small integer throughout, as overflows need."""
    rows, cols = planes.shape
    for name in ("codes", "group_scales", "group_mins"):
        if name == "codes" and fmt.codec:  # not every choice of codes can be stored
            fill = random.choice(np.array([0, 0xFF], np.uint8), (rows, 1))
            planes[name][...] = fmt.to_planes(fill.repeat(fmt.row_bytes(cols), axis=1))[name]
        elif levels := getattr(fmt.scheme, name):
            ends = [np.argmin(levels.values), np.argmax(levels.values)]
            planes[name][...] = random.choice(ends, (rows, 1, 1))


def exact_activations(batch: int, cols: int, seed: int | Generator = 0) -> np.ndarray:
    """Dense float32 tokens that int8 holds exactly, whatever its blocks: each has the code 127 or -127."""
    random = np.random.default_rng(seed)
    codes = random.integers(-TOP_CODE, TOP_CODE + 1, (batch, cols // SMALLEST_BLOCK, SMALLEST_BLOCK))
    places = random.integers(SMALLEST_BLOCK, size=(*codes.shape[:2], 1))
    np.put_along_axis(codes, places, random.choice([-TOP_CODE, TOP_CODE], places.shape), axis=2)
    # With more than half of the peak in one of every two columns that are eight apart, no value is loud.
    first, second = np.split(codes, 2, axis=2)
    second += np.where(second < 0, -64, 64) * (np.maximum(np.abs(first), np.abs(second)) < 64)
    return (codes.reshape(batch, cols) * (_ONE / TOP_CODE)).astype(np.float32)


def each_column(cols: int) -> np.ndarray:
    """A token for each column, which reads that column's weights."""
    return np.eye(cols, dtype=np.float32) * np.float32(_ONE)


def _one_hot(batch: int, cols: int, random: Generator) -> np.ndarray:
    x = np.zeros((batch, cols))
    x[np.arange(batch), random.integers(cols, size=batch)] = random.choice([-_ONE, _ONE], batch)
    return x


def _between_codes(batch: int, cols: int, random: Generator) -> np.ndarray:
    """A peak, and beside it one value, whose rounding no other hides."""
    x = _one_hot(batch, cols, random)
    x[np.arange(batch), np.abs(x).argmax(axis=1) ^ 1] = random.uniform(-_ONE, _ONE, batch)
    return x


def _extreme(batch: int, cols: int, random: Generator) -> np.ndarray:
    return random.choice([-_ONE, _ONE], (batch, 1)).repeat(cols, axis=1)


def _gaussian(batch: int, cols: int, random: Generator) -> np.ndarray:
    return np.clip(random.standard_normal((batch, cols)) / 2, -_ONE, _ONE)


def _outliers(batch: int, cols: int, random: Generator) -> np.ndarray:
    spikes = _one_hot(batch, cols, random)
    return np.where(spikes, spikes, _gaussian(batch, cols, random) / 256)


def _loud(batch: int, cols: int, random: Generator, columns: np.ndarray) -> np.ndarray:
    """The same columns are 10 to 1,000 times as loud as the rest, in every token."""
    gains = 10 ** random.uniform(random.uniform(1, 3), 3, len(columns))
    x = _gaussian(batch, cols, random)
    x[:, columns] = (
        gains * random.choice([-1, 1], len(columns)) * random.uniform(0.5, 1, (batch, len(columns)))
    )
    return x / 2 ** np.ceil(np.log2(gains.max()))


def _loud_channels(batch: int, cols: int, random: Generator) -> np.ndarray:
    return _loud(batch, cols, random, random.integers(cols, size=random.integers(1, 3 + cols // 64)))


def _loud_run(batch: int, cols: int, random: Generator) -> np.ndarray:
    """Half of the runs are longer than the 32 that our kernels set apart in a block."""
    length = min(int(random.integers(2, 64)), cols - 1)
    return _loud(batch, cols, random, random.integers(cols - length + 1) + np.arange(length))


def _uneven(batch: int, cols: int, random: Generator) -> np.ndarray:
    sizes = 2.0 ** -random.integers(6, size=(batch, cols // SMALLEST_BLOCK))
    return exact_activations(batch, cols, random) * sizes.repeat(SMALLEST_BLOCK, axis=1)


def _with_zeros(batch: int, cols: int, random: Generator) -> np.ndarray:
    stops = random.integers(cols // SMALLEST_BLOCK + 1, size=(batch, 1)) * SMALLEST_BLOCK
    return exact_activations(batch, cols, random) * (np.arange(cols) >= stops)


# Each makes (batch, cols) values, of which none is above two.
TOKENS: dict[str, Callable[[int, int, Generator], np.ndarray]] = {
    "one-hot activations": _one_hot,
    "activations that int8 holds exactly": exact_activations,
    "Gaussian activations": _gaussian,
    "equal activations": _extreme,
    "an activation between two int8 codes": _between_codes,
    "blocks of activations of unlike size": _uneven,
    "blocks of activations that are all zero": _with_zeros,
    "an outlier among the activations": _outliers,
    "a few loud channels": _loud_channels,
    "a run of loud channels": _loud_run,
}

# Each picks (batch, cols) from (2 * batch, 2 * cols + 1), so that a kernel which ignores strides reads no
# memory but ours.
LAYOUTS: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "contiguous x": lambda room, batch, cols: room.reshape(-1)[: batch * cols].reshape(batch, cols),
    "gaps between the rows of x": lambda room, batch, cols: room[:batch, 1 : cols + 1],
    "gaps between the columns of x": lambda room, batch, cols: room[:batch, 1::2],
    "column-major x": lambda room, batch, cols: room.reshape(-1)[: batch * cols].reshape(cols, batch).T,
    "the rows of x in reverse": lambda room, batch, cols: room[:batch, :cols][::-1],
}


def laid_out(values: np.ndarray, layout: str) -> np.ndarray:
    """The values as float32, with NaN in any gaps."""
    batch, cols = values.shape
    x = LAYOUTS[layout](np.full((2 * batch, 2 * cols + 1), np.nan, np.float32), batch, cols)
    x[...] = values
    return x

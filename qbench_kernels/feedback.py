"""Floats to GGUF block bytes with the least error in a layer's outputs, for every format.

Columns are rounded in turn, and each one's error is made up for by those that follow (GPTQ). A format's own
encoder proposes a block's scales, and a search around them keeps those that leave the least loss after
feedback. A sweep of coordinate descent then refines the codes and scales.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
import threadpoolctl

from qbench_kernels.codegen.threads import for_each_chunk
from qbench_kernels.encode import encode
from qbench_kernels.formats.format import Format
from qbench_kernels.formats.search import feedback
from qbench_kernels.formats.search.entries import VECTOR, Codebook
from qbench_kernels.formats.search.feedback import Ladder, Runs
from qbench_kernels.formats.search.lanes import LANES
from qbench_kernels.hessian import Factors, Hessian
from qbench_kernels.planes import Levels, Planes, ScaleType, scale_values

_MOST_ROWS = 512  # in a chunk
_RELATIVE_SPACING = {ScaleType.FP16: 2.0**-10, ScaleType.UE4M3: 2.0**-3, ScaleType.E8M0: 1.0}


def nesting(fmt: Format) -> tuple[int, ...]:
    """The sizes of a block, a run, and what is picked at once."""
    scheme = fmt.scheme
    run = scheme.group_size if scheme.group_scales else scheme.block_size
    return scheme.block_size, run, VECTOR if isinstance(fmt.grid, Codebook) else 1


def encode_with_feedback(fmt: Format, weights: np.ndarray, hessian: Hessian) -> tuple[np.ndarray, str]:
    """As `encode`, which also serves where feedback cannot. Also says how that fell short, if it did."""
    if not hessian.is_usable:
        return encode(fmt, weights, None), hessian.shortfall
    (rows, cols), factors = weights.shape, hessian.factors(nesting(fmt))
    raw = np.empty((rows, fmt.row_bytes(cols)), np.uint8)
    overflowed = []

    def work(chunk: slice) -> None:
        with np.errstate(all="ignore"):
            rounding = _Rounding(fmt, weights[chunk], factors)
            if not rounding.feed_forward():
                overflowed.append(chunk)
                return
            rounding.refine()
        raw[chunk] = fmt.from_planes(rounding.planes())

    # Equal chunks that do not depend on the thread count, so that neither do the bytes.
    chunks = 2 * max(1, math.ceil(rows / (2 * _MOST_ROWS)))
    with _blas().limit(limits=1):
        for_each_chunk(work, rows, 1 << 30, multiple=_whole_lanes(math.ceil(rows / chunks)))
    if overflowed:  # plain rounding names the weight at fault, or copes if only the feedback was out of range
        return encode(fmt, weights, None), "rounded plainly, as feedback would overflow the format's scales"
    return raw, hessian.shortfall


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _whole_lanes(rows: int) -> int:
    return max(1, math.ceil(rows / LANES)) * LANES


class _Factor:
    """What a run can choose of its scale or its offset: its group's factor, or else the block's."""

    def __init__(self, fmt: Format, kind: str, levels: Levels | None, sign: int, exponent: int) -> None:
        self.block_plane, self.plane = f"block_{kind}", f"{'group' if levels else 'block'}_{kind}"
        self.sign, self.in_groups = sign, bool(levels)
        self.block_values = scale_values(fmt.scheme.scale_type, exponent)
        self.values = np.array(levels.values, np.float32) if levels else self.block_values
        finite = np.flatnonzero(np.isfinite(self.values))
        if fmt.scheme.scale_type is ScaleType.UE4M3:
            finite = finite[:0x7F]  # the rest are NaN, or have a sign that is not read
        self.rungs, first = np.unique(self.values[finite], return_index=True)
        self.stored = finite[first]
        spacing, relative = (
            np.diff(self.rungs).min(),
            0 if levels else _RELATIVE_SPACING[fmt.scheme.scale_type],
        )
        shift = self.rungs[0] % spacing if levels else 0
        self.ladder = Ladder(*map(np.float32, (self.rungs[0], self.rungs[-1], shift, spacing, relative)))

    def read(self, planes: Planes, bases: np.ndarray, factors: np.ndarray, order: np.ndarray) -> None:
        """From one block of each row."""
        bases[:] = self.sign * (self.block_values[planes[self.block_plane].ravel()] if self.in_groups else 1)
        factors[:] = self.values[planes[self.plane][:, 0].T[order]]

    def store(self, factors: np.ndarray) -> np.ndarray:
        return self.stored[np.searchsorted(self.rungs, factors)]


@functools.cache
def _factors_of(fmt: Format) -> list[_Factor]:
    scheme = fmt.scheme
    scale = _Factor(fmt, "scales", scheme.group_scales, 1, scheme.exponent)
    return (
        [scale, _Factor(fmt, "mins", scheme.group_mins, scheme.min_sign, 0)] if scheme.min_sign else [scale]
    )


@functools.cache
def _trials(fmt: Format) -> np.ndarray:
    """Around the encoder's choice, which comes first: see `round_block`."""
    grid, ladder = fmt.grid, _factors_of(fmt)[0].ladder
    # So fine that the next trial moves a typical weight by a tenth of a level, and rounds it afresh.
    stride = max(min(0.4 / len(set(fmt.scheme.codes.values)), 0.06), float(ladder.relative_spacing) / 2)
    strides, signs, shifts = range(-7, 9), [1], [0.0]
    if fmt.scheme.min_sign:
        stride, strides, shifts = stride * 0.75, range(-6, 7), sorted(np.arange(-4, 5) / 10, key=abs)
    elif isinstance(grid, Codebook) or stride > 0.1:
        strides = range(-1, 2)
    elif ladder.lowest < 0 and grid.lowest != -grid.highest:
        signs = [1, -1]
    found = itertools.product(
        [stride], sorted(strides, key=abs), signs, [np.mean(fmt.scheme.codes.values)], shifts
    )
    return np.array(list(found), np.float32)


class _Rounding:
    """A chunk of rows, transposed, with its columns in the order of rounding."""

    def __init__(self, fmt: Format, weights: np.ndarray, factors: Factors) -> None:
        self.fmt, self.factors, self.rows = fmt, factors, len(weights)
        self.size, self.run, self.width = nesting(fmt)
        cols, rows = weights.shape[1], _whole_lanes(self.rows)
        self.weights, self.levels, self.codes = np.zeros((3, cols, rows), np.float32)
        self.weights[:, : self.rows] = weights.T[factors.order]
        self.parts, self.blocks = _factors_of(fmt), cols // self.size
        self.ladders = self.parts[0].ladder, self.parts[-1].ladder
        self.bases = np.zeros((2, self.blocks, rows), np.float32)
        self.run_factors = np.zeros((2, self.blocks, self.size // self.run, rows), np.float32)
        self.proposed = Planes.zeros(fmt.scheme, rows, cols)

    def _runs(self, block: int) -> Runs:
        return Runs(*(array[kind, block] for kind in (0, 1) for array in (self.bases, self.run_factors)))

    def feed_forward(self) -> bool:
        """Whether every weight and scale was in range."""
        order, _, carry, pivots = self.factors
        misses = self.weights.copy()
        for block in range(self.blocks):
            here = slice(block * self.size, (block + 1) * self.size)
            wanted, local, runs = misses[here], np.ascontiguousarray(carry[here, here]), self._runs(block)
            wanted += carry[: here.start, here].T @ misses[: here.start]
            if not np.isfinite(wanted).all():
                return False
            self._propose(block, wanted, order[here], pivots[here])
            if not all(np.isfinite(each).all() for each in runs):
                return False
            costs = pivots[here] if self.width == 1 else _vector_costs(local, pivots[here])
            feedback.round_block(
                wanted, local, pivots[here], costs, self.fmt.grid, self.ladders, _trials(self.fmt), runs,
                self.levels[here], self.codes[here],
            )  # fmt: skip
        scales, offsets = (self.bases[:, :, None] * self.run_factors)[..., None, :]
        rounded = self.levels.reshape(self.blocks, -1, self.run, misses.shape[1]) * scales + offsets
        self.errors = self.weights - rounded.reshape(misses.shape)
        return True

    def _propose(self, block: int, wanted: np.ndarray, columns: np.ndarray, pivots: np.ndarray) -> None:
        back, planes = np.argsort(columns), Planes.zeros(self.fmt.scheme, wanted.shape[1], self.size)
        self.fmt.encoder(np.ascontiguousarray(wanted[back].T), pivots[back], planes)
        runs = columns[:: self.run] % self.size // self.run
        for kind, part in enumerate(self.parts):
            part.read(planes, self.bases[kind, block], self.run_factors[kind, block], runs)
            self.proposed[part.block_plane][:, columns[0] // self.size] = planes[part.block_plane][:, 0]

    def refine(self) -> None:
        hessian = self.factors.damped
        for block in range(self.blocks):
            here = slice(block * self.size, (block + 1) * self.size)
            feedback.refine_block(
                hessian[here] @ self.errors, self.errors[here], np.ascontiguousarray(hessian[here, here]),
                self.fmt.grid, self.ladders, self._runs(block), self.levels[here], self.codes[here],
            )  # fmt: skip

    def planes(self) -> Planes:
        order, rows = self.factors.order, self.weights.shape[1]
        self.proposed["codes"].reshape(rows, -1)[:] = self.codes.astype(np.uint8)[np.argsort(order)].T
        for part, factors in zip(self.parts, self.run_factors, strict=False):
            in_place = factors.reshape(-1, rows)[np.argsort(order[:: self.run])]
            self.proposed[part.plane].reshape(rows, -1)[:] = part.store(in_place).T
        return self.proposed.select(slice(self.rows))


def _vector_costs(carry: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    """What each column's error costs when a whole vector is rounded at once, with no feedback inside it."""
    count = len(pivots) // VECTOR
    inner = carry.reshape(count, VECTOR, count, VECTOR)[range(count), :, range(count)]
    return (np.linalg.inv(inner) ** 2 @ pivots.reshape(count, VECTOR, 1)).ravel()

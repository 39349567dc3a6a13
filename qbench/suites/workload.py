"""Seeded inputs for a matmul benchmark, and the exact answers that outputs are checked against."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

import qbench
from qbench._measure import machine
from qbench.peers.interface import Weights
from qbench.suites.models import Shape
from qbench_kernels.encode import encode
from qbench_kernels.formats import BY_NAME

# Those that most files are made of.
COMMON_FORMATS = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs", "mxfp4"),
)
MIN_CHECKED_OUTPUTS = 4096  # the numerical contract's NMSE is too noisy over fewer
_SMALLEST_COLD_MATRIX = 1 << 20  # weights; it would take thousands of copies to keep a smaller one cold
_ENCODED_WEIGHTS = 1 << 19
_CHECKED_ROWS = 64
_CHECKED_TOKENS = 8
_CHUNK_WEIGHTS = 1 << 21
_LOUD_SHARE = 1.5 / 256  # of the columns, as in trained models
# In deviations of the others. Far louder ones would mostly measure the rounding of their own products.
_LOUD_SIZES = (100, 20)


def check_format(format_name: str) -> None:
    if format_name not in BY_NAME:
        raise ValueError(f"unknown format {format_name!r}; choose from {', '.join(BY_NAME)}")


def random_weights(format_name: str, shape: Shape) -> Weights:
    """Gaussian weights, drawn from a pool so that no shape is slow."""
    fmt, random = BY_NAME[format_name], np.random.default_rng(0)
    pool = _pool(format_name)[0]
    picks = random.integers(len(pool), size=math.prod(shape) // fmt.block_size)
    return Weights(pool.take(picks, axis=0).reshape(shape[0], -1), format_name, shape)


def encoding_error(format_name: str) -> float:
    """The format's NMSE on Gaussian weights."""
    return _pool(format_name)[1]


@functools.cache
def _pool(format_name: str) -> tuple[np.ndarray, float]:
    fmt, random = BY_NAME[format_name], np.random.default_rng(2)
    floats = random.standard_normal((_ENCODED_WEIGHTS // fmt.block_size, fmt.block_size), np.float32)
    blocks = encode(fmt, floats, None)
    return blocks, nmse(qbench.QTensor.from_bytes(blocks, format_name, floats.shape).dequantize(), floats)


def decode(weights: Weights, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
    raw = weights.raw[rows]
    return qbench.QTensor.from_bytes(raw, weights.format, (len(raw), weights.shape[1])).dequantize()


def copies(shape: Shape, nbytes: int) -> int:
    """How many copies of a matrix calls take turns on, so that it comes from memory as in a model."""
    return math.ceil(machine.cold_bytes() / nbytes) if math.prod(shape) >= _SMALLEST_COLD_MATRIX else 1


def checked_batch(rows: int, batch: int) -> int:
    """The batch at which a check sees enough outputs."""
    return max(batch, math.ceil(MIN_CHECKED_OUTPUTS / rows))


class Reference:
    """Gaussian activations `x`, of which each batch is a prefix, and their float64 product.

    The whole product would take longer than the benchmark. It is kept for every row at a few tokens of
    each batch, and for every token at a few rows.

    `loud_x` is `x` with a large offset in each of `loud_columns`, as the activations of trained models have.
    """

    def __init__(self, weights: Weights, batches: Iterable[int]) -> None:
        rows, cols = weights.shape
        sizes = {checked_batch(rows, batch) for batch in batches}
        self.x = np.random.default_rng(1).standard_normal((max(sizes), cols), np.float32)
        wanted = checked_batch(rows, _CHECKED_TOKENS)
        self._tokens = np.unique(np.concatenate([_evenly(size, wanted) for size in sizes]))
        self._rows = _evenly(rows, _CHECKED_ROWS)
        few_x, step = self.x[self._tokens].astype(np.float64), max(1, _CHUNK_WEIGHTS // cols)
        self.loud_columns, offsets = _loud_channels(cols)
        self.loud_x = self.x.copy()
        self.loud_x[:, self.loud_columns] += offsets
        products, loud_weights = [], []
        for start in range(0, rows, step):
            chunk = decode(weights, slice(start, start + step)).astype(np.float64)
            products.append(few_x @ chunk.T)
            loud_weights.append(chunk[:, self.loud_columns])
        self._at_tokens, self._loud_weights = np.hstack(products), np.vstack(loud_weights)
        self._at_rows = self.x.astype(np.float64) @ decode(weights, self._rows).astype(np.float64).T

    def nmse(self, y: np.ndarray) -> float:
        """The error of `y`, the product of the first tokens; infinite if any of it is not finite."""
        if not np.isfinite(y).all():
            return math.inf
        return nmse(self._sample(y), self._exact(len(y)))

    def loud_nmse(self, y: np.ndarray) -> float:
        """The same for `loud_x`, but over what the quiet columns alone contribute.

        The loud columns make up most of the whole product, and would hide that the others have drowned.
        """
        if not np.isfinite(y).all():
            return math.inf
        quiet = self._exact(len(y)) - self._loud_part(self.x[: len(y)])
        return nmse(self._sample(y) - self._loud_part(self.loud_x[: len(y)]), quiet)

    def _sample(self, y: np.ndarray) -> np.ndarray:
        return np.concatenate([y[self._tokens_below(len(y))], y[:, self._rows]], axis=None)

    def _exact(self, batch: int) -> np.ndarray:
        at_tokens = self._at_tokens[: len(self._tokens_below(batch))]
        return np.concatenate([at_tokens, self._at_rows[:batch]], axis=None)

    def _loud_part(self, x: np.ndarray) -> np.ndarray:
        """What the loud columns of `x` contribute to the sample."""
        loud, weights = x[:, self.loud_columns].astype(np.float64), self._loud_weights
        at_tokens = loud[self._tokens_below(len(x))] @ weights.T
        return np.concatenate([at_tokens, loud @ weights[self._rows].T], axis=None)

    def _tokens_below(self, batch: int) -> np.ndarray:
        return self._tokens[self._tokens < batch]


def _loud_channels(cols: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns that are loud, at least one, and the offset that each gets."""
    random, count = np.random.default_rng(3), max(1, round(cols * _LOUD_SHARE))
    offsets = np.geomspace(*_LOUD_SIZES, count) * random.choice((-1, 1), count)
    return random.choice(cols, count, replace=False), offsets.astype(np.float32)


def nmse(found: np.ndarray, exact: np.ndarray) -> float:
    error, size = (float(np.square(each, dtype=np.float64).sum()) for each in (found - exact, exact))
    return error / size if size else math.inf if error else 0.0  # a file's tensor may be all zeros


def _evenly(size: int, count: int) -> np.ndarray:
    """Up to `count` indices below `size`, the first and the last among them."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.intp)

"""Hypothesis strategies for weights and activations. They shrink to small shapes with nothing unusual."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from hypothesis import strategies as st

from qbench import formats as known_formats
from qbench._parity import samples
from qbench._parity.bound import Rows, zero_point
from qbench.tensor import QTensor
from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.format import Format
from qbench_kernels.planes import ScaleType

# Around the sizes that tiles have.
_ROWS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 128, 131, 257)
_BLOCKS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 129, 259)
_BATCHES = (1, 0, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 131)
_MOST_WEIGHTS, _MOST_COLUMNS, _MOST_ACTIVATIONS = 1 << 17, 8448, 1 << 17

_MAGNITUDES = ("ordinary activations", "very large activations", "very small activations")
# Tokens are scaled by powers of two. These keep a float16 sum of 32 activations, or a float16 scale, finite.
_HALF_SUM_POWER, _HALF_SCALE_POWER = 10, 21
_FLOAT32_POWER = 110  # of a sum of products, which leaves room for a factor of an int8 code
_SMALL_POWERS = (-80, -10)

_T = TypeVar("_T")
_seeds = st.integers(0, 2**16 - 1)


class Sample(NamedTuple, Generic[_T]):
    value: _T
    traits: list[str]  # what is unusual about it


def chosen_formats(formats: str | Iterable[str] | None) -> list[Format]:
    names = BY_NAME if formats is None else [formats] if isinstance(formats, str) else formats
    chosen = list(dict.fromkeys(known_formats._find(getattr(name, "name", name)) for name in names))
    if not chosen:
        raise ValueError("formats is empty; name at least one, or pass None for all")
    return chosen


@st.composite
def weights(draw: Any, formats: list[Format], *, in_float16: bool = False) -> Sample[QTensor]:
    """With `in_float16`, every weight fits that type."""
    fmt = draw(st.sampled_from(formats))
    cols = draw(st.sampled_from([n * fmt.block_size for n in _BLOCKS if n * fmt.block_size <= _MOST_COLUMNS]))
    rows = draw(st.sampled_from([n for n in _ROWS if n * cols <= _MOST_WEIGHTS]))
    scales = _often_the_first(draw, list(samples.SCALES)[: 3 if in_float16 else None])
    negative = draw(st.booleans()) and fmt.scheme.scale_type is ScaleType.FP16
    extreme = _often_the_first(draw, [False, True])
    random = np.random.default_rng(draw(_seeds))
    w = samples.weights(fmt, rows, cols, random, scales=scales, negative=negative, extreme=extreme)
    traits = {scales: scales != "ordinary scales", "negative scales": negative, "extreme codes": extreme}
    return Sample(w, [trait for trait, holds in traits.items() if holds])


@st.composite
def activations(draw: Any, w: QTensor, precision: str, *, in_float16: bool = False) -> Sample[np.ndarray]:
    cols = w.shape[1]
    # The choices do not depend on the columns, so that the batch stays as it is while those shrink.
    batch = min(_often_the_first(draw, _BATCHES, share=0.25), max(3, _MOST_ACTIVATIONS // cols))
    kind = draw(st.sampled_from(list(samples.TOKENS)))
    magnitude, layout = _often_the_first(draw, _MAGNITUDES), _often_the_first(draw, list(samples.LAYOUTS))
    random = np.random.default_rng(draw(_seeds))
    if magnitude == "very large activations":
        top = _largest_power(w, precision, in_float16)
        powers = random.integers(top - 3, top + 1, (batch, 1))
    elif magnitude == "very small activations":
        powers = random.integers(*_SMALL_POWERS, (batch, 1))
    else:
        powers = np.arange(batch)[:, None] % 3
    x = samples.laid_out(samples.TOKENS[kind](batch, cols, random) * 2.0**powers, layout)
    traits = {kind: True, magnitude: magnitude != _MAGNITUDES[0], layout: not x.flags.c_contiguous}
    return Sample(x, [trait for trait, holds in traits.items() if holds] if batch else ["an empty batch"])


def _often_the_first(draw: Any, choices: Any, share: float = 0.5) -> Any:
    """One unusual trait can hide the fault that another would show."""
    repeats = round(len(choices) * share / (1 - share)) - 1
    return draw(st.sampled_from([*[choices[0]] * repeats, *choices]))


def _largest_power(w: QTensor, precision: str, in_float16: bool) -> int:
    """The most that a token may be scaled by, if no legitimate kernel is to overflow."""
    rows = Rows.of(BY_NAME[w.format].to_planes(w._storage.raw(slice(0, len(w)))))
    largest_sum = w.shape[1] * max(1, rows.sizes.max(initial=0), np.abs(rows.offsets).max(initial=0))
    power = _FLOAT32_POWER - math.ceil(math.log2(largest_sum))
    scheme = BY_NAME[w.format].scheme
    if in_float16 or (precision == "int8" and (scheme.min_sign or zero_point(scheme))):
        return min(power, _HALF_SUM_POWER)
    return min(power, _HALF_SCALE_POWER) if precision == "int8" else power

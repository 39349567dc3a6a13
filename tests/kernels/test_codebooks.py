"""The search for a codebook's nearest vector, against trying all of the gguf package's."""

import itertools

import numpy as np
import pytest
from gguf import quants

from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.search import codebooks, lanes
from qbench_kernels.formats.search.entries import VECTOR, Codebook
from qbench_kernels.formats.search.lanes import LANES
from qbench_kernels.jit import kernel
from qbench_kernels.planes import Planes

every_codebook = pytest.mark.parametrize(
    "name", [name for name in BY_NAME if name[:3] in ("iq1", "iq2", "iq3")]
)


@kernel
def _search(book, inputs, outputs):
    given, found = lanes.new_tile(17), lanes.new_tile(16)
    for i in range(17):
        given[i] = lanes.load(inputs, i * LANES)
    codebooks.nearest_vector(book, given, lanes.advance(given, 8), given[16], found, lanes.advance(found, 8))
    for i in range(16):
        lanes.store(outputs, i * LANES, found[i])


def search(book, x, w, signs):
    outputs = np.empty((2 * VECTOR, LANES), np.float32)
    _search(book, np.ascontiguousarray(np.vstack([x.T, w.T, signs]), np.float32), outputs)
    return outputs[:VECTOR].T, outputs[VECTOR:].T.astype(np.uint8)


def least_error(name, x, w, sign):
    source = getattr(quants, name.upper())
    source.init_grid()
    entries = source.grid.reshape(source.grid_shape).astype(np.float64)
    if name.startswith("iq1"):
        shifts = (1, -1) if name == "iq1_m" else (sign,)
        return min((w * (x * sign - 8 * entries - shift) ** 2).sum(axis=1).min() for shift in shifts)
    entries /= 2 if name == "iq3_xxs" else 1
    signs = np.array(list(itertools.product((1, -1), repeat=VECTOR)))
    signs = signs if name.endswith("_s") else signs[signs.prod(axis=1) > 0]
    parts, costs = (signs * x).reshape(len(signs), -1, entries.shape[1]), w.reshape(-1, entries.shape[1])
    errors = (
        (costs * parts**2).sum(-1, keepdims=True) - 2 * (costs * parts) @ entries.T + costs @ entries.T**2
    )
    return errors.min(axis=-1).sum(axis=-1).min()


def group_signs(name):
    return np.resize([1, -1] if name == "iq1_s" else [1], LANES)


def assert_storable(fmt, codes, signs):
    planes = Planes.zeros(fmt.scheme, LANES, fmt.block_size)
    planes["codes"][:, 0] = np.tile(codes, fmt.block_size // VECTOR)
    planes["group_scales"][:] = [[[fmt.scheme.group_scales.values.index(sign)]] for sign in signs]
    np.testing.assert_array_equal(fmt.to_planes(fmt.from_planes(planes))["codes"], planes["codes"])


@every_codebook
@pytest.mark.parametrize("spread", [0.2, 0.6, 2])
def test_the_choice_is_the_best_that_can_be_stored(name, spread):
    fmt, rng, signs = BY_NAME[name], np.random.default_rng(0), group_signs(name)
    assert isinstance(fmt.grid, Codebook)
    x = rng.normal(0, spread * fmt.grid.levels.max(), (LANES, VECTOR))
    w = rng.lognormal(0, 1, x.shape)
    values, codes = search(fmt.grid, x, w, signs)
    np.testing.assert_array_equal(values, np.array(fmt.scheme.codes.values)[codes])
    assert_storable(fmt, codes, signs)
    least = [least_error(name, *lane) for lane in zip(x, w, signs, strict=True)]
    np.testing.assert_allclose((w * (x - values) ** 2).sum(axis=1), least, rtol=2e-4)


@every_codebook
def test_any_input_gets_a_choice_that_can_be_stored(name):
    fmt, rng, signs = BY_NAME[name], np.random.default_rng(0), group_signs(name)
    x = rng.choice([0, -0.0, 5, -5, 1e30, -np.inf, np.nan], (LANES, VECTOR))
    w = rng.choice([0, 1, 1e30], x.shape)
    assert_storable(fmt, search(fmt.grid, x, w, signs)[1], signs)

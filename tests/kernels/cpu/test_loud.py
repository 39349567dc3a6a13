"""Loud activations stay out of int8, so that they do not drown the quiet ones beside them."""

from dataclasses import replace

import numpy as np
import pytest
from instruction_sets import NATIVE
from oracle import assert_product, gaussian, multiply, random_payload, random_tensor, weights_of

import qbench
from qbench._backends.cpu import plans
from qbench._measure import machine
from qbench._parity.loud import loud_values
from qbench_kernels.codegen import isa
from qbench_kernels.cpu import loud
from qbench_kernels.cpu.plan import Config

BEST = isa.current()
# The tiles that test_kernels.py compiles too. An odd number of tokens would compile another.
PACKED = Config(panels=2, tokens=1, unpack=False, span=0, item_rows=64, item_tokens=128, prefetch=512)
UNPACKED = Config(panels=1, tokens=2, unpack=True, span=256, item_rows=32, item_tokens=4, prefetch=0)
COLS = 2304  # two segments and a block

every_isa = pytest.mark.parametrize("target", NATIVE, ids=lambda target: target.name)
# With plain scales, with group scales and mins, and with a table of codes.
some_formats = pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq4_xs"])


def loud_at(columns, tokens, cols=COLS, size=1000):
    x = gaussian(tokens, cols)
    x[:, columns] = size * np.sign(x[:, columns])
    return x


def scattered(cols, count=4):
    """So many columns of each block."""
    places = np.random.default_rng(2).random((cols // 256, 256)).argsort()[:, :count]
    return (places + np.arange(0, cols, 256)[:, None]).ravel()


def varied(tokens, cols=COLS):
    """Every token is loud: in channels that all share, and in a run of its own, of up to 40."""
    x, random = loud_at(scattered(cols, 2), tokens, cols), np.random.default_rng(3)
    for token in x:
        start = random.integers(cols)
        token[start : start + random.integers(41)] *= 300
    return x


def set_apart(x):
    return np.hstack([loud_values(x[:, first : first + 256]) for first in range(0, x.shape[1], 256)])


def meets_the_contract(y, x, weights, loud_columns, bound):
    exact, quiet = x.astype(np.float64) @ weights.T, x.astype(np.float64)
    quiet[:, loud_columns] = 0
    allowed = bound * np.square(quiet @ weights.T).sum() + 1e-12 * np.square(exact).sum()
    return np.square(y - exact).sum() <= allowed


def assert_both_configs(target, w, x, bias=None):
    packed, unpacked = (multiply(target, w, x, "int8", config, bias=bias) for config in (PACKED, UNPACKED))
    assert_product(packed, x, w, bias=bias)
    assert np.array_equal(packed, unpacked)


@every_isa
@pytest.mark.parametrize("name", qbench.FORMATS)
def test_quiet_channels_survive(target, name):
    w, columns = random_tensor(name, 32, 1280), scattered(1280)
    weights, uneven = weights_of(w), gaussian(128, 1280)
    uneven[:, columns] *= np.resize([1000, 1000, 1000, 12], len(columns))  # the worst mix that was found
    cases = [(loud_at(columns, 128, 1280, size), columns) for size in (10, 1000, 1e6)]
    for x, loud_columns in [(gaussian(128, 1280), []), *cases, (uneven, columns)]:
        assert meets_the_contract(multiply(target, w, x, "int8", PACKED), x, weights, loud_columns, 1e-4)


@pytest.mark.parametrize("size", [10, 1000, 1e6])
def test_plain_blocks_would_break_the_contract(size):
    weights, columns = weights_of(random_tensor("q8_0", 32, 1280)), scattered(1280)
    x = loud_at(columns, 128, 1280, size)
    blocks = x.astype(np.float64).reshape(128, -1, 32)
    steps = np.abs(blocks).max(axis=2, keepdims=True) / 127
    y = (np.rint(blocks / steps) * steps).reshape(x.shape) @ weights.T
    assert not meets_the_contract(y, x, weights, columns, 1e-4)


PLACES = {
    "the first column": [0],
    "the last column": [-1],
    "the ends of a mask's words": [63, 64, 127, 128, 191, 192, 255, 256],
    "across segments": [*range(1022, 1026), 2047, 2048],
    "the last segment alone": [2100, 2300],
    "32 in a run": list(range(300, 332)),
    "32 in every block": list(range(5, COLS, 8)),
}


@every_isa
@some_formats
@pytest.mark.parametrize("tokens", [2, 6])
def test_loud_values_in_any_place(target, name, tokens):
    w = random_tensor(name, 37, COLS)
    for place, columns in PLACES.items():
        x = loud_at(columns, tokens)
        assert set_apart(x)[:, columns].all(), place
        assert_both_configs(target, w, x)


@every_isa
@pytest.mark.parametrize("name", ["q4_1", "q8_0", "nvfp4"])
def test_a_short_last_block(target, name):
    size = qbench.FORMATS[name].block_size
    for cols in (size, 256 - size, 256 + size, 1024 + 128 + size):
        columns = [cols // 256 * 256, cols - 1]
        x = loud_at(columns, 2, cols)
        assert set_apart(x)[:, columns].all()
        assert_both_configs(target, random_tensor(name, 9, cols), x)


@every_isa
@some_formats
def test_of_more_than_32_only_the_loudest_are_set_apart(target, name):
    x = loud_at(list(range(256, 289)), 4)
    x[1, 256] = 200
    x[2, 260:263] = 1e30
    x[3, 256:384] = np.geomspace(10, 1e6, 128)
    *counts, of_the_ramp = set_apart(x)[:, 256:512].sum(axis=1)
    assert counts == [0, 32, 3] and 16 < of_the_ramp <= 32
    assert_both_configs(target, random_tensor(name, 9, COLS), x)


def test_loud_values_in_every_sample_are_typical():
    assert not set_apart(loud_at(list(range(120, 136)), 2, 256)).any()


@every_isa
@some_formats
@pytest.mark.parametrize("tokens", [4, 134])
def test_every_token_is_loud_with_a_bias(target, name, tokens):
    assert_both_configs(target, random_tensor(name, 37, COLS), varied(tokens), bias=1000 * gaussian(37))


@some_formats
def test_full_lists_in_one_large_item(name):
    w, x = random_tensor(name, 20, 1280), loud_at(list(range(5, 1280, 8)), 300, 1280)
    for config in (PACKED, UNPACKED):
        assert_product(multiply(BEST, w, x, "int8", replace(config, item_tokens=300), threads=1), x, w)


@pytest.mark.parametrize("name", ["q8_0", "q4_k"])
def test_long_items_that_sort_by_column_give_the_same_bits(name):
    w, x, bias = random_tensor(name, 1000, 1280), varied(50, 1280), gaussian(1000)
    assert loud.Method.of(w._storage.format.scheme, 50, 1000 // BEST.lanes).by_column
    few, many = (replace(PACKED, item_rows=rows) for rows in (16, 1000))
    found = multiply(BEST, w, x, "int8", many, bias=bias, threads=1)
    assert np.array_equal(found, multiply(BEST, w, x, "int8", few, bias=bias, threads=1))
    assert_product(found, x, w, bias=bias)


@some_formats
def test_a_row_has_the_same_bits_in_any_batch_threads_and_config(name):
    w, x, bias = random_tensor(name, 70, COLS), varied(134), gaussian(70)
    whole = multiply(BEST, w, x, "int8", PACKED, bias=bias)
    assert_product(whole, x, w, bias=bias)
    changes = [{}, {"span": 512, "item_rows": 8}, {"span": 2048, "item_tokens": 256, "item_rows": 512}]
    for config in [replace(each, **change) for each in (PACKED, UNPACKED) for change in changes]:
        for tokens, threads in [(2, 3), (4, 1), (6, 2), (134, 1), (134, 5)]:
            y = multiply(BEST, w, x[-tokens:], "int8", config, bias=bias, threads=threads)
            assert np.array_equal(y, whole[-tokens:]), (config, tokens, threads)
    for tokens in (1, 4, 8, 132):
        assert np.array_equal(qbench.qmatmul(x[-tokens:], w, bias), whole[-tokens:])


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
@pytest.mark.parametrize("rows", [3, 16, 37])
@pytest.mark.parametrize("tokens", [1, 9, 140])
def test_experts(name, rows, tokens):
    w = qbench.QTensor.from_bytes(random_payload(name, 5 * rows, 1280), name, (5, rows, 1280))
    x, ids = varied(tokens, 1280), np.random.default_rng(0).integers(4, size=(tokens, 2))
    ids[:, 0] = 4  # in demand, and so beyond its share of the tokens
    y = qbench.qmatmul_experts(x, w, ids)
    for expert in np.unique(ids):
        token, place = (ids == expert).nonzero()
        assert_product(y[token, place], x[token], w[expert])
        assert np.array_equal(y[token, place], multiply(BEST, w[expert], x[token], "int8", PACKED))


def test_an_experts_bands_leave_their_results_to_the_next_bands_tiles():
    """The groups end within tiles, whose padding repeats a token without its loud values."""
    w = qbench.QTensor.from_bytes(random_payload("q4_k", 64 * 208, 512), "q4_k", (64, 208, 512))
    x, ids = varied(1200, 512), np.random.default_rng(0).integers(7, size=(1200, 2))
    with machine.thread_counts(2, with_torch=False, with_numba=False):
        y = qbench.qmatmul_experts(x, w, ids)
        nest = plans.plan_for(w._storage.panels().geometry, 1200, "int8", 208, 2)[0].nest
    assert nest.row_items == 1 < nest.item_bands and nest.chunk >= nest.columns
    for expert in range(7):
        token, place = (ids == expert).nonzero()
        assert np.array_equal(y[token, place], multiply(BEST, w[expert], x[token], "int8", PACKED))


@every_isa
@some_formats
@pytest.mark.parametrize("tokens", [4, 6])
def test_a_token_that_is_not_finite_spoils_only_itself(target, name, tokens):
    w, clean = random_tensor(name, 20, 1280), varied(tokens, 1280)
    expected = np.delete(multiply(target, w, clean, "int8", PACKED), 1, axis=0)
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        for columns in (0, -1, slice(256, 288), slice(256, 289), slice(None)):
            for others in (clean[1], 0):
                x = clean.copy()
                x[1] = others
                x[1, columns] = value
                for config in (PACKED, UNPACKED):
                    y = multiply(target, w, x, "int8", config)
                    assert not np.isfinite(y[1]).any(), (value, columns)
                    assert np.array_equal(np.delete(y, 1, axis=0), expected)


@every_isa
@some_formats
def test_zeros_subnormals_and_sparse_tokens(target, name):
    w, x = random_tensor(name, 20, 1280), np.zeros((10, 1280), np.float32)
    dense = loud_at(scattered(1280), 1, 1280)[0]
    x[1] = -0.0
    x[2, 700] = 3
    x[3, [700, 701]] = 1000, 1e-3
    x[4, ::37], x[4, 74] = dense[::37], 1e4
    x[5] = np.maximum(dense, 0) ** 3
    x[6], x[7] = dense * 1e-43, dense * 1e-38
    x[8], x[8, 5] = dense * 1e-43, 1
    x[9, 256:512] = dense[:256]
    assert_both_configs(target, w, x)
    assert not multiply(target, w, x, "int8", PACKED)[:2].any()

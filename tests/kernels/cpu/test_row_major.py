"""Products with F16, BF16 and F32 weights, on every instruction set, against float64."""

import ml_dtypes  # noqa: F401  # gives NumPy bfloat16
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import every_target, running
from oracle import gaussian

from qbench_kernels.cpu import product


@every_target
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@settings(max_examples=10)
@given(rows=st.integers(1, 300), cols=st.integers(1, 150), tokens=st.sampled_from([1, 5, 31]))
def test_a_product_matches_float64(target, dtype, rows, cols, tokens):
    w, x = (gaussian(rows, cols) ** 5 / 1000).astype(dtype), gaussian(tokens, cols, seed=2)
    guarded = np.full(tokens * rows + 128, -7, np.float32)
    with running(target) as threads:
        made = product.RowMajorProduct(target, dtype, rows, cols, tokens, threads)
        made.run(w.ctypes.data, x.ctypes.data, 0, guarded[64:].ctypes.data, 0)
    exact = w.astype(np.float64).T
    assert (
        np.abs(guarded[64:-64].reshape(tokens, rows) - x @ exact) <= 1e-5 * np.abs(x) @ np.abs(exact)
    ).all()
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()

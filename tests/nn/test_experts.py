import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_product, decode, gaussian, random_payload

import qbench
from qbench_kernels.cpu.product import Product

EXPERTS, ROWS, COLS = 5, 11, 64  # no expert but the first starts a panel
RAW = random_payload("q4_0", EXPERTS * ROWS, COLS)
DENSE = decode(RAW, "q4_0").reshape(EXPERTS, ROWS, COLS)
IDS = np.array([[4, 0], [1, 1], [4, 3]])


@pytest.fixture
def w():
    return qbench.QTensor.from_bytes(RAW, "q4_0", DENSE.shape)


def test_each_result_equals_that_experts_own(w):
    x = gaussian(3, COLS)
    y = qbench.qmatmul_experts(x, w, IDS)
    for (token, place), expert in np.ndenumerate(IDS):
        assert np.array_equal(y[token, place], qbench.qmatmul(x[token], w[expert]))
    assert qbench.qmatmul_experts(x[:0], w, IDS[:0]).shape == (0, 2, ROWS)
    assert qbench.qmatmul_experts(x.astype(np.float16), w, IDS[:, :0]).dtype == np.float16


@pytest.mark.parametrize(("name", "precision"), [("q4_k", "int8"), ("q4_0", "int8"), ("q4_0", "float")])
@given(
    rows=st.sampled_from([3, 16, 141]),
    tokens=st.sampled_from([1, 2, 9, 300]),
    k=st.integers(1, 3),
    in_demand=st.sampled_from([1, 2, EXPERTS]),
)
def test_any_routing_matches_float64(name, precision, rows, tokens, k, in_demand):
    raw, x = random_payload(name, EXPERTS * rows, 256), gaussian(tokens, 256)
    ids = EXPERTS - 1 - np.random.default_rng(tokens).integers(in_demand, size=(tokens, k))
    w = qbench.QTensor.from_bytes(raw, name, (EXPERTS, rows, 256))
    y = qbench.qmatmul_experts(x, w, ids, precision=precision)
    for expert in np.unique(ids):
        token, place = (ids == expert).nonzero()
        assert_product(y[token, place], x[token], w[expert], precision)


def test_a_batch_that_takes_several_token_blocks(w, monkeypatch):
    whole = qbench.qmatmul_experts(gaussian(3, COLS), w, IDS)
    monkeypatch.setattr("qbench._backends.cpu.multiply._TOKEN_BLOCK_ELEMENTS", 4 * COLS)
    assert np.array_equal(qbench.qmatmul_experts(np.asfortranarray(gaussian(3, COLS)), w, IDS), whole)


def test_all_experts_run_in_one_native_call(w, monkeypatch):
    calls, run = [], Product.run
    monkeypatch.setattr(Product, "run", lambda *arguments: calls.append(run(*arguments)))
    qbench.qmatmul_experts(gaussian(3, COLS), w, IDS)
    assert len(calls) == 1


def test_values_and_gradients_match_float64(w):
    x = torch.from_numpy(gaussian(3, COLS)).double().requires_grad_()
    y = qbench.qmatmul_experts(x, w, torch.from_numpy(IDS).int(), precision="float")
    exact, grad = torch.einsum("tc,tkrc->tkr", x, torch.from_numpy(DENSE[IDS])), torch.ones_like(y).cumsum(1)
    torch.testing.assert_close(y, exact, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(each, x, grad)[0] for each in (y, exact))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "ids", "error", "message"),
    [
        (gaussian(3, COLS), IDS + 1, ValueError, "ids has 5"),
        (gaussian(3, COLS), -IDS, ValueError, "ids has -4"),
        (gaussian(3, COLS), IDS * 1.0, TypeError, "integers"),
        (gaussian(3, COLS), IDS[:2], ValueError, r"\(3, k\)"),
        (gaussian(3, 32), IDS, ValueError, r"\(tokens, 64\)"),
    ],
)
def test_mistakes_are_named(w, x, ids, error, message):
    with pytest.raises(error, match=message):
        qbench.qmatmul_experts(x, w, ids)

import numpy as np
import pytest
import torch
from oracle import decode, gaussian, random_payload

import qbench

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

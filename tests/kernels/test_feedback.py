"""`quantize(hessian=)`, by the error of the outputs in float64, from the gguf package's decoders."""

import numpy as np
import pytest
import torch
from oracle import gaussian, weights_of

import qbench
from qbench_kernels import feedback
from qbench_kernels.formats import BY_NAME

ROWS, COLS = 37, 512
WEIGHTS = gaussian(ROWS, COLS) * 0.05


def inputs(tokens, seed=2):
    """A few strong directions, and columns of unequal loudness, as in a model."""
    shared = gaussian(tokens, 24, seed=seed) @ gaussian(24, COLS, seed=3)
    return (shared + gaussian(tokens, COLS, seed=seed + 10)) * np.exp(gaussian(COLS, seed=4) / 2)


X, UNSEEN = inputs(4096), inputs(512, seed=5)
HESSIAN = X.T @ X


def loss(packed, x=UNSEEN, weights=WEIGHTS):
    return np.square(x @ (weights_of(packed) - weights).T).sum()


@pytest.mark.parametrize("format", BY_NAME)
def test_feedback_beats_importance_on_inputs_that_it_has_not_seen(format):
    plain = qbench.quantize(WEIGHTS, format, importance=HESSIAN.diagonal())
    assert loss(qbench.quantize(WEIGHTS, format, hessian=HESSIAN)) < 0.55 * loss(plain)


def textbook_gptq(scales):
    """For Q4_0, given each weight's scale."""
    damped = HESSIAN.astype(np.float64) + 0.01 * HESSIAN.diagonal().mean() * np.eye(COLS)
    upper, weights = np.linalg.cholesky(np.linalg.inv(damped)).T, WEIGHTS.astype(np.float64)
    for j in range(COLS):
        rounded = np.clip(np.rint(weights[:, j] / scales[:, j]), -8, 7) * scales[:, j]
        weights[:, j:] -= np.outer((weights[:, j] - rounded) / upper[j, j], upper[j, j:])
    return weights


def test_the_search_and_the_refinement_each_improve_on_gptq(monkeypatch):
    blocks = np.frombuffer(qbench.quantize(WEIGHTS, "q4_0").to_bytes(), np.float16).reshape(ROWS, -1, 9)
    textbook = np.square(X @ (textbook_gptq(blocks[..., 0].repeat(32, 1)) - WEIGHTS).T).sum()
    refined = loss(qbench.quantize(WEIGHTS, "q4_0", hessian=HESSIAN), X)
    monkeypatch.setattr(feedback._Rounding, "refine", lambda self: None)
    searched = loss(qbench.quantize(WEIGHTS, "q4_0", hessian=HESSIAN), X)
    assert refined < 0.99 * searched and searched < 0.85 * textbook


def test_the_bytes_depend_on_neither_threads_nor_units_nor_the_kind_of_array():
    usual, threads = qbench.quantize(WEIGHTS, "q4_k", hessian=HESSIAN).to_bytes(), qbench.get_num_threads()
    qbench.set_num_threads(1)
    try:
        assert qbench.quantize(WEIGHTS, "q4_k", hessian=HESSIAN * 2.0**40).to_bytes() == usual
    finally:
        qbench.set_num_threads(threads)
    stack = qbench.quantize(torch.from_numpy(WEIGHTS[None]), "q4_k", hessian=torch.from_numpy(HESSIAN))
    assert stack.shape == (1, ROWS, COLS) and stack.to_bytes() == usual


@pytest.mark.parametrize("tokens", [0, 1, 20])
def test_far_too_few_inputs_give_plain_rounding(tokens):
    with pytest.warns(UserWarning, match="rounded plainly, as the Hessian is singular"):
        packed = qbench.quantize(WEIGHTS, "q4_0", hessian=X[:tokens].T @ X[:tokens])
    assert packed.to_bytes() == qbench.quantize(WEIGHTS, "q4_0").to_bytes()


def test_a_singular_hessian_does_no_harm_to_other_inputs():
    with pytest.warns(UserWarning, match="partly rounded plainly, as the Hessian is singular"):
        packed = qbench.quantize(WEIGHTS, "q4_0", hessian=X[:100].T @ X[:100])
    assert loss(packed) < loss(qbench.quantize(WEIGHTS, "q4_0"))


def test_dead_channels_keep_their_weights():
    live = np.arange(COLS) % 64 > 40
    with pytest.warns(UserWarning, match="dead"):
        packed = qbench.quantize(WEIGHTS, "q4_0", hessian=HESSIAN * np.outer(live, live))
    ours, plain = (np.square(weights_of(w) - WEIGHTS) for w in (packed, qbench.quantize(WEIGHTS, "q4_0")))
    assert ours[:, ~live].sum() < 1.3 * plain[:, ~live].sum()


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q2_k", "q6_k", "mxfp4", "nvfp4", "iq2_xs"])
def test_zeros_constants_and_extreme_sizes(format):
    weights = np.stack([np.zeros(COLS), np.full(COLS, 0.5), WEIGHTS[0] * 1e-30, WEIGHTS[1] * 1e4])
    found = weights_of(qbench.quantize(weights, format, hessian=HESSIAN))
    plain = weights_of(qbench.quantize(weights, format))
    errors, plain_errors = (np.square(X @ (each - weights).T).mean(0) for each in (found, plain))
    assert not found[0].any() and (errors <= 1.01 * plain_errors + 1e-3).all()
    assert qbench.quantize(WEIGHTS[:0], format, hessian=HESSIAN).shape == (0, COLS)


def test_q8_0_has_no_code_that_ggml_cannot_negate():
    raw = np.frombuffer(qbench.quantize(WEIGHTS, "q8_0", hessian=HESSIAN).to_bytes(), np.int8)
    assert raw.reshape(-1, 34)[:, 2:].min() == -127


def test_weights_at_the_end_of_the_range_give_plain_rounding():
    weights = np.sign(WEIGHTS) * np.random.default_rng(0).uniform(0.7, 1, WEIGHTS.shape) * 65400 * 8
    with pytest.warns(UserWarning, match="overflow"):
        packed = qbench.quantize(weights, "q4_0", hessian=HESSIAN)
    assert packed.to_bytes() == qbench.quantize(weights, "q4_0").to_bytes()


def test_a_bad_weight_is_named():
    weights = WEIGHTS.copy()
    weights[3, 70] = np.nan
    with pytest.raises(ValueError, match=r"row 3.*column 70"):
        qbench.quantize(weights, "q4_0", hessian=HESSIAN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": HESSIAN[:-1]}, r"shape \(512, 512\)"),
        ({"hessian": -HESSIAN}, "no negative"),
        ({"hessian": HESSIAN * np.nan}, "finite"),
        ({"hessian": np.triu(HESSIAN)}, "symmetric"),
        ({"hessian": 2 * np.eye(COLS) - np.eye(COLS, k=1) * 2 - np.eye(COLS, k=-1) * 2}, "semidefinite"),
        ({"hessian": HESSIAN * 1j}, "real numbers"),
        ({"hessian": HESSIAN, "importance": np.ones(COLS)}, "either"),
    ],
)
def test_what_is_no_hessian(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qbench.quantize(WEIGHTS, "q4_0", **options)

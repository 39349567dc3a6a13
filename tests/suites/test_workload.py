import gguf
import numpy as np
import pytest

from qbench._measure import machine
from qbench.suites import models, workload


def exact_product(weights, x):
    return x.astype(np.float64) @ gguf.dequantize(weights.raw, gguf.GGMLQuantizationType.Q4_0).T


def test_weights_are_seeded_and_no_two_rows_are_alike():
    first, second = (workload.random_weights("q4_0", (300, 256)).raw for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first, axis=0)) == 300


@pytest.mark.parametrize("fault", [np.s_[:, 101], np.s_[37, :], np.s_[-1, -1]])
def test_the_reference_notices_any_wrong_row_or_token(fault):
    weights = workload.random_weights("q4_0", (1000, 64))
    reference = workload.Reference(weights, [5, 100])
    y = exact_product(weights, reference.x[:100])
    assert reference.nmse(y) < 1e-20
    assert reference.nmse(y[:5]) < 1e-20
    y[fault] += 30
    assert reference.nmse(y) > 1e-4


def test_any_nan_is_an_infinite_error():
    weights = workload.random_weights("q4_0", (1000, 64))
    reference = workload.Reference(weights, [100])
    y = exact_product(weights, reference.x)
    y[37, 101] = np.nan
    assert reference.nmse(y) == np.inf


@pytest.mark.parametrize(("cols", "count"), [(32, 1), (2048, 12)])
def test_loud_channels_are_few_and_the_same_for_every_token(cols, count):
    reference = workload.Reference(workload.random_weights("q4_0", (64, cols)), [100])
    is_loud = np.abs(reference.loud_x) > 10
    assert is_loud[0].sum() == count and (is_loud == is_loud[0]).all()
    np.testing.assert_array_equal(reference.loud_x[~is_loud], reference.x[~is_loud])


@pytest.mark.parametrize(("rows", "batch"), [(64, 64), (1500, 5), (1500, 100)])
def test_the_loud_error_is_over_the_quiet_channels_product(rows, batch):
    weights = workload.random_weights("q4_0", (rows, 2048))
    reference = workload.Reference(weights, [5, 100])
    x = reference.loud_x[:batch]
    exact, quiet = exact_product(weights, x), exact_product(weights, np.where(np.abs(x) > 10, 0, x))
    assert reference.loud_nmse(exact) < 1e-20
    assert reference.loud_nmse(exact + 0.1 * quiet) == pytest.approx(0.01)
    assert reference.loud_nmse(exact - quiet) == pytest.approx(1)  # they have all drowned
    expected = 1 / np.square(quiet).mean()
    assert reference.loud_nmse(exact + 1) == pytest.approx(expected, rel=0.1)
    exact[-1, 37] = np.nan
    assert reference.loud_nmse(exact) == np.inf


def test_tiny_shapes_are_checked_on_more_tokens():
    assert len(workload.Reference(workload.random_weights("q4_0", (3, 32)), [1]).x) * 3 >= 4096


def test_copies_of_a_large_matrix_outgrow_the_cache():
    assert workload.copies((4096, 4096), 9_000_000) * 9_000_000 >= 2 * machine.last_level_cache_bytes()
    assert workload.copies((576, 576), 186_624) == 1


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        ("llama-7b", 202_375_168),
        ("Llama-3-8B", 218_103_808),
        ("llama-70b", 855_638_016),
        ("qwen2.5-7b", 233_046_016),
    ],
)
def test_a_layer_has_its_number_of_weights(model, weights):
    assert (
        sum(rows * cols * len(names) for (rows, cols), names in models.projections(model).items()) == weights
    )

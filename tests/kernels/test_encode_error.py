"""The searching encoders against ggml's squared error: as recorded, and live where ggml is installed."""

import functools
import importlib.util

import gguf
import numpy as np
import pytest

from qbench.peers import ggml
from qbench_kernels.encode import encode
from qbench_kernels.formats import BY_NAME

SHAPE = (64, 2048)
WEIGHTS = {
    "gaussian": lambda rng: rng.standard_normal(SHAPE),
    "student": lambda rng: rng.standard_t(3, SHAPE),
    "exponential": lambda rng: rng.exponential(1, SHAPE),
    "laplace": lambda rng: rng.laplace(0, 0.02, SHAPE),
    "small": lambda rng: rng.normal(0, 1e-4, SHAPE),  # the k-quants' fp16 scales are subnormal
}
IMPORTANCE = {
    "none": lambda rng: None,
    "mild": lambda rng: rng.uniform(0.5, 1.5, SHAPE[1]).astype(np.float32),
    "wide": lambda rng: rng.lognormal(0, 2, SHAPE[1]).astype(np.float32),
}
# ggml's NMSE * 1000 for each of WEIGHTS, from llama-cpp-python 0.3.38. Running this file prints them.
RECORDED = {
    ("q4_0", "mild"): (6.6504, 15.596, 10.487, 10.546, 6.6507),
    ("q4_0", "wide"): (4.384, 13.208, 6.9393, 7.5724, 4.3843),
    ("q4_1", "mild"): (4.8303, 7.8953, 2.9148, 6.7835, 4.8318),
    ("q4_1", "wide"): (2.2404, 4.466, 1.5838, 3.0634, 2.2425),
    ("q5_0", "mild"): (1.6408, 4.2066, 2.6698, 2.6532, 1.6422),
    ("q5_0", "wide"): (1.065, 3.5398, 1.7837, 1.9081, 1.0664),
    ("q5_1", "mild"): (1.1292, 1.9387, 0.65942, 1.5818, 1.1378),
    ("q5_1", "wide"): (0.53726, 1.1024, 0.37067, 0.71972, 0.54584),
    ("q2_k", "none"): (88.468, 121.45, 51.787, 118.96, 88.508),
    ("q2_k", "mild"): (70.784, 91.095, 45.961, 88.946, 70.794),
    ("q2_k", "wide"): (27.547, 48.791, 24.668, 34.214, 27.55),
    ("q3_k", "none"): (22.858, 34.764, 29.731, 30.991, 22.898),
    ("q3_k", "mild"): (20.724, 32.81, 27.076, 28.414, 20.764),
    ("q3_k", "wide"): (11.802, 23.069, 15.426, 17.408, 11.844),
    ("q4_k", "none"): (5.1123, 8.3492, 2.9755, 7.1622, 6.495),
    ("q4_k", "mild"): (4.952, 8.2411, 2.9317, 6.9723, 6.4393),
    ("q4_k", "wide"): (2.3695, 4.7775, 1.5859, 3.2957, 5.4109),
    ("q5_k", "none"): (1.3118, 2.2204, 0.70182, 1.8413, 2.8633),
    ("q5_k", "mild"): (1.2439, 2.1881, 0.6801, 1.7577, 2.7395),
    ("q5_k", "wide"): (0.68194, 1.4575, 0.38802, 0.98102, 2.4465),
    ("q6_k", "none"): (0.31742, 0.69012, 0.471, 0.47069, 13.204),
    ("q6_k", "mild"): (0.29847, 0.68122, 0.44531, 0.44491, 13.601),
    ("q6_k", "wide"): (0.17486, 0.54695, 0.27217, 0.28277, 14.216),
    ("iq4_nl", "none"): (5.8459, 10.223, 7.6688, 7.7086, 5.9375),
    ("iq4_nl", "mild"): (5.5971, 9.8979, 7.302, 7.3994, 5.688),
    ("iq4_nl", "wide"): (3.2294, 6.8678, 4.0572, 4.3678, 3.3189),
    ("iq4_xs", "none"): (5.9318, 10.51, 7.802, 7.8401, 48.595),
    ("iq4_xs", "mild"): (5.7015, 10.233, 7.4516, 7.5489, 47.528),
    ("iq4_xs", "wide"): (3.3586, 7.4732, 4.2543, 4.5575, 47.03),
    ("mxfp4", "none"): (13.257, 19.12, 16.254, 15.804, 13.896),
    ("mxfp4", "mild"): (13.255, 19.124, 16.28, 15.742, 13.919),
    ("mxfp4", "wide"): (13.011, 21.264, 15.922, 16.317, 14.353),
    ("iq1_s", "mild"): (231.69, 387.7, 197.9, 289.62, 231.64),
    ("iq1_s", "wide"): (122.96, 196.22, 106.55, 139.06, 122.95),
    ("iq1_m", "none"): (340.72, 352.12, 262.75, 339.7, 340.73),
    ("iq1_m", "mild"): (198.3, 262.27, 164.58, 224.72, 198.32),
    ("iq1_m", "wide"): (81.621, 120.2, 75.492, 88.871, 81.613),
    ("iq2_xxs", "mild"): (115.1, 280.63, 134.73, 144.18, 115.26),
    ("iq2_xxs", "wide"): (72.233, 138.23, 65.171, 77.49, 72.254),
    ("iq2_xs", "mild"): (87.564, 175.76, 97.133, 105.72, 87.704),
    ("iq2_xs", "wide"): (36.795, 90.926, 46.52, 49.248, 36.898),
    ("iq2_s", "none"): (70.688, 181.07, 105.81, 105.48, 70.765),
    ("iq2_s", "mild"): (61.045, 153.04, 86.04, 85.958, 61.126),
    ("iq2_s", "wide"): (32.006, 79.945, 42.561, 43.834, 32.048),
    ("iq3_xxs", "none"): (45.761, 83.957, 56.222, 61.074, 46.311),
    ("iq3_xxs", "mild"): (32.042, 55.29, 32.562, 36.775, 32.582),
    ("iq3_xxs", "wide"): (11.467, 30.165, 13.502, 14.584, 12.023),
    ("iq3_s", "none"): (27.683, 54.162, 39.018, 38.682, 28.603),
    ("iq3_s", "mild"): (18.253, 40.165, 23.543, 23.318, 18.812),
    ("iq3_s", "wide"): (8.5778, 26.468, 11.662, 11.963, 9.2186),
    ("tq1_0", "none"): (654.97, 610.78, 695.15, 692.14, 654.98),
    ("tq1_0", "mild"): (654.94, 616.89, 697.08, 694.04, 654.95),
    ("tq1_0", "wide"): (650.8, 680.17, 735.77, 721.31, 650.82),
    ("tq2_0", "none"): (654.97, 610.78, 695.15, 692.14, 654.98),
    ("tq2_0", "mild"): (654.94, 616.89, 697.08, 694.04, 654.95),
    ("tq2_0", "wide"): (650.8, 680.17, 735.77, 721.31, 650.82),
    ("q1_0", "none"): (362.14, 601.32, 496.13, 494.43, 362.14),
    ("q1_0", "mild"): (362.13, 597.18, 495.66, 493.95, 362.13),
    ("q1_0", "wide"): (365.12, 569.14, 478.1, 488.2, 365.12),
    ("q2_0", "none"): (518.28, 447.75, 527.97, 526.72, 518.28),
    ("q2_0", "mild"): (517.91, 451.81, 529.06, 528, 517.92),
    ("q2_0", "wide"): (514.75, 496.04, 566.64, 558.29, 514.76),
    ("nvfp4", "none"): (8.9338, 8.0338, 8.559, 9.4189, 1000),
    ("nvfp4", "mild"): (8.939, 8.1204, 8.5599, 9.4191, 1000),
    ("nvfp4", "wide"): (8.9958, 9.0065, 8.7213, 9.6957, 1000),
}


@functools.cache
def sample(distribution, kind):
    rng = np.random.RandomState(0)  # unlike Generator's, its streams never change
    return WEIGHTS[distribution](rng).astype(np.float32), IMPORTANCE[kind](rng)


def ours(weights, name, importance):
    return encode(BY_NAME[name], weights, importance)


def decoded(quantize, name, weights, importance):
    raw = quantize(weights, name, importance)
    if name in ("q1_0", "q2_0"):  # which the gguf package lacks
        return sum(BY_NAME[name].to_planes(raw).terms())
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()])


def errors(quantize, name, kind, *, stress_large=False):
    found = []
    for distribution in WEIGHTS:
        weights, importance = sample(distribution, kind)
        squares = weights.astype(np.float64) ** 2
        cost = 1 if importance is None else importance
        if stress_large:
            cost = cost * np.sqrt(2 * squares.mean() + squares)
        misses = decoded(quantize, name, weights, importance) - weights
        found.append(1000 * (cost * misses**2).sum() / (cost * squares).sum())
    return np.array(found)


@pytest.mark.parametrize(("name", "kind"), list(RECORDED))
def test_error_is_below_ggmls_recorded(name, kind):
    np.testing.assert_array_less(errors(ours, name, kind), 1.002 * np.array(RECORDED[name, kind]))


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="ggml is not installed")
@pytest.mark.parametrize(("name", "kind"), [search for search in RECORDED if search[1] != "wide"])
def test_error_is_below_ggmls_when_large_weights_count_more(name, kind):
    theirs = errors(ggml.quantize, name, kind, stress_large=True)
    np.testing.assert_array_less(errors(ours, name, kind, stress_large=True), 1.005 * theirs)


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"])
def test_ternary_weights_survive(name):
    weights = np.random.default_rng(0).integers(-1, 2, SHAPE).astype(np.float32)
    assert np.mean((decoded(ours, name, weights, None) - weights) ** 2) < 1e-5


if __name__ == "__main__":
    for name, kind in RECORDED:
        figures = ", ".join(f"{error:.5g}" for error in errors(ggml.quantize, name, kind))
        print(f'    ("{name}", "{kind}"): ({figures}),')

"""What the kernels are checked against: the gguf package's decoders, and float64."""

import gguf
import numpy as np

import qbench
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.plan import Plan, Problem
from qbench_kernels.cpu.product import Product
from qbench_kernels.formats import BY_NAME
from qbench_kernels.planes import Planes, ScaleType

_SCALE_PATTERNS = {
    ScaleType.FP16: lambda random, shape: (
        random.integers(0x2000, 0x4000, shape) | random.integers(2, size=shape) << 15
    ),
    ScaleType.E8M0: lambda random, shape: random.integers(120, 130, shape),
    ScaleType.UE4M3: lambda random, shape: random.integers(0x7F, size=shape),
}


def random_payload(name, rows, cols, seed=0):
    """Random block bytes, but for the scales, which are finite and of like size."""
    fmt, random = BY_NAME[name], np.random.default_rng(seed)
    planes = fmt.to_planes(random.integers(256, size=(rows, fmt.row_bytes(cols)), dtype=np.uint8))
    for plane in {"block_scales", "block_mins"} & set(planes.arrays):
        planes[plane][...] = _SCALE_PATTERNS[fmt.scheme.scale_type](random, planes[plane].shape)
    return fmt.from_planes(planes)


def random_tensor(name, rows, cols, seed=0):
    return qbench.QTensor.from_bytes(random_payload(name, rows, cols, seed), name, (rows, cols))


def gaussian(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def decode(raw, name):
    """Where the gguf package has no decoder, ours, which is tested on ggml's stored output."""
    try:
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()]).astype(np.float64)
    except (KeyError, NotImplementedError):
        return sum(BY_NAME[name].to_planes(raw).terms())


def weights_of(w):
    return decode(np.frombuffer(w.to_bytes(), np.uint8).reshape(w.shape[0], -1), w.format)


def rounded(x, block_size):
    """x as the int8 kernels see it, in float64."""
    blocks = np.asarray(x, np.float32).reshape(-1, block_size)
    peak = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(2.0**-119))
    codes = np.rint(blocks * (np.float32(127) / peak))
    return (codes.astype(np.float64) * (peak / np.float32(127))).reshape(np.shape(x))


def nmse(found, exact):
    return np.square(np.asarray(found, np.float64) - exact).sum() / np.square(exact).sum()


def assert_product(y, x, raw, name, precision="int8", bias=0.0):
    """Each element of y is x @ W.T + bias, within 1e-5 of the magnitudes that were summed."""
    fmt = BY_NAME[name]
    x = rounded(x, fmt.scheme.block_size) if precision == "int8" else np.asarray(x, np.float64)
    scaled, mins = fmt.to_planes(raw).terms()
    exact = x @ decode(raw, name).T + bias
    bound = 1e-5 * (np.abs(x) @ (np.abs(scaled) + np.abs(mins)).T + np.abs(bias))
    assert y.shape == exact.shape
    wrong = ~(np.abs(y - exact) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} differ: {y[wrong][:4]}, not {exact[wrong][:4]}"


def assert_qmatmul(x, w, precision="int8"):
    raw = np.frombuffer(w.to_bytes(), np.uint8).reshape(w.shape[0], -1)
    y = qbench.qmatmul(x, w, precision=precision)
    assert_product(y, x, raw, w.format, precision)
    return y


def multiply(target, name, weights, x, precision, config=None, *, bias=None, threads=2):
    """What is under test, below the library: one plan on GGUF bytes or Planes, with guards around y."""
    fmt = BY_NAME[name]
    planes = weights if isinstance(weights, Planes) else fmt.to_planes(weights)
    rows, cols = planes.shape
    panels = Panels.build(target, fmt.scheme, rows, cols, planes.select)
    problem = Problem(target, panels.layout, precision, rows, cols, len(x), threads)
    guarded = np.full(len(x) * rows + 128, -7, np.float32)
    y, bias_at = guarded[64:-64].reshape(len(x), rows), 0 if bias is None else bias.ctypes.data
    product = Product(Plan(problem, config or configs.default(problem)))
    product.run(panels.address, x.ctypes.data, x.strides[0], y.ctypes.data, bias_at)
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    return y

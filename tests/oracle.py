"""What the kernels are checked against: the gguf package's decoders, and float64."""

import gguf
import numpy as np

import qbench
from qbench._parity.bound import Rows
from qbench._parity.loud import rounded
from qbench.testing import assert_matmul_close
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


def nmse(found, exact):
    return np.square(np.asarray(found, np.float64) - exact).sum() / np.square(exact).sum()


def assert_product(y, x, w, precision="int8", bias=None):
    """The kit's check, on weights that the gguf package decodes alike.

    We know how our int8 rounds x, so it is held to the bound for floats on what it has rounded.
    """
    assert_decodes_as_gguf(w)
    assert_matmul_close(y, rounded(x) if precision == "int8" else x, w, bias=bias)


def assert_decodes_as_gguf(w):
    """The kit takes its weights from our own decoder. The gguf package's is in float32."""
    ours = Rows.of(w._storage.planes(slice(0, len(w))))
    assert (np.abs(ours.values - weights_of(w)) <= 2.0**-22 * ours.sizes).all()


def assert_qmatmul(x, w, precision="int8"):
    y = qbench.qmatmul(x, w, precision=precision)
    assert_product(y, x, w, precision)
    return y


def multiply(target, w, x, precision, config=None, *, bias=None, threads=2):
    """What is under test, below the library: one plan on a QTensor or Planes, with guards around y."""
    planes = w if isinstance(w, Planes) else w._storage.planes(slice(0, len(w)))
    rows, cols = planes.shape
    panels = Panels.build(target, planes.scheme, rows, cols, planes.select)
    x = x if x.strides[1] == 4 else np.ascontiguousarray(x)
    problem = Problem(target, panels.layout, precision, rows, cols, len(x), threads)
    guarded = np.full(len(x) * rows + 128, -7, np.float32)
    y, bias_at = guarded[64:-64].reshape(len(x), rows), 0 if bias is None else bias.ctypes.data
    product = Product(Plan(problem, config or configs.default(problem)))
    product.run(panels.address, x.ctypes.data, x.strides[0], y.ctypes.data, bias_at)
    assert (guarded[:64] == -7).all() and (guarded[-64:] == -7).all()
    return y

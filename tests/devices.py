"""Where the GPU code is tested: on a GPU under `make gpu`, and otherwise on CPU tensors."""

import importlib.util
import os

import numpy as np
import oracle
import pytest
import torch

from qbench import QTensor
from qbench._backends import cuda
from qbench_kernels.cuda.configs import Gpu
from qbench_kernels.formats import BY_NAME

INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
ON_GPU = not INTERPRETED and torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
H100 = Gpu("H100", 90, 132)

_NO_GPU = "needs a GPU, and " + ("runs under `make gpu`" if torch.cuda.is_available() else "torch finds none")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_gpu = pytest.mark.skipif(not ON_GPU, reason=_NO_GPU)
needs_triton = pytest.mark.skipif(not _HAS_TRITON, reason="needs Triton")
needs_kernels = pytest.mark.skipif(
    not (_HAS_TRITON and (INTERPRETED or ON_GPU)), reason=_NO_GPU if _HAS_TRITON else "needs Triton"
)
each_path = pytest.mark.parametrize("path", ["plain", pytest.param("fused", marks=needs_kernels)])

NMSE = {torch.float32: 1e-10, torch.float64: 1e-10, torch.float16: 1e-5, torch.bfloat16: 1e-4}
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def gpu():
    found = cuda._fused_gpu(DEVICE) if ON_GPU else H100
    assert found, "the fused kernels cannot run here"
    return found


def place(w, path):
    return QTensor._wrap(
        cuda.CudaStorage.build(w._storage, DEVICE, gpu() if path == "fused" else None), w.shape
    )


def random_weights(name, rows, cols, seed=0):
    """Random codes, under scales that keep sums of thousands of products within float16."""
    fmt = BY_NAME[name]
    planes = fmt.to_planes(oracle.random_payload(name, rows, cols, seed))
    if fmt.scheme.group_scales and fmt.scheme.scale_type.name == "FP16":
        for plane in {"block_scales", "block_mins"} & set(planes.arrays):
            planes[plane][...] -= 0x1800  # a 64th
    return QTensor.from_bytes(fmt.from_planes(planes), name, (rows, cols))


def inputs(*shape, dtype=torch.float32, seed=1):
    return torch.from_numpy(oracle.gaussian(*shape, seed=seed)).to(DEVICE, dtype)


def doubles(tensor):
    return tensor.detach().double().cpu().numpy()


def assert_product(y, x, w, bias=None):
    """Against float64: every element, and the NMSE where there are enough of them. `w` is on the CPU."""
    weights, offsets = oracle.weights_of(w), 0.0 if bias is None else doubles(bias)
    scaled, mins = w._storage.planes(slice(0, len(w))).terms()
    exact = doubles(x) @ weights.T + offsets
    assert (y.shape, y.dtype, y.device) == (exact.shape, x.dtype, x.device)
    # Roundings are independent, so they add up as the root of their squares.
    sizes = (
        np.sqrt(doubles(x) ** 2 @ (np.abs(scaled) + np.abs(mins)).T ** 2) + np.abs(offsets) + np.abs(exact)
    )
    wrong = ~(np.abs(doubles(y) - exact) <= _ROUNDING[x.dtype] * sizes)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size}: {doubles(y)[wrong][:4]}, not {exact[wrong][:4]}"
    if exact.size >= 32:
        assert oracle.nmse(doubles(y), exact) <= NMSE[x.dtype]

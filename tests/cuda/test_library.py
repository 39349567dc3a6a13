"""The public API on weights in the GPU layout, through plain torch and through the fused kernels."""

import copy
import dataclasses
import pickle
import sys
import warnings
from types import SimpleNamespace

import devices
import numpy as np
import oracle
import pytest
import torch
from devices import DEVICE, assert_product, doubles, each_path, inputs, needs_kernels, place, random_weights

import qbench
from qbench import nn
from qbench._backends import cpu, cuda
from qbench._backends.cuda import tuning
from qbench_kernels.cuda import configs, packed
from qbench_kernels.cuda.configs import Decode, Gpu, Matmul, Matvec, Problem

W = random_weights("q4_1", 6, 64)


def stacked(w, experts):
    return qbench.QTensor.from_bytes(w.to_bytes(), w.format, (experts, len(w) // experts, w.shape[1]))


@each_path
@pytest.mark.parametrize("dtype", devices.NMSE, ids=str)
def test_shapes_strides_and_types(path, dtype):
    w, bias = place(W, path), inputs(12, dtype=torch.float64)[::2]
    for x in (
        inputs(64, dtype=dtype),
        inputs(1, 64, 2, dtype=dtype).transpose(1, 2),
        inputs(0, 64, dtype=dtype),
    ):
        assert_product(qbench.qmatmul(x, w, bias), x, W, bias)
    assert qbench.qmatmul(inputs(3, 64, dtype=dtype), w[:0]).shape == (3, 0)


@each_path
def test_out(path):
    w, x = place(W, path), inputs(2, 64, dtype=torch.float16)
    for out in (x.new_zeros(2, 6), x.new_zeros(6, 2).T):
        assert qbench.qmatmul(x, w, out=out) is out and out._version
        assert_product(out, x, W)
    with pytest.raises(ValueError, match="out overlaps x"):
        qbench.qmatmul(x, w, out=x.view(-1)[60:72].view(2, 6))
    with pytest.raises(ValueError, match="overlap each other"):
        qbench.qmatmul(x, w, out=x.new_zeros(6).expand(2, 6))


@each_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_bad_token_spoils_only_its_own_row(path, dtype):
    x = inputs(3, 64, dtype=dtype)
    x[0, 63], x[2, 0] = torch.inf, torch.nan
    y = qbench.qmatmul(x, place(W, path))
    assert not y[::2].isfinite().any()
    assert_product(y[1], x[1], W)


@each_path
@pytest.mark.parametrize(("power", "activations"), [(15, 1e-3), (-26, 1e4)])
def test_weights_beyond_float16(path, power, activations):
    raw = oracle.random_payload("mxfp4", 4, 64)
    raw[:, ::17] = 127 + power
    w = qbench.QTensor.from_bytes(raw, "mxfp4", (4, 64))
    x = (inputs(2, 64) * activations).half()
    assert_product(qbench.qmatmul(x, place(w, path)), x, w)
    assert place(W, path)._storage.matrix.fits_float16


def test_autocast_does_not_narrow_float32():
    x = inputs(40, 64)
    with torch.autocast(DEVICE.type):
        assert_product(qbench.qmatmul(x, place(W, "plain")), x, W)


@each_path
def test_tf32_is_left_to_cublas_where_it_is_allowed(path, monkeypatch):
    types, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: (types.append(a.dtype), mm(a, b, out=out))[1])
    x, matmul = inputs(40, 64), torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    try:
        y = qbench.qmatmul(x, place(W, path))
        assert types == [torch.float32] and tuning.allows_tf32()
    finally:
        matmul.allow_tf32 = False
    assert oracle.nmse(doubles(y), doubles(x) @ oracle.weights_of(W).T) <= 1e-5


@needs_kernels
def test_allowing_tf32_chooses_a_weights_kernel_again(monkeypatch):
    asked, w, x, matmul = [], place(W, "fused"), inputs(1, 64), torch.backends.cuda.matmul
    monkeypatch.setattr(tuning.client, "config_for", lambda job, **_: asked.append(job.is_tf32) or Decode())
    for is_allowed in (False, True, True, False):
        matmul.allow_tf32 = is_allowed
        qbench.qmatmul(x, w)
    assert asked == [False, True]


@each_path
def test_indexing_and_the_way_back(path):
    on_cpu = stacked(random_weights("q5_k", 15, 256), 3)
    w = place(on_cpu, path)
    assert (w.device, w.shape, w.nbytes) == (str(DEVICE), on_cpu.shape, on_cpu.nbytes)
    for index in (1, (2, slice(1, 4)), ([2, 0], 3), (0, slice(0, 0))):
        assert w[index].to_bytes() == on_cpu[index].to_bytes()
        assert np.array_equal(w[index].dequantize().cpu(), on_cpu[index].dequantize())
    assert w[1]._storage.matrix.data.data_ptr() == w._storage.matrix.data[1].data_ptr()
    for back in (w.to("cpu"), pickle.loads(pickle.dumps(w))):
        assert isinstance(back._storage, cpu.CpuStorage) and back.to_bytes() == on_cpu.to_bytes()
    assert copy.deepcopy(w) is w and place(w[1], path).to_bytes() == on_cpu[1].to_bytes()


@each_path
def test_gradients(path, monkeypatch):
    monkeypatch.setattr(packed, "_CHUNK_WEIGHTS", 256)
    x, bias, upstream = inputs(2, 64).requires_grad_(), inputs(6).requires_grad_(), inputs(2, 6, seed=2)
    qbench.qmatmul(x, place(W, path), bias).backward(upstream)
    assert oracle.nmse(doubles(x.grad), doubles(upstream) @ oracle.weights_of(W)) <= 1e-10
    torch.testing.assert_close(bias.grad, upstream.sum(0))


@each_path
def test_embedding(path):
    layer, ids = nn.QEmbedding(place(W, path)[1:], dtype=torch.float16), torch.tensor([[4, 0], [5, -1]])
    found = layer(ids.to(DEVICE, torch.int32)).cpu()
    assert torch.equal(found[0], torch.from_numpy(W.dequantize())[[5, 1]].half())
    assert found[1].isnan().all() and layer(ids[:0].to(DEVICE)).shape == (0, 2, 64)


@each_path
@pytest.mark.parametrize("tokens", [1, 11], ids=["each on its own", "grouped"])
def test_experts(path, tokens):
    on_cpu = stacked(random_weights("q4_0", 15, 64), 3)
    x = inputs(tokens, 64, dtype=torch.float16).requires_grad_()
    ids = torch.tensor([[2, 1]] + [[1, 1]] * (tokens - 1))  # an idle expert, and one with two tiles
    w = place(on_cpu, path)
    y = qbench.qmatmul_experts(x, w, ids.to(DEVICE))
    for (token, slot), expert in np.ndenumerate(ids):
        assert_product(y[token, slot], x[token], on_cpu[expert])
    y.sum().backward()
    assert oracle.nmse(doubles(x.grad), on_cpu.dequantize().sum(1)[ids].sum(1)) <= 1e-5

    ids[0, 0], ids[-1, 1] = 3, -1  # on a GPU, nobody has looked at them
    spoilt = w._storage.multiply_experts(x.detach(), ids.to(DEVICE), 5, "float")
    bad = ((ids < 0) | (ids > 2)).to(DEVICE)
    assert spoilt[bad].isnan().all() and torch.equal(spoilt[~bad], y[~bad])


@needs_kernels
def test_offsets_beyond_32_bits():
    """Only the last panels are ever touched, so on the CPU the rest takes no memory."""
    w = random_weights("q8_0", 4, 128)
    small = place(w, "fused")._storage
    data = small.matrix.data.new_empty((2**31 // small.matrix.data.nbytes + 2, small.matrix.data.nbytes))
    data[-1] = small.matrix.data[0]
    huge = cuda.CudaStorage(
        small.format, dataclasses.replace(small.matrix, data=data, rows=4 * len(data)), small.gpu
    )
    x, last = inputs(1, 128), torch.tensor([[len(data) - 1]], device=DEVICE)
    assert_product(huge.multiply_experts(x, last, 4, "float")[0], x, w)
    assert np.array_equal(huge.gather(4 * last[0] + 3, torch.float32).cpu(), w[3:].dequantize())


@each_path
def test_compile(path):
    w = place(W, path)
    model = torch.nn.Sequential(nn.QEmbedding(w), nn.QLinear(w, inputs(6)))
    ids, x = torch.tensor([3], device=DEVICE), inputs(1, 64)
    backend = "inductor" if devices.ON_GPU else "aot_eager"
    assert torch.equal(torch.compile(model, fullgraph=True, backend=backend)(ids), model(ids))
    assert_product(torch.compile(lambda x: qbench.qmatmul(x, w), backend="eager")(x), x, W)


@each_path
def test_state_dict(path):
    layer, loaded = nn.QLinear(place(W, path)), nn.QLinear.empty(64, 6, "q4_1", bias=False)
    loaded.load_state_dict(layer.state_dict())
    assert loaded.weight.to_bytes() == W.to_bytes()


def test_mixed_devices():
    w, x = place(W, "plain"), inputs(1, 64)
    elsewhere = "cpu" if devices.ON_GPU else "meta"
    with pytest.raises(ValueError, match=f"x is a NumPy array, but w is on {DEVICE}"):
        qbench.qmatmul(np.zeros(64, np.float32), w)
    with pytest.raises(ValueError, match=f"x is on {elsewhere}, but w is on {DEVICE}"):
        qbench.qmatmul(x.to(elsewhere), w)
    with pytest.raises(ValueError, match=f"bias is on {elsewhere}"):
        qbench.qmatmul(x, w, torch.zeros(6, device=elsewhere))
    with pytest.raises(ValueError, match=f"out is on {elsewhere}"):
        qbench.qmatmul(x, w, out=torch.zeros(1, 6, device=elsewhere))


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("cuda", 0, "has none|cannot use it"),
        ("cuda:2", 2, "the last GPU is cuda:1"),
        ("cuda:x", 1, "choose from"),
        (0, 1, "'0'"),
    ],
)
def test_missing_gpu(name, count, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(ValueError, match=message):
        W.to(name)


def test_out_of_memory(monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("Tried to allocate")

    monkeypatch.setattr(torch, "zeros", refuse)
    with pytest.raises(torch.OutOfMemoryError, match=r"no room for q4_1 weights of shape \(6, 64\)"):
        place(W, "plain")


@pytest.mark.parametrize(
    ("triton", "major", "message"),
    [
        (None, 9, "Triton is not installed"),
        (SimpleNamespace(__version__="3.2.0"), 9, "too old"),
        (SimpleNamespace(__version__="3.10.0"), 9, "cannot start"),
        (None, 7, "compute capability 7.5"),
    ],
)
def test_one_warning_and_the_fallback(triton, major, message, monkeypatch):
    found = SimpleNamespace(name="GPU", major=major, minor=0, multi_processor_count=4)
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(cuda, "checked_device", lambda _: str(DEVICE))
    monkeypatch.setattr(cuda, "_fused_gpu", cuda._fused_gpu.__wrapped__)
    monkeypatch.setattr(W._storage, "device", "elsewhere", raising=False)
    cuda.warn_of_plain_torch.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, w = W.to("cuda"), W.to("cuda")
    assert len(caught) == 1 and message in str(caught[0].message) and caught[0].filename == __file__
    x = inputs(2, 64)
    assert_product(qbench.qmatmul(x, w), x, W)


def test_defaults_fill_an_h100():
    def default(rows, cols, tokens, is_float32=False):
        return configs.default(problem := Problem(devices.H100, rows, cols, tokens, is_float32)), problem

    assert default(4096, 11008, 1)[0] == Matvec(4) and default(128256, 4096, 1)[0] == Matvec(1)
    assert default(4096, 11008, 512)[0] == default(4096, 11008, 17, True)[0] == Decode()
    for rows, cols in ((4096, 11008), (8192, 28672)):
        config, problem = default(rows, cols, 16)
        assert (
            isinstance(config, Matmul)
            and 2 * 132 <= rows // config.rows * config.split(problem)[0] <= 3 * 132
        )


def test_a_t4_gets_the_kernels_that_need_no_tensor_cores():
    t4 = Gpu("T4", 75, 40)
    for tokens, kind in ((1, Matvec), (16, Matvec), (17, Decode), (512, Decode)):
        problem = Problem(t4, 4096, 11008, tokens, False)
        assert isinstance(configs.default(problem), kind)
        assert not any(isinstance(config, Matmul) for config in configs.candidates(problem))
        assert isinstance(configs.default_for_experts(problem, 8), Matvec)
    assert "compute capability" not in cuda._obstacle(t4)


@needs_kernels
@pytest.mark.parametrize("capability", [86, 90])
def test_a_wide_tile_is_right_in_one_product_or_several(capability):
    from qbench_kernels.cuda import fused

    on_cpu, config = random_weights("q4_0", 10, 160), Matmul(8, 64, 2, 1)
    matrix, gpu = place(on_cpu, "fused")._storage.matrix, Gpu("", capability, 1)
    x, ids = inputs(70, 160, dtype=torch.float16), torch.arange(70, device=DEVICE) // 60
    y, by_expert = x.new_full((70, 10), torch.nan), x.new_full((70, 5), torch.nan)
    fused.multiply(x, matrix, None, y, Problem(gpu, 10, 160, 70, False), config)
    fused.multiply_experts(x, matrix, ids, by_expert, gpu, config)
    assert_product(y, x, on_cpu)
    assert_product(by_expert[:60], x[:60], on_cpu[:5])
    assert_product(by_expert[60:], x[60:], on_cpu[5:])


@pytest.mark.parametrize("cols", [32, 96, 512, 4128, 28672])
def test_splits_cover_the_columns_and_none_is_empty(cols):
    for rows in (1, 4096, 128256):
        problem = Problem(Gpu("small", 86, 28), rows, cols, 16, False)
        for config in configs.candidates(problem):
            splits, steps = config.split(problem)
            assert (splits - 1) * steps * 128 < cols <= splits * steps * 128

"""Packed layers and their weights, in code that was written for float ones."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import qbench
from qbench._backends.cpu import CpuStorage
from qbench.nn import QEmbedding, QLinear, quantize_module

IDS = torch.tensor([[3, 19, 0], [7, 7, 8]])


@pytest.fixture
def w():
    torch.manual_seed(0)
    return qbench.quantize(torch.randn(20, 64), "q4_0")


def dense(w):
    return torch.from_numpy(w.dequantize())


def test_a_weight_answers_as_a_frozen_tensor(w):
    assert isinstance(QLinear(w), nn.Linear) and isinstance(QEmbedding(w), nn.Embedding)
    for ask in ("dtype", "ndim", "requires_grad", "is_cuda", "is_meta", "device", "grad"):
        assert getattr(w, ask) == getattr(dense(w), ask)
    assert (w.size(), w.size(-1), w.numel(), w.T.shape) == ((20, 64), 64, 1280, (64, 20))
    assert w.numel() * w.element_size() == w.nbytes
    assert type(w.shape) is tuple and json.dumps(w.device) == '"cpu"' and w.device.type == "cpu"
    assert torch.ones(1).to(w.device, w.dtype).is_cpu and not hasattr(w, "data_ptr")


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: F.linear(x, w, x[0, 0, :20]),
        lambda x, w: F.linear(x, weight=w.detach()),
        lambda x, w: x @ w.T,
        lambda x, w: torch.matmul(x, w.data.t()),
        lambda x, w: w @ x.mT,
        lambda x, w: w @ x[0, 0],
    ],
)
def test_products_read_it_packed(w, use, monkeypatch):
    x = torch.randn(2, 3, 64, requires_grad=True)
    wanted = use(x, dense(w))
    with monkeypatch.context() as patch:
        patch.setattr(CpuStorage, "dequantize", None)
        found = use(x, w)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)), rtol=1e-4, atol=0.01
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda w: F.embedding(IDS, w),
        lambda w: torch.ones(20, 64) + w,
        lambda w: 2 * w[3] - 1,
        lambda w: torch.ones(2, 20) @ w,
        lambda w: torch.cat([w[:2], w]),
        lambda w: w.view(4, 5, 64).sum(0),
        lambda w: w.to(torch.float64),
        lambda w: w.T.half(),
        lambda w: torch.ones(3, dtype=torch.float64).to(w),
        lambda w: torch.einsum("ij,kj->ik", w, w),
    ],
)
def test_anything_else_gets_its_values(w, use):
    torch.testing.assert_close(use(w), use(dense(w)))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: nn.init.normal_(w),
        lambda w: nn.init.zeros_(w),
        lambda w: w.data.copy_(dense(w)),
        lambda w: w[0].zero_(),
        lambda w: w.data.__iadd__(1),
        lambda w: setattr(w, "data", dense(w)),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: torch.add(dense(w), 1, out=w),
        lambda w: F.relu(w, inplace=True),
        lambda w: F.embedding(IDS, w, max_norm=1.0),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: w.reshape(4, -1)[1].mul_(2),
        lambda w: w.flatten().__setitem__(3, 0.0),
        lambda w: w.T[2].data.__imul__(2),
        lambda w: w.chunk(2, 1)[1].detach().t().fill_(0),
        lambda w: nn.init.normal_(torch.narrow(w, 1, 0, 8)),
        lambda w: setattr(w.view(-1), "data", torch.ones(1280)),
        lambda w: torch.neg(torch.ones(20), out=w.select(1, 0)),
        torch.inference_mode()(lambda w: w.view(-1)[:4].zero_()),
    ],
)
def test_a_write_is_refused_rather_than_lost(w, write):
    with pytest.raises(TypeError, match="cannot be changed"):
        write(w)


def test_what_is_made_from_a_view_is_an_ordinary_tensor(w):
    view, wanted = w.view(-1), dense(w).view(-1)
    made = [view.clone(), view + 0, copy.deepcopy(view), pickle.loads(pickle.dumps(view)), w.float().view(-1)]
    for each in (*made, torch.empty(1280).copy_(view), w.T.reshape(-1).view(64, 20).T.flatten()):
        assert type(each) is torch.Tensor and torch.equal(each.mul_(2), 2 * wanted)
    assert torch.equal(view, wanted) and not view.numpy().flags.writeable and not w.numpy().flags.writeable
    assert torch.equal(torch.vmap(lambda x: x * view)(torch.ones(2, 1))[1], wanted)


def test_its_dtype_follows_its_layer_and_not_a_copy(w):
    model = nn.Sequential(QEmbedding(w), QLinear(w))
    half = copy.deepcopy(model).bfloat16()
    assert half[0].weight is half[1].weight and half[1].weight._storage is w._storage
    assert (model[1].weight.dtype, half[1].weight.dtype) == (torch.float32, torch.bfloat16)
    assert pickle.loads(pickle.dumps(half))[1].weight.dtype is torch.bfloat16
    half.load_state_dict(model.state_dict())
    assert half[1].weight[:2].dtype is torch.bfloat16
    assert quantize_module(nn.Linear(32, 4).half(), "q8_0").weight.dtype is torch.float16


def test_a_layer_does_not_change_the_dtype_of_another_with_the_same_weights(w):
    first, second = QLinear(w), QLinear(w, dtype=torch.float16)
    assert (first.weight.dtype, second.weight.dtype) == (torch.float32, torch.float16)
    assert first.weight is w and second.weight._storage is w._storage


@pytest.mark.parametrize("names", ["ab", "ba"])  # the file keeps the name that sorts first
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_survive_safetensors(names, device, tmp_path):
    def make():
        model = nn.ModuleDict({names[0]: nn.Embedding(20, 64), names[1]: nn.Linear(64, 20)})
        model[names[1]].weight = model[names[0]].weight
        return quantize_module(model, "q8_0")

    safetensors.torch.save_model(saved := make(), tmp_path / "a")
    with torch.device(device):
        loaded = make()
    bystander = copy.deepcopy(loaded)
    if device == "meta":
        loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "a"), strict=False)
    else:
        safetensors.torch.load_model(loaded, tmp_path / "a", strict=True)
    assert loaded.a.weight is loaded.b.weight and bystander.b.weight is not loaded.b.weight
    assert torch.equal(nn.Sequential(*loaded.values())(IDS), nn.Sequential(*saved.values())(IDS))


def test_vmap(w):
    layer, x, biases = QLinear(w, torch.randn(20)), torch.randn(3, 5, 64), torch.randn(5, 20)
    model = nn.Sequential(QEmbedding(w), layer)
    assert torch.equal(torch.vmap(layer, 1, 1)(x), layer(x))
    assert torch.equal(torch.vmap(torch.vmap(model, 0), 1, 1)(IDS), model(IDS))
    found = torch.vmap(lambda x, bias: qbench.qmatmul(x, w, bias), (1, 0), 1)(x, biases)
    torch.testing.assert_close(found, qbench.qmatmul(x, w) + biases)
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0, 0]), dense(w))
    torch.testing.assert_close(torch.func.jacfwd(layer)(x[0, 0]), dense(w))


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
def test_vmap_over_experts_and_their_gradients(dims):
    w, x, ids = (
        qbench.quantize(torch.randn(4, 8, 64), "q8_0"),
        torch.randn(3, 5, 64),
        torch.randint(4, (3, 5, 2)),
    )
    given, floats = (
        [each if dim == 0 else each[0] for each, dim in zip((x, ids), dims, strict=True)],
        dense(w),
    )
    found, wanted = (
        torch.vmap(torch.func.grad_and_value(lambda x, ids, f=f: f(x, ids).sin().sum()), dims)(*given)
        for f in (
            lambda x, ids: qbench.qmatmul_experts(x, w, ids, precision="float"),
            lambda x, ids: torch.einsum("tc,tkrc->tkr", x, floats[ids]),
        )
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)

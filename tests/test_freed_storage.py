"""A tensor whose storage was freed or cut short is refused in every argument. torch itself would crash."""

import pytest
import torch
from devices import DEVICE, place
from oracle import random_tensor

import qbench
from qbench.nn import QEmbedding, QLinear, quantize_module
from qbench.nn._modules.model_layers import ScaledQLinear

W = random_tensor("q4_0", 8, 64)
EXPERTS = qbench.QTensor.from_bytes(W.to_bytes(), "q4_0", (2, 4, 64))
X, IDS = torch.ones(3, 64), torch.zeros(3, 1, dtype=torch.int64)


def warm_graph():
    graph = qbench.runtime.compile(torch.relu, (X,))
    graph(X)
    return graph


def with_weight(weight):
    layer = torch.nn.Linear(64, 8)
    layer.weight = torch.nn.Parameter(weight)
    return layer


def under_autocast(x):
    with torch.autocast("cpu"):
        return QLinear(W)(x)


# Each takes a function that makes a spoilt tensor like the one that it is given.
CALLS = {
    "x": lambda spoil: qbench.qmatmul(spoil(X), W),
    "half x": lambda spoil: qbench.qmatmul(spoil(X.half()), W),
    "strided x": lambda spoil: qbench.qmatmul(spoil(X.t().contiguous().t()), W),
    "x with a gradient": lambda spoil: qbench.qmatmul(spoil(X).requires_grad_(), W),
    "gradient": lambda spoil: qbench.qmatmul(X.clone().requires_grad_(), W).backward(spoil(torch.ones(3, 8))),
    "bias": lambda spoil: qbench.qmatmul(X, W, spoil(torch.ones(8))),
    "bias of an array": lambda spoil: qbench.qmatmul(X.numpy(), W, spoil(torch.ones(8))),
    "out": lambda spoil: qbench.qmatmul(X, W, out=spoil(torch.ones(3, 8))),
    "GPU x": lambda spoil: qbench.qmatmul(spoil(X.to(DEVICE)), place(W, "plain")),
    "experts x": lambda spoil: qbench.qmatmul_experts(spoil(X), EXPERTS, IDS),
    "ids": lambda spoil: qbench.qmatmul_experts(X, EXPERTS, spoil(IDS)),
    "weights": lambda spoil: qbench.quantize(spoil(X), "q4_0"),
    "importance": lambda spoil: qbench.quantize(X, "q4_0", importance=spoil(X[0])),
    "raw": lambda spoil: qbench.QTensor.from_bytes(
        spoil(torch.zeros(18, dtype=torch.uint8)), "q4_0", (1, 32)
    ),
    "index": lambda spoil: W[spoil(IDS)],
    "saved tensor": lambda spoil: qbench.save_gguf("saved.gguf", {"a": spoil(X)}),
    "layer x": lambda spoil: QLinear(W)(spoil(X)),
    "autocast x": lambda spoil: under_autocast(spoil(X)),
    "scaled x": lambda spoil: ScaledQLinear(W, None, 2.0, precision="int8")(spoil(X)),
    "layer bias": lambda spoil: QLinear(W, spoil(torch.ones(8))),
    "loaded bias": lambda spoil: QLinear.empty(64, 8, "q4_0").load_state_dict(
        QLinear(W).state_dict() | {"bias": spoil(torch.ones(8))}
    ),
    "indices": lambda spoil: QEmbedding(W)(spoil(IDS)),
    "module weight": lambda spoil: quantize_module(with_weight(spoil(torch.ones(8, 64))), "q4_0"),
    "example": lambda spoil: qbench.runtime.compile(torch.relu, (spoil(X),)),
    "compiled weight": lambda spoil: qbench.runtime.compile(with_weight(spoil(torch.ones(8, 64))), (X,)),
    "graph input": lambda spoil: warm_graph()(spoil(X)),
}


@pytest.mark.parametrize("left", [0, 0.5])
@pytest.mark.parametrize("argument", CALLS)
def test_it_is_refused(argument, left, tmp_path, monkeypatch):
    def spoil(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(int(tensor.nbytes * left))
        return tensor

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="freed or cut short"):
        CALLS[argument](spoil)


def test_a_view_whose_offset_is_past_the_end():
    whole = torch.ones(6, 64)
    x = whole[3:]
    whole.untyped_storage().resize_(x.nbytes)
    for call in (lambda x: qbench.qmatmul(x, W), warm_graph()):
        with pytest.raises(ValueError, match="cut short"):
            call(x)

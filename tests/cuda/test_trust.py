"""A GPU kernel is checked before its first use, and one that is wrong gives way to the next best."""

import subprocess
import warnings
from unittest import mock

import pytest
import torch
from devices import DEVICE, assert_product, inputs, needs_kernels, place, random_weights

import qbench
from qbench import nn
from qbench._backends.cuda import storage, trust
from qbench_kernels import verdicts

pytestmark = needs_kernels

W = random_weights("q4_0", 4, 32)


@pytest.fixture(autouse=True)
def blind_trust(monkeypatch, tmp_path):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(trust, "_FEW_ROWS", 1)  # the interpreter is slow


@pytest.fixture
def launches(monkeypatch):
    """The kernels' names, as they run. Those in `launches.broken` spoil one element of their result."""
    from qbench_kernels.cuda.launch import Launch

    class Launches(list):
        broken = ()

    found, call = Launches(), Launch.__call__

    def noted(self, *tensors):
        call(self, *tensors)
        found.append(name := self._kernel.fn.__name__)
        if name in found.broken:
            tensors[-2 if name == "matmul" else -1].view(-1)[-1] += 100

    monkeypatch.setattr(Launch, "__call__", noted)
    return found


def test_a_right_kernel_is_checked_once_on_a_machine(launches):
    x, bias = inputs(1, 32, dtype=torch.float16), inputs(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert_product(qbench.qmatmul(x, place(W, "fused"), bias), x, W, bias)
    assert len(launches) > 1 and set(launches) == {"matvec"}
    launches.clear()
    verdicts._known.clear()  # as in a new process
    qbench.qmatmul(x, place(W, "fused"), bias)
    assert launches == ["matvec"]


@pytest.mark.parametrize(
    ("broken", "tokens", "used"),
    [
        ((), 2, ["matmul"]),
        (("matmul",), 2, ["matvec"]),
        (("matvec",), 1, ["decode"]),
        (("matvec", "decode"), 1, []),
    ],
)
def test_a_wrong_kernel_warns_once_and_gives_way(broken, tokens, used, launches):
    launches.broken, x = broken, inputs(tokens, 32, dtype=torch.float16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        qbench.qmatmul(x, place(W, "fused"))
        launches.clear()
        assert_product(qbench.qmatmul(x, place(W, "fused")), x, W)
    assert launches == used and sum("wrong result" in str(each.message) for each in caught) == len(broken)


@pytest.mark.filterwarnings("ignore:qbench's CUDA")
@pytest.mark.parametrize("broken", [(), ("matvec", "decode")])
def test_experts_embeddings_and_dequantize(broken, launches):
    launches.broken, w, x = broken, place(W, "fused"), inputs(1, 32)
    experts, ids = qbench.QTensor._wrap(w._storage, (2, 2, 32)), torch.tensor([[1]], device=DEVICE)
    for _ in range(2):
        launches.clear()
        assert_product(qbench.qmatmul_experts(x, experts, ids)[0], x, W[2:])
        assert torch.equal(w.dequantize().cpu(), torch.from_numpy(W.dequantize()))
        assert torch.equal(nn.QEmbedding(w)(ids)[0].cpu(), torch.from_numpy(W[1:2].dequantize()))
    assert launches == ([] if broken else ["matvec", "decode", "decode"])


def test_a_capture_takes_no_unchecked_kernel_and_leaves_no_verdict(launches, monkeypatch):
    w, x = place(W, "fused"), inputs(1, 32)
    with monkeypatch.context() as patch:
        for module in (storage, trust):
            patch.setattr(module, "is_capturing", lambda _: True)
        assert_product(qbench.qmatmul(x, w), x, W)
    assert not launches
    qbench.qmatmul(x, w)
    assert set(launches) == {"matvec"}


@pytest.mark.parametrize("when", ["in its check", "after an earlier check", "in tuning"])
def test_a_failed_build_warns_once_and_leaves_torch(when, launches, monkeypatch):
    from qbench_kernels.cuda.launch import Launch

    x, ids, tries = inputs(1, 32), torch.tensor([[1]], device=DEVICE), []
    weights = torch.from_numpy(W.dequantize())

    def fail(*_):
        tries.append(1)
        raise subprocess.CalledProcessError(1, "gcc")

    def use_every_kernel():
        w, leaf = place(W, "fused"), x.clone().requires_grad_()
        assert_product(qbench.qmatmul(x, w), x, W)
        assert_product(
            qbench.qmatmul_experts(x, qbench.QTensor._wrap(w._storage, (2, 2, 32)), ids)[0], x, W[2:]
        )
        assert torch.equal(w.dequantize().cpu(), weights)
        assert torch.equal(nn.QEmbedding(w)(ids)[0].cpu(), weights[1:2])
        qbench.qmatmul(leaf, w).sum().backward()
        torch.testing.assert_close(leaf.grad[0].cpu(), weights.sum(0))

    if when == "after an earlier check":
        qbench.qmatmul(x, place(W, "fused"))
    trust.warn_of_plain_torch.cache_clear()
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="plain torch.*gcc") as caught:
        patch.setattr(Launch, "__call__", fail)
        if when == "in tuning":
            patch.setattr(storage.client, "config_for", mock.Mock(side_effect=qbench.tune.TuningError()))
        use_every_kernel()
    assert len(caught) == len(tries) == 1
    trust._failed.clear()  # as in a new process, with the compiler mended
    launches.clear()
    qbench.qmatmul(x, place(W, "fused"))
    assert set(launches) == {"matvec"}


def test_running_out_of_memory_is_no_failed_build(monkeypatch):
    monkeypatch.setattr(
        "qbench_kernels.cuda.launch.Launch.__call__", mock.Mock(side_effect=torch.OutOfMemoryError)
    )
    with pytest.raises(torch.OutOfMemoryError):
        qbench.qmatmul(inputs(1, 32), place(W, "fused"))

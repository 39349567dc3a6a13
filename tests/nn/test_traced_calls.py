"""qmatmul and qmatmul_experts, called as functions under torch's tracers."""

import gc
import weakref

import pytest
import torch
from oracle import gaussian

import qbench

X, IDS = torch.from_numpy(gaussian(3, 64)), torch.tensor([[0, 1], [2, 2], [1, 0]])
FIRST, SECOND = (qbench.quantize(gaussian(11, 64, seed=seed), "q4_0") for seed in (1, 2))
EXPERTS = qbench.quantize(gaussian(33, 64, seed=3).reshape(3, 11, 64), "q4_0")


class Model(torch.nn.Module):
    def forward(self, x, ids, w=FIRST):
        y = qbench.qmatmul(x, w, x[0, :11]) * qbench.qmatmul(x, SECOND)
        return y + qbench.qmatmul_experts(x, EXPERTS, ids).cumsum(1).sum(1)


def test_one_compiled_graph_has_the_values_and_gradients_of_each_weight():
    model, x = Model(), X.clone().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for w in (FIRST, SECOND):
        found, wanted = compiled(x, IDS, w), model(x, IDS, w)
        assert torch.equal(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))
    with pytest.raises(ValueError, match="ids has 3"):
        compiled(x, IDS + 1, SECOND)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda *given: torch.export.export(*given).module()])
def test_a_trace_computes_the_products_of_new_inputs(trace):
    inputs = (X + 1, IDS.flip(0))
    assert torch.equal(trace(Model(), (X, IDS))(*inputs), Model()(*inputs))


def test_traced_weights_are_freed():
    from torch.utils.flop_counter import FlopCounterMode

    w = qbench.quantize(gaussian(11, 64), "q4_0")
    with FlopCounterMode(display=False):
        qbench.qmatmul(X, w)
    storage = weakref.ref(w._storage)
    del w
    gc.collect()
    assert storage() is None

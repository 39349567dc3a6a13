"""`compile` as users meet it: modules, batch sizes, scalars, fallback, refusals and bad calls."""

import collections
import copy
import gc
import math
import pickle

import numpy as np
import pytest
import torch
from oracle import gaussian, nmse, random_tensor
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import qbench
from qbench.runtime import compile


def randn(*shape, seed=1):
    return torch.from_numpy(gaussian(*shape, seed=seed))


def check(function, *shapes, batches=(0, 1, 7), **options):
    """Compile for a batch of four, and compare at others."""
    fast = compile(function, tuple(randn(4, *shape) for shape in shapes), **options)
    for batch in batches:
        inputs = [randn(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]
        for _ in range(2):  # the first call of a shape takes the general way, and the second the quick one
            with torch.no_grad():
                assert_close(fast(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    return fast


def steps_of(fast):
    return [line for line in fast.explain().splitlines() if line[0].isdigit()]


def test_stock_modules():
    layers = [nn.Linear(10, 50), nn.ReLU(inplace=True), nn.LayerNorm(50), nn.Dropout(), nn.Linear(50, 3)]
    check(nn.Sequential(*layers, nn.GELU(), nn.Flatten(), nn.Softmax(-1)).eval(), (2, 10))


def test_attention_with_a_mask_and_sizes_from_shape():
    mask, token = torch.ones(6, 6).triu(1).bool(), randn(1, 1, 24)

    def attend(x):
        batch, _, width = x.shape
        x = torch.cat([token.expand(batch, -1, -1), x], 1) + torch.zeros(batch, 1, width)
        q, k, v = (part.view(batch, 6, 2, 4).transpose(1, 2) for part in x.split(8, 2))
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(mask, -math.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, 6, 8) / x.shape[0]

    check(attend, (5, 24))


def test_an_example_of_one_serves_any_batch_and_weights_as_inputs_stay_whole():
    x, weight, bias = randn(4, 4), randn(4, 4, seed=2), randn(4)
    for example in (x, x[:1]):
        fast = compile(lambda x, w, b: x @ w + b, (example, weight, bias))
        assert_close(fast(randn(9, 4), weight, bias), randn(9, 4) @ weight + bias)


def test_a_branch_on_the_batch_size_is_a_condition():
    fast = check(lambda x: x * 2 if x.shape[0] > 2 else x, (3,), batches=(3, 9))
    with pytest.raises(ValueError, match="needs B > 2"):
        fast(randn(2, 3))


@pytest.mark.parametrize(
    "function", [lambda x: x.view(12), lambda x: sum(x[i] for i in range(x.shape[0])), lambda x: x * len(x)]
)
def test_a_module_that_needs_its_batch_size_keeps_it(function):
    with pytest.raises(ValueError, match="batch size is fixed because"):
        check(function, (3,), batches=(4,))(randn(5, 3))


def test_scalars_vary_and_other_arguments_keep_their_values():
    def function(x, slope, dim, mode):
        return F.leaky_relu(x, slope).sum(dim) * (1 - slope) ** 2 + (slope if mode == "add" else 0)

    x = randn(3, 5)
    fast = compile(function, (x, 0.1, 1, "add"))
    for slope in (0.1, 0.9999, -2, np.float32(0.5), math.inf):
        assert_close(
            fast(x, slope, 1, "add"), function(x, float(slope), 1, "add"), equal_nan=True, atol=0, rtol=1e-5
        )
    for arguments in [(0.1, 0, "add"), (0.1, 1, "none")]:
        with pytest.raises(ValueError, match="as in the example"):
            fast(x, *arguments)
    with pytest.raises(TypeError, match="input 1 must be a number"):
        fast(x, x, 1, "add")


def test_results_keep_their_structure_and_have_memory_of_their_own():
    pair, constant = collections.namedtuple("Pair", "a b"), randn(2)

    def function(x):
        y = x + 1
        return {
            "pair": pair(y, y),
            "views": [x, y.t(), constant],
            "mask": y > 1,
            "size": x.shape[0],
            "none": None,
        }

    fast, x = check(function, (3,)), randn(2, 3)
    result = fast(x)
    tensors = [x, constant, *result["pair"], *result["views"]]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    assert isinstance(check(lambda x: (x + 1,), (3,))(x), tuple)


def test_any_strides_and_modes():
    fast, x = compile(lambda x: x.exp() + 1, (randn(4, 6),)), randn(4, 6)
    negated = torch.complex(x, x).conj().imag
    for given in (
        x,
        randn(6, 4).t(),
        randn(4, 12)[:, ::2],
        x[:1].expand(4, 6),
        negated,
        torch._neg_view(x),
        nn.Parameter(x),
    ):
        with torch.inference_mode(), torch.device("meta"):
            found = fast(given)
        assert_close(found, given.exp() + 1)
    with torch.inference_mode():
        check(nn.Linear(3, 2), (3,))


def test_weights_are_those_at_compile_time_and_outlive_the_module():
    model = nn.Sequential(qbench.nn.QLinear(random_tensor("q4_0", 8, 32)), nn.Linear(8, 3))
    x = randn(2, 32)
    fast, wanted = compile(model, (x,)), model(x).detach()
    nn.init.zeros_(model[1].weight)
    del model
    gc.collect()
    assert_close(copy.deepcopy(fast)(x), wanted)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(fast)


def test_in_place_operators():
    def function(x):
        y = alias = x * 2
        y += 1
        y.relu_().mul_(3)
        return alias

    check(function, (3,))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((), TypeError, "expected 2 inputs, but got 0"),
        ((randn(2, 3),) * 3, TypeError, "expected 2 inputs, but got 3"),
        ((randn(2, 3), randn(2, 4)), ValueError, r"input 1 must have the shape \(B, 3\), not \(2, 4\)"),
        ((randn(2, 3), randn(5, 3)), ValueError, "where B is 2"),
        ((randn(6), randn(2, 3)), ValueError, "input 0 must have the shape"),
        ((torch.tensor(1.0), randn(2, 3)), ValueError, "input 0 must have the shape"),
        ((randn(2, 3).double(), randn(2, 3)), TypeError, "dtype torch.float32, not torch.float64"),
        ((gaussian(2, 3), randn(2, 3)), TypeError, "must be a torch tensor, not ndarray"),
        ((randn(2, 3).to("meta"), randn(2, 3)), ValueError, "on the CPU"),
        ((randn(2, 3).to_sparse(), randn(2, 3)), TypeError, "dense"),
    ],
)
def test_bad_calls(inputs, error, message):
    fast = check(torch.add, (3,), (3,), batches=(2,))
    with pytest.raises(error, match=message):
        fast(*inputs)


def write_through_a_view(x):
    y = x + 1
    y[:, 0].zero_()
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda x: x / x.max().item(), "data-dependent"),
        (lambda x: x[: int(x[0, 0])], "data-dependent"),
        (lambda x: x[x > 0], "data-dependent"),
        (lambda x: x if torch.equal(x, x) else -x, "data-dependent"),
        (lambda x: x.relu_(), "in place to an input"),
        (lambda x: torch.zeros(4, 3).add_(x), "in place to an input, a constant"),
        (write_through_a_view, "in-place change to a view"),
        (lambda x: x + torch.randn(3), "random numbers"),
        (lambda x: x + (type(x) is torch.Tensor), "does not give what the module gives"),
        (lambda x: x @ x, "fails on its example inputs"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ValueError, match=message):
        compile(function, (randn(4, 3),), fallback=True)


def test_a_module_that_updates_its_buffers_is_refused_and_left_as_it_was():
    norm = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match="running_mean"):
        compile(norm, (randn(4, 3),), fallback=True)
    assert_close(norm.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_a_module_that_keeps_its_last_result_is_left_with_a_tensor():
    class Keeper(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return self.last

    compile(keeper := Keeper(), (randn(4, 3),))
    assert_close(keeper.last, randn(4, 3) + 1)


def test_a_random_operator_in_torch_draws_anew():
    fast, x = compile(nn.Dropout(), (torch.ones(2, 100),), fallback=True), torch.ones(3, 100)
    assert fast(x).unique().tolist() == [0, 2] and not torch.equal(fast(x), fast(x))


def test_bad_examples():
    with pytest.raises(TypeError, match="must be a tuple"):
        compile(torch.relu, randn(3))
    with pytest.raises(TypeError, match="input 0 must be a torch tensor"):
        compile(torch.relu, (gaussian(3),))
    with pytest.raises(ValueError, match=r"relu with torch\.float64"):
        compile(torch.relu, (randn(3).double(),))
    with pytest.raises(ValueError, match="branches on a scalar"):
        compile(lambda x, k: x if k > 0 else -x, (randn(3), 1.0))


def assign(x):
    y = x * 2
    y[:, 1] = 0
    return y + 1


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.cumsum((x + 1).t(), 0).relu() + x.t(), "cumsum"),
        (lambda x: (x.sort(1).values * 2, x.gather(1, (x * x).sort(1).indices) + 1), "sort"),
        (lambda x: x.argmax(1) * 2, "argmax"),
        (lambda x: (x.double() / 3).float() + x, "double"),
        (lambda x: torch.isnan(x.log()) * x + (x > 0).any(1, keepdim=True), "isnan"),
        (lambda x: torch.cdist(x, x.flip(0)) + 1, "flip"),
        (
            nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.ReLU()).eval(),
            "conv1d",
        ),
        (assign, "setitem"),
    ],
)
def test_a_missing_operator_is_named_or_runs_in_torch(function, name):
    with pytest.raises(ValueError, match=f"no operator {name}.*fallback=True"):
        compile(function, (randn(4, 5),))
    assert any(
        "torch" in step and name in step
        for step in steps_of(check(function, (5,), batches=(1, 7), fallback=True))
    )


def test_a_packed_embedding_falls_back():
    model, ids = (
        nn.Sequential(qbench.nn.QEmbedding(random_tensor("q4_0", 8, 32)), nn.Tanh()),
        torch.tensor([1, 7, 0]),
    )
    fast, wanted = compile(model, (ids[:2],), fallback=True), model(ids)
    del model
    gc.collect()
    assert_close(fast(ids), wanted)


def test_a_chain_is_one_loop_unless_asked_otherwise(capsys):
    def chain(x):
        return torch.sign(x) * torch.log1p(torch.abs(x))

    (step,) = steps_of(check(chain, (9,)))
    assert step.endswith("sign, abs, log1p, mul") and step in capsys.readouterr().out
    assert len(steps_of(check(chain, (9,), fuse=False))) == 4


@pytest.mark.parametrize("fuse", [True, False])
def test_packed_layers_round_a_shared_input_once_and_give_the_same_bits(fuse):
    kinds = [("q4_0", "int8"), ("q4_k", "int8"), ("q4_0", "float"), ("q4_0", "int8")]
    layers = [
        qbench.nn.QLinear(
            random_tensor(name, 20 + 9 * seed, 256, seed), randn(20 + 9 * seed), precision=precision
        )
        for seed, (name, precision) in enumerate(kinds)
    ]
    fast = compile(lambda x: [layer(x) for layer in layers], (randn(1, 256),), fuse=fuse)
    assert ["step 0 quantized" in step for step in steps_of(fast)] == [False, False, False, fuse]
    for x in (randn(0, 256), randn(1, 256), randn(4, 256)):
        assert_close(fast(x), [layer(x) for layer in layers], rtol=0, atol=0)


def test_large_steps_are_shared_out_without_changing_a_bit():
    weight, narrow = randn(301, 203), randn(301, 30)

    def function(x):
        square = x[:, :300].reshape(-1, 10, 30)
        return (
            x @ weight.to(x.dtype),
            x @ narrow.to(x.dtype),
            square @ square.mT,
            x.flatten().tanh(),
            x.t().softmax(0),
            x.exp().sum(0),
            x @ x.t(),
        )

    x, before = randn(403, 301), qbench.get_num_threads()
    fast, results = compile(function, (x[:2],)), []
    try:
        for count in (1, 3):
            qbench.set_num_threads(count)
            results.append(fast(x))
    finally:
        qbench.set_num_threads(before)
    assert_close(results[0], results[1], rtol=0, atol=0)
    for found, exact in zip(results[0], function(x.double()), strict=True):
        assert nmse(found.numpy(), exact.numpy()) < 1e-12


def test_an_operator_that_torch_runs_may_give_a_none():
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(5, 3, 8)
    with pytest.raises(ValueError, match="no operator multi_head_attention_forward"):
        qbench.runtime.compile(layer, (x[:2],))
    torch.testing.assert_close(qbench.runtime.compile(layer, (x[:2],), fallback=True)(x), layer(x))

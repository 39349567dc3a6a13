"""Every entry of the operator table against eager torch: alone, on special values, and in random graphs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random_tensor
from torch.nn import functional as F

import qbench
from qbench._torch.products import widened_linear
from qbench.runtime._operators import OPERATORS
from qbench.runtime._reductions import WIDENED_LINEAR


def randn(*shape, seed=0):
    return torch.randn(tuple(map(int, shape)), generator=torch.Generator().manual_seed(seed))


def packed(x):
    wide = torch.cat([x.round()] * 32, -1)  # whole numbers, which both sides round to int8 alike
    return qbench.nn.QLinear(random_tensor("q4_0", 5, wide.shape[-1]), randn(5))(wide) / 100


def method(name, *args):
    return lambda x: getattr(x, name)(*args)


METHODS = "neg square reciprocal rsqrt sign round abs sqrt floor ceil trunc sin cos exp expm1 log log1p tanh"
METHODS += " erf sigmoid contiguous clone detach float positive"
ACTIVATIONS = "relu relu6 hardsigmoid hardswish silu mish selu softplus"
RELATIONS = "lt gt le ge eq ne"
UNARY = {
    **{name: method(name) for name in METHODS.split()},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    "clamp": method("clamp", -0.5, 2),
    "clamp_min": method("clamp_min", 0.25),
    "clamp_max": method("clamp_max", 0.25),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 2),
    "elu": lambda x: F.elu(x, 0.7),
    "gelu": lambda x: (
        F.gelu(x.clamp(max=1e30)) + F.gelu(x, approximate="tanh")
    ),  # torch's own vary at infinity
    "pow": lambda x: torch.stack([x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7, 5)]),
    "dropout": lambda x: F.dropout(x, training=False),
    "to": method("to", torch.float32),
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
}
BINARY = {
    "add": lambda x, y: torch.add(x, y, alpha=2),
    "sub": lambda x, y: x - y,
    "rsub": torch.rsub,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    **{name: lambda x, y, name=name: getattr(x, name)(y).float() for name in RELATIONS.split()},
    "bitwise_and": lambda x, y: ((x > 0) & (y > 0)).float(),
    "bitwise_or": lambda x, y: ((x > 0) | (y > 0)).float(),
    "bitwise_not": lambda x, y: y * ~(x > 0),
    "where": lambda x, y: torch.where(x > 0, x, y) + y.where(x < 1, x),
    "masked_fill": lambda x, y: (x + y).masked_fill(y > 0, 3),
    "type_as": lambda x, y: x.type_as(y),
    "expand_as": lambda x, y: x.expand_as(x + y),
}
# These take a tensor and one of its axes.
ALONG = {
    "sum": lambda x, d: x.sum(d),
    "mean": lambda x, d: x.mean(d, keepdim=True) + x.mean(),
    "amax": lambda x, d: x.amax(d, keepdim=True),
    "amin": lambda x, d: torch.amin(x, d),
    "max": lambda x, d: torch.max(x, x.max() - 1),
    "min": lambda x, d: torch.min(x, x.min() + 1),
    "softmax": lambda x, d: F.softmax(x, d),
    "log_softmax": lambda x, d: x.log_softmax(d),
    "rms_norm": lambda x, d: F.rms_norm(x, x.shape[-1:], randn(x.shape[-1]), 0.1),
    "layer_norm": lambda x, d: F.layer_norm(
        x, x.shape[-1:], randn(x.shape[-1]), randn(x.shape[-1], seed=1), 0.1
    ),
    "matmul": lambda x, d: x.transpose(0, d) @ x.transpose(0, d).mT,
    "mm": lambda x, d: torch.mm(x.reshape(-1, x.shape[-1]), randn(x.shape[-1], 27)),
    "bmm": lambda x, d: torch.bmm(x.reshape(x.shape[0], -1, 1), x.reshape(x.shape[0], 1, -1)[..., :9]),
    "addmm": lambda x, d: torch.addmm(
        randn(3), x.reshape(-1, x.shape[-1]), randn(x.shape[-1], 3), beta=2, alpha=3
    ),
    "linear": lambda x, d: F.linear(x, randn(9, x.shape[-1]), randn(9)),
    "qbench::linear": lambda x, d: packed(x),
    WIDENED_LINEAR: lambda x, d: widened_linear(x, randn(5, x.shape[-1]).half()),
    "view": lambda x, d: x.contiguous().view(x.shape[0], -1),
    "reshape": lambda x, d: x.reshape(-1, x.shape[-1]),
    "view_as": lambda x, d: x.transpose(0, d).contiguous().view_as(x),
    "expand": lambda x, d: x.unsqueeze(-1).expand(*x.shape, 2),
    "permute": lambda x, d: x.permute(*range(1, x.ndim), 0),
    "t": lambda x, d: x.reshape(x.shape[0], -1).t(),
    "transpose": lambda x, d: x.transpose(d, -1),
    "flatten": lambda x, d: x.flatten(d),
    "unflatten": lambda x, d: x.unflatten(d, (1, -1)),
    "squeeze": lambda x, d: x.unsqueeze(d).squeeze(d),
    "unsqueeze": lambda x, d: x.unsqueeze(d),
    "getitem": lambda x, d: x[..., None, 1::2] if d else x[1:],
    "narrow": lambda x, d: x.narrow(d, 1, x.shape[d] - 1),
    "select": lambda x, d: x.select(d, -1),
    "split": lambda x, d: x.split([1, x.shape[d] - 1], d)[1],
    "tensor_split": lambda x, d: torch.cat(x.tensor_split([1, -1, 99], -1)[::-1], -1),
    "chunk": lambda x, d: x.chunk(2, -1)[-1],
    "unbind": lambda x, d: x.unbind(-1)[-1],
    "cat": lambda x, d: torch.cat([x, x * 2, x.sum(d, keepdim=True)], d),
    "stack": lambda x, d: torch.stack([x, -x], d + 1),
    "zeros": lambda x, d: torch.cat([x, torch.zeros(x.shape)], d),
    "ones": lambda x, d: x + torch.ones(x.shape),
    "new_zeros": lambda x, d: torch.cat([x.new_zeros(x.shape), x], d),
    "new_ones": lambda x, d: x.new_ones(x.shape[d]),
}
SPECIAL = torch.tensor(
    [math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 1e-40, 3e38, -3e38, 88.7, -103, 0.5, 2.5]
)


def assert_close(found, wanted, tolerance=1e-5):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_every_operator_has_a_use_here():
    assert {*UNARY, *BINARY, *ALONG} == set(OPERATORS)


@pytest.mark.parametrize("name", UNARY)
def test_unary_on_all_magnitudes(name):
    magnitudes = torch.logspace(-30, 30, 2001)
    x = torch.cat([SPECIAL, magnitudes, -magnitudes, torch.linspace(-12, 12, 4001), SPECIAL])
    found, wanted = qbench.runtime.compile(UNARY[name], (x,))(x), UNARY[name](x)
    cancels = name in ("gelu", "hardswish", "hardsigmoid")
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=2e-6 if cancels else 1e-36, equal_nan=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary_on_special_values(name):
    x, y = SPECIAL[:, None], SPECIAL[None].clamp(-1e38, 1e38).where(SPECIAL.isfinite(), SPECIAL)
    assert_close(qbench.runtime.compile(BINARY[name], (x, y))(x, y), BINARY[name](x, y))


@pytest.mark.parametrize("name", ALONG)
def test_along_each_axis_at_other_batch_sizes(name):
    def along_all(x):
        return [ALONG[name](x, axis) for axis in range(3)]

    fast = qbench.runtime.compile(along_all, (randn(4, 3, 11),))
    for batch in (1, 4, 37):
        x = randn(batch, 3, 11, seed=batch)
        assert_close(fast(x), along_all(x), 1e-4)


@pytest.mark.parametrize("name", ["sum", "amax", "amin", "softmax", "log_softmax", "layer_norm", "linear"])
def test_special_values_stay_in_their_rows(name):
    x = randn(len(SPECIAL) - 9, 43)
    x[0, 3], x[1, 42], x[2, 20], x[3] = math.nan, math.inf, -math.inf, -math.inf
    assert_close(qbench.runtime.compile(lambda x: ALONG[name](x, 1), (x,))(x), ALONG[name](x, 1))


def test_a_long_sum_keeps_its_accuracy():
    x = torch.full((1 << 20, 3), 0.1)
    found = qbench.runtime.compile(lambda x: (x.sum(), x.mean(0)), (x,))(x)
    assert_close(found, (x.double().sum().float(), x[0]), 1e-5)


def apply(step, values):
    name, first, second, axis = step
    x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
    if name in ALONG:
        return ALONG[name](x, axis % x.ndim)
    return UNARY[name](x) if name in UNARY else BINARY[name](x, y)


@st.composite
def graphs(draw):
    """Input shapes after the batch, and steps that eager torch accepts for them."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 13, 40]), min_size=1, max_size=2))
    shapes = [shape, [draw(st.sampled_from([size, 1])) for size in shape]]
    runs = [inputs_for(shapes, batch) for batch in BATCHES]
    names = st.one_of(*(st.sampled_from(sorted(table)) for table in (UNARY, BINARY, ALONG)))
    steps = []
    for _ in range(draw(st.integers(3, 12))):
        step = (draw(names), draw(st.integers(0, 2)), draw(st.integers(0, 5)), draw(st.integers(0, 3)))
        try:
            results = [apply(step, values) for values in runs]
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        if all(0 < result.numel() < 20_000 for result in results):
            steps.append(step)
            runs = [[*values, result] for values, result in zip(runs, results, strict=True)]
    return shapes, steps


BATCHES = (5, 2, 9)


def inputs_for(shapes, batch):
    return [randn(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@settings(max_examples=40)
@given(graphs())
def test_random_graphs(graph):
    shapes, steps = graph

    def run(*inputs, disturb=lambda x: x):
        values = list(inputs)
        for step in steps:
            values.append(disturb(apply(step, values)))
        return values[-3:]

    options = [{"fuse": fuse, "optimize_memory": plan} for fuse in (True, False) for plan in (True, False)]
    variants = [
        qbench.runtime.compile(run, tuple(inputs_for(shapes, BATCHES[0])), **each) for each in options
    ]
    is_fixed = variants[0].explain().count("float32 (B") < 2
    for batch in BATCHES[:1] if is_fixed else BATCHES:
        inputs = inputs_for(shapes, batch)
        wanted, results = run(*inputs), [fast(*inputs) for fast in variants]
        for result in results[1:]:
            assert_close(result, results[0], 1e-3)
        # An element that torch itself gets otherwise after a few ulps of noise says nothing.
        noisy = [
            run(*inputs, disturb=lambda x, s=s: x * (1 + 1e-6 * randn(*x.shape, seed=s))) for s in range(4)
        ]
        for place, (found, exact) in enumerate(zip(results[0], wanted, strict=True)):
            stable = torch.stack([torch.isclose(n[place], exact, 1e-3, 1e-3, True) for n in noisy]).all(0)
            assert found.shape == exact.shape
            assert_close(found[stable], exact[stable], 1e-3)

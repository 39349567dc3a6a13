"""A graph gives eager torch's result or is refused, whatever its example hides."""

import collections
import itertools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from qbench.runtime import compile

ZEROS, ONES = torch.zeros(2, 4), torch.ones(2, 4)
CALLS = 0


@pytest.mark.parametrize(
    "is_tensor", [torch.is_tensor, lambda m: isinstance(m, torch.Tensor), lambda m: hasattr(m, "shape")]
)
def test_a_tensor_is_a_tensor(is_tensor):
    fast = compile(lambda x, m: x + m.clamp(max=100) if is_tensor(m) else x, (ONES, ZEROS))
    assert_close(fast(ONES, 500 * ONES), 101 * ONES)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x, m: x + m if type(m) is torch.Tensor else x, ZEROS),
        (lambda x, k: x + k if isinstance(k, float) else x, 0.0),
        (lambda x, k: x * k if type(k) is int else x, 1),
        (lambda x, m: x + m if isinstance(x.shape[0], int) else x, ZEROS),
    ],
)
def test_other_branches_on_a_type_are_refused(function, example):
    with pytest.raises(ValueError, match="type of a number or the exact type"):
        compile(function, (ONES, example))


def test_a_number_keeps_its_type_where_that_matters():
    fast = compile(lambda x, k: x + 7 if isinstance(k, int) else x * k, (ONES, 0.5))
    for _ in range(2):
        assert_close(fast(ONES, 3.0), 3 * ONES)
    with pytest.raises(TypeError, match="the example's type, float"):
        fast(ONES, 3)


class Stateful(nn.Module):
    def __init__(self, step, state):
        super().__init__()
        self.step, self.state = step, state

    def forward(self, x):
        y, self.state = self.step(x, self.state)
        return y


def in_a_closure():
    previous = 0.0

    def step(x):
        nonlocal previous
        y, previous = x + previous, x.mean(0)
        return y

    return step


def in_a_global(x):
    global CALLS
    CALLS += 1
    return x * 2 if CALLS > 1000 else x


def in_a_queue(x, queue):
    queue.append(x)
    return queue[0] + x, queue


STATEFUL = {
    "last input": lambda: Stateful(lambda x, last: (x + last, x.mean(0)), 0.0),
    "running peak": lambda: Stateful(
        lambda x, top: (x - top, torch.maximum(top, x.max())), torch.tensor(99.0)
    ),
    "first input": lambda: Stateful(
        lambda x, first: (x - (x if first is None else first), x if first is None else first), None
    ),
    "counter": lambda: Stateful(lambda x, count: (x * count, count + 1), 1),
    "distant threshold": lambda: Stateful(lambda x, count: (x * 2 if count > 1000 else x, count + 1), 0),
    "tensor counter": lambda: Stateful(
        lambda x, count: (x * 2 if count > 1000 else x, count.add_(1)), torch.zeros(())
    ),
    "iterator": lambda: Stateful(lambda x, counts: (x * next(counts), counts), itertools.count(1)),
    "queue": lambda: Stateful(in_a_queue, collections.deque(maxlen=3)),
    "closure": in_a_closure,
    "global": lambda: in_a_global,
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_between_calls_is_refused(kind):
    module = STATEFUL[kind]()
    with pytest.raises(ValueError, match="state between calls"):
        compile(module, (ZEROS,))
    if kind != "iterator":  # which nothing can rewind
        assert_close(module(ONES), STATEFUL[kind]()(ONES))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateful(lambda x, count: (x * 2, count + 1), 0),
        lambda: Stateful(lambda x, _: (x * 2, [x]), None),
        lambda: Stateful(lambda x, made: (x * (made := torch.rand(4) if made is None else made), made), None),
        lambda: Stateful(lambda x, made: (x + (made := x.new_ones(4) if made is None else made), made), None),
        lambda: nn.LazyLinear(3),
    ],
    ids=[
        "a count of calls",
        "the last input",
        "weights that the first call draws",
        "a cache",
        "a lazy layer",
    ],
)
def test_state_that_no_result_depends_on_is_fine(make):
    module = make()
    fast = compile(module, (ZEROS,))
    assert_close(fast(3 * ONES), module(3 * ONES))


def test_an_operator_with_a_narrow_domain():
    fast = compile(lambda p: nn.functional.binary_cross_entropy(p, p), (ONES / 2,), fallback=True)
    assert_close(fast(ONES / 4), nn.functional.binary_cross_entropy(ONES / 4, ONES / 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function: torch.jit.trace(function, ONES),
        lambda function: make_fx(function)(ONES),
        lambda function: make_fx(function, pre_dispatch=True)(ONES),
        torch.fx.symbolic_trace,
        lambda function: torch.export.export(Stateful(lambda x, _: (function(x), None), None), (ONES,)),
        lambda function: compile(function, (ONES,)),
    ],
)
def test_no_tracer_takes_a_result_for_a_constant(trace):
    fast = compile(lambda x: x * 2, (ONES,))
    fast(ONES)
    with pytest.raises((TypeError, ValueError), match="cannot be traced"):
        trace(lambda x: fast(x) + 1)


def test_dynamo_and_modes_that_only_watch_get_the_result():
    fast = compile(lambda x: x * 2, (ONES,))
    outer = torch.compile(lambda x: fast(x) + 1, backend="eager")
    assert_close([outer(ONES), outer(10 * ONES)], [3 * ONES, 21 * ONES])
    with FlopCounterMode(display=False):
        assert_close(fast(ONES), 2 * ONES)

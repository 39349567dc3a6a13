"""The memory plan, threads, and the cache of compiled code."""

import inspect
import itertools
import sys
import sysconfig
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random_tensor
from torch.testing import assert_close

import qbench
from qbench._graph.arena import Block, MemoryPlan
from qbench.runtime import compile
from qbench.suites import runtime_models
from qbench_kernels.codegen import memory, native
from qbench_kernels.graph import entry_point


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12), st.integers(0, 5)), max_size=25),
    st.lists(st.lists(st.integers(0, 1000), min_size=6, max_size=6), min_size=2, max_size=2),
    st.booleans(),
)
def test_no_two_live_blocks_share_memory_with_any_sizes(drawn, sizes, share):
    blocks, (planned, nbytes) = [Block(size, first, first + length) for size, first, length in drawn], sizes
    offsets = MemoryPlan(blocks, planned, share=share).offsets(nbytes)
    spans = [(offsets[block.buffer], offsets[block.buffer] + nbytes[block.size]) for block in blocks]
    assert all(start % 64 == 0 and stop <= offsets[-1] for start, stop in spans)
    for (a, first), (b, second) in itertools.combinations(zip(blocks, spans, strict=True), 2):
        together = set(range(a.first, a.last + 1)) & set(range(b.first, b.last + 1))
        assert not (together and min(first[1], second[1]) > max(first[0], second[0]))
    separate = sum(-(-nbytes[block.size] // 64) * 64 for block in blocks)
    assert offsets[-1] <= separate if share else offsets[-1] == separate


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 9)), max_size=20),
    st.booleans(),
    st.integers(1, 9),
)
def test_no_step_reads_a_value_that_another_has_overwritten(steps, fuse, batch):
    operators = [
        torch.add,
        torch.mul,
        lambda a, b: a.sum(1, True) * b,
        lambda a, b: torch.cat([a, b], 1)[:, 4:12],
    ]

    def function(x):
        values = [x]
        for kind, a, b in steps:
            values.append(operators[kind](values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return values[-1]

    program = compile(function, (torch.ones(2, 8),), fuse=fuse)._program
    binding, owner = program.bind(batch), {}

    def floats(node):
        if (block := binding.template.blocks.get(node)) is None:
            return ()
        return range(start := binding.offsets[block.buffer], start + binding.nbytes[block.size], 4)

    for step in program.operations:  # the write comes first, as it may within a kernel
        blocks = binding.template.blocks
        same = {node for node, _ in step.operands[1:] if blocks.get(node) is blocks.get(step.node)}
        assert all(
            owner[at] is node for node in same for at in floats(node)
        )  # but a loop in place reads first
        owner |= dict.fromkeys(floats(step.node), step.node)
        assert all(
            owner[at] is node for node, _ in step.operands[1:] if node not in same for at in floats(node)
        )


def test_a_loop_writes_over_an_operand_only_if_nothing_else_needs_it():
    def function(x):
        spent, needed, turned = x @ x, x @ x.T, x.T @ x
        return ((spent - spent.amax(1, True)) @ (needed + 1) @ needed @ (turned + turned.T)).relu()

    fast = compile(function, (x := torch.randn(8, 8),))
    blocks = fast._program.bind(8).template.blocks.values()
    assert len(blocks) - len(set(blocks)) == 1
    torch.testing.assert_close(fast(x), function(x), atol=0.1, rtol=1e-4)


def test_the_plan_shrinks_the_arena():
    inputs = (torch.randn(8, 8),) * 3
    sizes = [
        compile(runtime_models.Long(), inputs, fuse=fuse, optimize_memory=plan)._program.bind(8).arena_bytes
        for fuse, plan in [(True, True), (False, True), (False, False)]
    ]
    assert sizes == [0, 3 * 256, 9 * 256]


def test_a_call_allocates_only_its_outputs_and_they_stay_valid():
    x, y = torch.randn(2, 64, 256)
    fast = compile(lambda x: (x.softmax(1) + 1).softmax(0), (x,))
    fast(x)
    first = fast(x)
    kept = first.clone()
    tracemalloc.start()
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            second = fast(y)
            python_bytes = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert python_bytes < 2000
    assert [event.cpu_memory_usage for event in profile.events()] == [second.nbytes]
    assert torch.equal(first, kept) and not torch.equal(first, second)


@pytest.mark.parametrize("fallback", [False, True])
def test_eight_threads_get_their_own_answers(fallback):
    layer = qbench.nn.QLinear(random_tensor("q4_0", 64, 256))

    def function(x):
        y = layer(x).softmax(-1)
        return (y.cumsum(-1) if fallback else y).log1p().softmax(0) + y

    inputs = [torch.randn(1 + 3 * (index % 2), 256) for index in range(8)]
    fast, start = compile(function, (inputs[0],), fallback=fallback), threading.Barrier(8)

    def work(x):
        start.wait()
        return torch.stack([fast(x) for _ in range(200)])

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(results, function(x).expand_as(results))


def test_code_comes_from_the_disk_and_serves_every_batch(monkeypatch, tmp_path):
    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    model = runtime_models.DeepWide()

    def inputs(batch):
        return torch.randn(batch, 1, 32), torch.randn(batch, 1, 32), torch.randn(batch, 50)

    monkeypatch.setattr(native, "_addresses", {})
    compile(model, inputs(1))
    monkeypatch.setattr(native, "_addresses", {})  # as in a new process
    monkeypatch.setattr(native, "object_file", None)
    fast = compile(model, inputs(8))
    for given_inputs in map(inputs, (1, 20, 300)):
        assert_close(fast(*given_inputs), model(*given_inputs))


def test_calls_leak_no_references():
    x = torch.randn(4, 8)
    fast = compile(lambda x, k: (x.softmax(1) * k, x + 1), (x, 0.5))
    odd = type("Odd", (float,), {})(0.5)  # of a type that nothing else refers to
    watched = [x, fast(x, 0.5) and memory.arenas.arena, fast._program.bind(4), type(odd)]
    before = list(map(sys.getrefcount, watched))
    for inputs in [(x, 0.5), (x, 2), (x, odd), (torch._neg_view(x), 0.5), (torch.randn(8, 4).t(), 0.5)] * 10:
        results = fast(*inputs)
        assert_close(results, (inputs[0].softmax(1) * inputs[1], inputs[0] + 1))
        result = weakref.ref(results[0])
        del results
        assert result() is None
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    or bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="needs DLPack's exchange API and the GIL",
)
def test_usual_calls_never_reach_python(monkeypatch):
    make, handed_on = entry_point.make, []

    def watched(isa, *, otherwise, **rest):
        return make(isa, otherwise=lambda *inputs: handed_on.append(inputs[1]) or otherwise(*inputs), **rest)

    monkeypatch.setattr(entry_point, "make", watched)
    x = torch.randn(4, 8)
    fast = compile(lambda x, k: (x.softmax(1) * k, x + k), (x, 0.5))
    for k in (0.5, -1.25, 2, 3.0):
        assert_close(fast(x, k), (x.softmax(1) * k, x + k))
    assert handed_on == [0.5, 2]  # the first call makes the entry, and an int is not a float


def test_the_native_entry_point_calls_only_the_stable_abi():
    stable = pytest.importorskip("test.test_stable_abi_ctypes").SYMBOL_NAMES  # CPython's own list
    assert set(entry_point._PYTHON_API.split()) - set(stable) <= {"PyObject_Vectorcall"}  # listed from 3.12


def test_free_threaded_builds_check_their_calls_in_python(monkeypatch):
    monkeypatch.setattr(entry_point, "describer", entry_point.describer.__wrapped__)
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    x = torch.randn(4, 8)
    fast = compile(lambda x: x.softmax(1), (x,))
    assert not inspect.isbuiltin(fast.__call__)
    fast(x)
    monkeypatch.setattr(fast._program, "run", None)  # the general way
    assert_close(fast(x), x.softmax(1))


def test_the_portable_instruction_set(monkeypatch):
    monkeypatch.setenv("QBENCH_ISA", "portable")
    model = torch.nn.Sequential(torch.nn.Linear(19, 30), torch.nn.GELU(), torch.nn.LayerNorm(30))
    x = torch.randn(7, 19)
    assert_close(compile(model, (x,))(x), model(x))

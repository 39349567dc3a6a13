"""The GPU clock, the tuner's client and the qmatmul suite. Without a GPU, on a stand-in for its events."""

import contextlib
import functools
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import devices
import pytest
import torch
from devices import assert_product, inputs, needs_kernels, place, random_weights

import qbench
from qbench import bench, tune
from qbench._backends import cuda
from qbench._measure import cuda_clock, timing
from qbench.bench import sources, trial
from qbench.bench.settings import Settings
from qbench.cli import qmatmul_table
from qbench.suites import qmatmul
from qbench.suites.qmatmul_spec import MatmulSpec
from qbench_kernels.cuda import configs
from qbench_kernels.cuda.configs import Matvec


class FakeGpu:
    """Work moves its clock. A graph notes the work that it captures, and does it again when replayed."""

    def __init__(self, monkeypatch):
        self.now, self.captured, self.done = 0.0, None, []
        stream = SimpleNamespace(wait_stream=lambda _: None)
        stand_ins = {
            "Event": self._event,
            "CUDAGraph": self._graph,
            "graph": self._capture,
            "Stream": lambda: stream,
            "current_stream": lambda: stream,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "get_device_properties": lambda _: SimpleNamespace(L2_cache_size=64),
        }
        fake = SimpleNamespace(cuda=SimpleNamespace(**stand_ins), OutOfMemoryError=torch.OutOfMemoryError)
        monkeypatch.setattr(cuda_clock, "torch", fake)

    def work(self, seconds, label=None):
        if self.captured is None:
            self.now += seconds
            self.done.append(label)
        else:
            self.captured.append((seconds, label))

    def _event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: 1e3 * (end.at - event.at)
        return event

    def _graph(self):
        steps = []
        return SimpleNamespace(steps=steps, replay=lambda: [self.work(*step) for step in steps])

    @contextlib.contextmanager
    def _capture(self, graph, stream):
        self.captured = graph.steps
        try:
            yield
        finally:
            self.captured = None


@pytest.fixture
def fake(monkeypatch):
    return FakeGpu(monkeypatch)


def test_a_graph_leaves_out_launches_and_takes_every_copy_in_turn(fake):
    copies = iter(range(10**6))

    def call():
        fake.now += 0 if fake.captured is not None else 11e-6  # the launch
        fake.work(5e-6, next(copies) % 7)

    for graphs, expected in ((False, 16e-6), (True, 5e-6)):
        found = timing.measure(
            {"a": cuda_clock.sampler(call, "cuda", turns=7, graph=graphs)}, rounds=3, calls=10
        )
        assert found["a"].samples == pytest.approx([expected] * 3)
    last = fake.done[-200:]
    assert all((after - before) % 7 == 1 for before, after in itertools.pairwise(last))


def test_a_call_that_cannot_be_captured(fake):
    def call():
        if fake.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(ValueError, match="cannot be captured in a CUDA graph: operation not permitted"):
        cuda_clock.sampler(call, "cuda")


@needs_kernels
def test_the_tuner_picks_the_fastest_right_kernel(fake, monkeypatch, tmp_path):
    from qbench_kernels.cuda import fused

    costs, used, prepare = {Matvec(1): 9e-4, Matvec(2): 5e-4, Matvec(4): 4e-4}, [], fused.prepare

    def timed(matrix, problem, config, x, bias, y):
        used.append(config)
        fake.work(costs[config])
        if config != Matvec(4) and fake.captured is None:  # the quickest leaves its output unwritten
            prepare(matrix, problem, config)(x, bias, y)

    monkeypatch.setenv("QBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "prepare", lambda *choice: functools.partial(timed, *choice))
    monkeypatch.setattr(configs, "candidates", lambda _: list(costs)[1:])
    on_cpu, x = random_weights("q4_0", 4, 32), inputs(1, 32, dtype=torch.float16)
    w = place(on_cpu, "fused")
    qbench.qmatmul(x, w)
    assert used == [Matvec(1)]
    with tune.enabled():
        qbench.qmatmul(x, w)
    (winner,) = tune.winners()
    assert (winner.device, winner.name) == (devices.gpu().name, repr(Matvec(2)))
    assert winner.seconds[winner.name] == pytest.approx(5e-4) and list(winner.skipped) == [repr(Matvec(4))]

    used.clear()
    assert_product(qbench.qmatmul(x, place(on_cpu, "fused")), x, on_cpu)
    assert used == [Matvec(2)]


@pytest.mark.parametrize("is_right", [True, False])
def test_the_suite_checks_and_then_times(is_right, fake, monkeypatch):
    multiply = cuda.CudaStorage.multiply

    def timed(*arguments):
        fake.now += 2e-3 * (fake.captured is None)  # the launch
        fake.work(1e-3)
        return multiply(*arguments) * (1 if is_right else 1.01)

    monkeypatch.setattr(qbench.QTensor, "to", lambda w, _: place(w, "plain"))
    monkeypatch.setattr(cuda.CudaStorage, "multiply", timed)
    monkeypatch.setattr(trial, "missing_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    spec = MatmulSpec([(64, 64)], ["q4_0", "q8_0"], [1, 3], [1], device="cuda")
    cases = list(qmatmul.run(spec, Settings(iterations=2)))
    assert [ours.name for ours, _, _ in cases] == [
        f"qmatmul/{name}/64x64/batch:{batch}/qbench_cuda/cuda"
        for name in spec.formats
        for batch in spec.batches
    ]
    for ours, _, dense in cases:
        assert ours.failed != is_right and dense.counters["nmse"] < 1e-5 and dense.parameters["cold"]
        assert ours.timing.median == pytest.approx(1e-3) if is_right else "wrong output" in ours.message
        assert 0 < dense.counters["loud_nmse"] < 1e-3 and ("loud_nmse" in ours.counters) == is_right
    assert cases[-1][1].message == "has no q8_0"
    if is_right:  # only a call outside a graph pays for its launch
        assert cases[0][0].counters["eager_seconds"] == pytest.approx(3e-3)
        header, _, _, ours, *_ = qmatmul_table.render([cases[0][:1]], {}, "").splitlines()
        assert "eager" in header.split() and ours.split()[2] == "1.00" and "3.00" in ours.split()


def test_the_model_benchmark_checks_logits_and_times_each_cache(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "path", [*sys.path])
    gpu = sources.execute(Path(__file__).parents[2] / "benchmarks" / "gpu.py")
    gpu.RANDOM_LLAMA = dict(zip(gpu.RANDOM_LLAMA, (64, 64, 1, 2, 1, 32), strict=True))
    (small,) = sources.with_parameters([gpu.generate], {"tokens": ["2"], "device": [devices.DEVICE.type]})
    found = bench.run(small, iterations=1)
    assert [(each.message, each.work) for each in found] == [("", {"tokens": 2})] * 4

    monkeypatch.setattr(
        qbench.nn.QLinear, "forward", lambda self, x: x.new_ones(*x.shape[:-1], self.out_features)
    )
    found = bench.run(small, iterations=1)
    assert ["disagrees with float16" in each.message for each in found] == [False, True] * 2

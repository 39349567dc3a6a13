"""What is built on first use, when eight threads get there together, or a fork comes in between."""

import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import assert_qmatmul, gaussian, random_tensor
from tiny_models import IDS, float_model, write

import qbench
from qbench.nn import QLinear, load_gguf
from qbench_kernels import locks
from qbench_kernels.cpu.panels import Panels

THREADS = 8
X = gaussian(2, 256)


def together(work):
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda _: (start.wait(), work())[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def repacks(monkeypatch):
    """Lists the repacks, and makes each last until every thread has had time to start its own."""
    done, build = [], Panels.filled

    def slowly(*arguments):
        done.append(arguments)
        time.sleep(0.02)
        return build(*arguments)

    monkeypatch.setattr(Panels, "filled", slowly)
    return done


def test_a_fresh_weight_is_repacked_once(repacks):
    w = random_tensor("q4_0", 64, 256)
    together(lambda: assert_qmatmul(X, w))
    assert len(repacks) == 1


def test_graphs_over_a_fresh_weight(repacks):
    x, layer = torch.from_numpy(X), QLinear(random_tensor("q4_0", 64, 256))
    graphs = together(lambda: qbench.runtime.compile(layer, (x,)))
    assert len(repacks) == 1
    wanted = assert_qmatmul(X, layer.weight)
    assert all(np.array_equal(graph(x), wanted) for graph in graphs)


def test_a_fresh_graph_at_a_new_batch_size():
    model = torch.nn.Sequential(QLinear(random_tensor("q4_0", 64, 256)), torch.nn.Linear(64, 9))
    x = torch.from_numpy(gaussian(11, 256))
    graph = qbench.runtime.compile(model, (x[:2],))
    for found in together(lambda: graph(x)):
        torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_fresh_model_generates(tmp_path, repacks, model_type):
    exact = float_model(model_type)
    model = load_gguf(write(tmp_path / "m.gguf", exact), precision="float")
    wanted = exact.generate(IDS, max_new_tokens=6)
    assert all(
        torch.equal(found, wanted) for found in together(lambda: model.generate(IDS, max_new_tokens=6))
    )
    assert len(repacks) == len({arguments[-1].__self__ for arguments in repacks})


def test_once_builds_one_object():
    make = locks.once(lambda: time.sleep(0.02) or object())
    assert len(set(together(make))) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_and_a_pickle_in_the_middle_of_a_repack(monkeypatch):
    w, begun, go_on = random_tensor("q4_0", 64, 256), threading.Event(), threading.Event()
    build, parent = Panels.filled, os.getpid()

    def pausing(*arguments):
        if os.getpid() == parent and not begun.is_set():
            begun.set()
            go_on.wait()
        return build(*arguments)

    monkeypatch.setattr(Panels, "filled", pausing)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(qbench.qmatmul, X, w)
        begun.wait()
        try:
            wanted = assert_qmatmul(X, pickle.loads(pickle.dumps(w)))
            if not (child := os.fork()):
                threading.Timer(60, os._exit, [2]).start()
                os._exit(not np.array_equal(qbench.qmatmul(X, w), wanted))
            assert os.waitpid(child, 0)[1] == 0
        finally:
            go_on.set()
        assert np.array_equal(first.result(), wanted)

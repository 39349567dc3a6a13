import os
import pickle
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tests never touch the user's caches or results. Their own cache stays, so that a second run is quick.
os.environ["QBENCH_CACHE_DIR"] = str(Path(__file__).parents[1] / ".test_cache")
_RESULTS = tempfile.TemporaryDirectory(prefix="qbench-results-", ignore_cleanup_errors=True)
os.environ["QBENCH_RESULTS_DIR"] = _RESULTS.name
os.environ.pop("QBENCH_ISA", None)
os.environ["QBENCH_TUNE"] = "0"  # or the kernels under test would depend on a race
# Test processes share the cores, where threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Triton reads these when it is first imported. `make gpu` turns its interpreter off.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["TRITON_CACHE_DIR"] = str(Path(os.environ["QBENCH_CACHE_DIR"]) / "triton")

# A shell starts background jobs with Ctrl-C ignored, and some tests interrupt a command.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    _RESULTS.cleanup()


@pytest.fixture
def steps(monkeypatch):
    """For each native step that has run, the number of tokens of each of its sequences."""
    from qbench._decoding.runner import Runner  # only now is the environment set

    seen, step = [], Runner.step

    def noted(self, feeds, logits):
        seen.append(tuple(len(feed.ids) for feed in feeds))
        return step(self, feeds, logits)

    monkeypatch.setattr(Runner, "step", noted)
    return seen


@pytest.fixture(autouse=True)
def capture_in_this_process(monkeypatch):
    """A process for each capture would import torch each time. Tests that are about that undo this."""

    def capture(*given):
        from qbench.nn._gguf import capture

        return pickle.loads(pickle.dumps(capture.capture_file(*given)))

    monkeypatch.setattr("qbench._capturing._capture_apart", capture)

import pytest

from qbench import bench
from qbench.suites import runtime


@pytest.mark.parametrize("benchmark", runtime.SUITES["runtime"], ids=lambda benchmark: benchmark.name)
def test_the_suite_runs_and_its_implementations_agree(benchmark, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # torch.compile would take most of a minute
    monkeypatch.setattr(benchmark, "configs", benchmark.configs[:1])
    entries = bench.run(benchmark, iterations=1)
    assert len(entries) >= 2
    assert [
        entry.message for entry in entries if not entry.timing and "torch.compile" not in entry.name
    ] == []

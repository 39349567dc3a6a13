import pytest

from qbench.tune import _cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test has its own winners, and all share the compiled kernels."""
    monkeypatch.setattr(_cache, "_folder", lambda: tmp_path / "tuning")
    _cache.forget_choices()
    yield tmp_path / "tuning"
    _cache.forget_choices()

import pytest

from qbench.nn._native import kv_cache


@pytest.fixture
def copies(monkeypatch):
    """An "in" for each cache that the step has copied, and an "out" for each layer that it has filled."""
    seen, rows_of, fill_layer = [], kv_cache.rows_of, kv_cache.fill_layer
    monkeypatch.setattr(kv_cache, "rows_of", lambda *given: seen.append("in") or rows_of(*given))
    monkeypatch.setattr(kv_cache, "fill_layer", lambda *given: seen.append("out") or fill_layer(*given))
    return seen

import pytest

from qbench.runtime._decoder import Decoder


@pytest.fixture
def steps(monkeypatch):
    """The (sequences, length) of each native step that has run."""
    shapes, run = [], Decoder.run
    monkeypatch.setattr(
        Decoder, "run", lambda self, ids, *rest: shapes.append(ids.shape) or run(self, ids, *rest)
    )
    return shapes

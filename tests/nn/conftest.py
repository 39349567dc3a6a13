import pytest

from qbench.runtime._decoder import Decoder


@pytest.fixture
def steps(monkeypatch):
    """The (sequences, length) of each native step that has run."""
    shapes, run = [], Decoder.run
    monkeypatch.setattr(
        Decoder,
        "run",
        lambda self, tokens, *rest: shapes.append(tokens.ids.shape) or run(self, tokens, *rest),
    )
    return shapes

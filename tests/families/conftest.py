import functools
import os

import pytest
from family_models import WITH_MADE_UP, family_model, save_checkpoint
from gguf_samples import run
from tiny_models import float_model, write

from qbench import _families
from qbench.nn import load_tokenizer

# The proof has tests of its own. With this variable set, it also follows each conversion of the others.
QUICK = [] if os.environ.get("QBENCH_TEST_PROOFS") else ["--no-proof"]


@pytest.fixture
def convert(tmp_path):
    def converted(folder, *options):
        status, _, error = run(
            "quantize", folder, path := tmp_path / "out.gguf", "--format=f32", *QUICK, *options
        )
        if status:
            raise ValueError(error)
        return path

    return converted


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """By name and format: the float model, and our converter's file."""

    @functools.cache
    def made(name, format="f32"):
        folder = save_checkpoint(model := family_model(name), tmp_path_factory.mktemp("family"))
        status, _, error = run("quantize", folder, folder / "model.gguf", f"--format={format}", *QUICK)
        assert not status, error
        return model, folder / "model.gguf"

    return made


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """A float model of the family in more/made_up.py, which is now known, and its checkpoint."""
    monkeypatch.setattr(_families, "__path__", WITH_MADE_UP)
    monkeypatch.setattr(_families, "known", _families.known.__wrapped__)
    exact, folder = float_model("arcee"), tmp_path / "checkpoint"
    exact.save_pretrained(folder)
    load_tokenizer(write(tmp_path / "vocabulary.gguf", float_model("llama"))).save_pretrained(folder)
    return exact, folder

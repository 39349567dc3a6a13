import functools

import pytest
from family_models import family_model, save_checkpoint
from gguf_samples import run


@pytest.fixture
def convert(tmp_path):
    def converted(folder, *options):
        status, _, error = run("quantize", folder, path := tmp_path / "out.gguf", "--format=f32", *options)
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
        status, _, error = run("quantize", folder, folder / "model.gguf", f"--format={format}")
        assert not status, error
        return model, folder / "model.gguf"

    return made

import sys

import pytest
from family_models import family_model, save_checkpoint
from gguf_samples import run as command

import qbench
from qbench import cli
from qbench.bench import roofline


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def run_command(line, *more):
        with pytest.raises(SystemExit) as stop:
            cli.main([*line.split(), *map(str, more)])
        return stop.value.code, *capsys.readouterr()

    threads = qbench.get_num_threads()
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(sys.modules)
    yield run_command
    # A user's files end with a real command's process.
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
            str(tmp_path.resolve())
        ):
            del sys.modules[name]
    qbench.set_num_threads(threads)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("mixtral", "bert"):
        checkpoint = save_checkpoint(family_model(name), folder / name)
        assert not command("quantize", checkpoint, folder / f"{name}.gguf", "--format=q8_0")[0]
    return folder


@pytest.fixture
def limits(monkeypatch):
    def pretend(rate):
        monkeypatch.setattr(roofline.PeakMeter, "take", lambda *_: roofline.Roofline(rate, rate, rate))

    pretend(1e15)
    return pretend

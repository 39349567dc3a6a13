import pytest

import qbench
from qbench import cli
from qbench.bench import roofline


@pytest.fixture
def run(capsys):
    def run_command(line, *more):
        with pytest.raises(SystemExit) as stop:
            cli.main([*line.split(), *map(str, more)])
        return stop.value.code, *capsys.readouterr()

    threads = qbench.get_num_threads()
    yield run_command
    qbench.set_num_threads(threads)


@pytest.fixture
def limits(monkeypatch):
    def pretend(rate):
        monkeypatch.setattr(roofline.Probes, "take", lambda _: roofline.Roofline(rate, rate, rate))

    pretend(1e15)
    return pretend

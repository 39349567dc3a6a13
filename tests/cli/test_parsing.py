import re

import pytest
import typer

from qbench import cli

COMMANDS = typer.main.get_command(cli._app).commands


def test_the_help_groups_every_command_with_qmatmul_first(run):
    listing = run("--help")[1].partition("\nKernels:\n")[2]
    names = re.findall(r"^  (\w+)  ", listing, re.MULTILINE)
    assert (names[0], sorted(names)) == ("qmatmul", sorted(COMMANDS))
    assert re.findall(r"^(\w.*):$", listing, re.MULTILINE) == ["Models", "Benchmarks", "Results"]


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_drops_an_option_that_is_given_twice(run, name):
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.multiple and not option.is_flag:
            status, out, err = run(f"{name} {option.opts[0]}=secret {option.opts[-1]} 2")
            assert (status, out) == (2, "")
            assert err == f"Error: {'/'.join(option.opts)} takes one value, and was given different ones\n"


def test_an_option_may_repeat_its_value_and_a_list_may_grow(run, tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path))
    assert run("history --limit 1 --limit=1")[0] == 0
    assert len(run("list quantize --short --short --set format=q4_0 --set format=q8_0")[1].splitlines()) == 2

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
def test_no_command_drops_an_option_in_silence(run, name):
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.multiple and not option.is_flag:
            status, _, err = run(f"{name} {option.opts[0]}=first {option.opts[-1]} 2 --help")
            what = "the earlier value" if option.name in ("token", "upload") else "'first'"
            warning = f"{'/'.join(option.opts)} takes one value, so the last counts and {what} is dropped"
            assert (status, err) == (0, f"Warning: {warning}\n")


def test_the_last_value_counts_and_a_list_grows(run, tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_RESULTS_DIR", str(tmp_path))
    assert [run(f"history --limit {a} --limit {b}")[0] for a, b in ((-1, 1), (1, -1))] == [0, 2]
    assert run("history --limit 1 --limit=1")[2] == ""
    _, out, err = run("list quantize --short --short --set format=q4_0 --set format=q8_0")
    assert (len(out.splitlines()), err) == (2, "")

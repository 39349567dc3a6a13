"""Each tensor's type in each mix is llama-quantize's: as stored, and live if that is on the path.

Run as a script, with tests/ on Python's path, this file writes llama_quantize_types.json anew.
"""

import itertools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gguf_skeletons import SKELETONS, skeleton, summary

import qbench
from qbench._families import mixes
from qbench._quantizer import pipeline

STORED = Path(__file__).with_name("llama_quantize_types.json")
LISTED_MIX = re.compile(r"^ *(\d+) +or +(\w+) *: (?!alias)", re.MULTILINE)
# A tensor's name, its type, and its new type if it gets one.
PLANNED = re.compile(r"\] (\S+) +- \[.*\], type = +(\w+), .*?(?:\((\w+)\))?$", re.MULTILINE)


def stored_choices(build):
    return {case: types for case, types in json.loads(STORED.read_text()).items() if case.split()[0] == build}


def llama_quantize(*arguments):
    command = ["llama-quantize", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def save_imatrix(path, tensors):
    entries = {}
    for name, tensor in tensors.items():
        experts = int(np.prod(tensor.shape[:-2]))
        entries[f"{name}.in_sum2"] = np.ones((experts, tensor.shape[-1]), np.float32)
        entries[f"{name}.counts"] = np.ones((experts, 1), np.float32)
    metadata = {"imatrix.datasets": ["ones"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    qbench.save_gguf(path, entries, {"general.type": "imatrix", **metadata})


def live_choices(build, folder):
    """It also checks the number of each mix, and which of them need importance."""
    source, imatrix, (tensors, metadata) = folder / "source.gguf", folder / "imatrix.gguf", skeleton(build)
    qbench.save_gguf(source, tensors, metadata)
    save_imatrix(imatrix, tensors)
    file_types = {name.lower(): int(number) for number, name in LISTED_MIX.findall(llama_quantize())}
    shared, found = [mix for mix in mixes.MIXES.values() if mix.name in file_types], {}
    for mix, guided in itertools.product(shared, (False, True)):
        assert mix.file_type == file_types[mix.name]
        log = llama_quantize("--dry-run", *["--imatrix", imatrix] * guided, source, mix.name)
        if "no tensor type fallback is defined" in log:  # it has no type for these rows
            continue
        types = {name: (new or old).lower() for name, old, new in PLANNED.findall(log)}
        assert types.keys() == tensors.keys(), log
        if not guided and mix.base in types.values():
            assert ("will require an imatrix" in log) == mix.needs_importance, mix.name
        found[f"{build} {mix.name}" + " imatrix" * guided] = summary(types)
    return found


@pytest.mark.parametrize("build", SKELETONS)
def test_every_mix_chooses_as_llama_quantize_does(build, tmp_path):
    qbench.save_gguf(tmp_path / "model.gguf", *skeleton(build))
    source, expected, found = pipeline.open_source(str(tmp_path / "model.gguf")), stored_choices(build), {}
    for case in expected:
        _, mix, *guided = case.split()
        imatrix = {"token_embd.weight": np.ones(1)} if guided else None
        steps = pipeline.choose_types(source, mixes.MIXES[mix], imatrix=imatrix)
        found[case] = summary({step.source.name: step.type.name for step in steps})
    assert len(found) > 40
    assert found == expected


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize")
@pytest.mark.parametrize("build", SKELETONS)
def test_the_stored_choices_are_llama_quantizes(build, tmp_path):
    assert live_choices(build, tmp_path) == stored_choices(build)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        choices = dict(item for build in SKELETONS for item in live_choices(build, Path(scratch)).items())
    STORED.write_text(json.dumps(choices, indent=0) + "\n")

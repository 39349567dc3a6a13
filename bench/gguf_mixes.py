"""Check each tensor's type in each mix against llama-quantize's dry run, on models of several builds.

python bench/gguf_mixes.py --llama-bin FOLDER [--save tests/gguf_files/llama_quantize_types.json]
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import qbench
from qbench._families import mixes
from qbench._quantizer import pipeline
from qbench._quantizer.imatrix import read_imatrix

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gguf_skeletons import SKELETONS, skeleton, summary

_LISTED_MIX = re.compile(r"^ *(\d+) +or +(\w+) *: (?!alias)", re.MULTILINE)
# A tensor's name, its type, and its new type if it gets one.
_PLANNED = re.compile(r"\] (\S+) +- \[.*\], type = +(\w+), .*?(?:\((\w+)\))?$", re.MULTILINE)


def save_imatrix(path: Path, tensors: dict[str, np.ndarray]) -> None:
    entries = {}
    for name, tensor in tensors.items():
        experts = int(np.prod(tensor.shape[:-2]))
        entries[f"{name}.in_sum2"] = np.ones((experts, tensor.shape[-1]), np.float32)
        entries[f"{name}.counts"] = np.ones((experts, 1), np.float32)
    metadata = {"imatrix.datasets": ["ones"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    qbench.save_gguf(path, entries, {"general.type": "imatrix", **metadata})


def printed_by(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def shared_mixes(program: Path) -> list[mixes.Mix]:
    file_types = {name.lower(): int(number) for number, name in _LISTED_MIX.findall(printed_by(program))}
    print("llama-quantize lacks", ", ".join(name for name in mixes.MIXES if name not in file_types))
    shared = [mix for mix in mixes.MIXES.values() if mix.name in file_types]
    assert all(mix.file_type == file_types[mix.name] for mix in shared)
    return shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-quantize")
    parser.add_argument("--save", type=Path, help="keep llama-quantize's choices for the tests")
    arguments = parser.parse_args()
    program = arguments.llama_bin / "llama-quantize"
    shared, expected, compared, differing = shared_mixes(program), {}, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        source, imatrix = Path(folder, "source.gguf"), Path(folder, "imatrix.gguf")
        for build in SKELETONS:
            tensors, metadata = skeleton(build)
            qbench.save_gguf(source, tensors, metadata)
            save_imatrix(imatrix, tensors)
            opened, importance = pipeline.open_source(str(source)), read_imatrix(imatrix)
            for mix, guided in itertools.product(shared, (False, True)):
                case = f"{build} {mix.name}" + " imatrix" * guided
                log = printed_by(
                    program, "--dry-run", *["--imatrix", str(imatrix)] * guided, source, mix.name
                )
                if "no tensor type fallback is defined" in log:
                    print(f"{case}: llama-quantize has no type for these rows")
                    continue
                theirs = {name: (new or old).lower() for name, old, new in _PLANNED.findall(log)}
                assert theirs.keys() == tensors.keys(), log
                if not guided and mix.base in theirs.values():
                    assert ("will require an imatrix" in log) == mix.needs_importance, case
                steps = pipeline.choose_types(opened, mix, imatrix=importance if guided else None)
                wrong = [step for step in steps if step.type.name != theirs[step.source.name]]
                for step in wrong[:3]:
                    print(f"{case} {step.source.name}: {step.type.name}, not {theirs[step.source.name]}")
                compared, differing = compared + len(steps), differing + len(wrong)
                expected[case] = summary(theirs)
    print(f"{differing} of {compared:,} tensors differ, in {len(expected)} runs of llama-quantize.")
    if arguments.save:
        arguments.save.write_text(json.dumps(expected, indent=0) + "\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()

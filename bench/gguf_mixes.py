"""Check each tensor's type in each mix against llama-quantize, on models of several builds.

python bench/gguf_mixes.py --llama-bin FOLDER [--save tests/gguf_files/llama_quantize_types.json]
"""

from __future__ import annotations

import argparse
import itertools
import json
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

MIXES = [name for name in mixes.MIXES if name != "mxfp4"]  # llama-quantize has only mxfp4_moe


def save_imatrix(path: Path, tensors: dict[str, np.ndarray]) -> None:
    entries = {}
    for name, tensor in tensors.items():
        experts = int(np.prod(tensor.shape[:-2]))
        entries[f"{name}.in_sum2"] = np.ones((experts, tensor.shape[-1]), np.float32)
        entries[f"{name}.counts"] = np.ones((experts, 1), np.float32)
    metadata = {"imatrix.datasets": ["ones"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    qbench.save_gguf(path, entries, {"general.type": "imatrix", **metadata})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-quantize")
    parser.add_argument("--save", type=Path, help="keep llama-quantize's choices for the tests")
    arguments = parser.parse_args()
    expected, runs, compared, differing = {}, 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        source, out, imatrix = (Path(folder, name) for name in ("source.gguf", "out.gguf", "imatrix.gguf"))
        for build in SKELETONS:
            tensors, metadata = skeleton(build)
            qbench.save_gguf(source, tensors, metadata)
            save_imatrix(imatrix, tensors)
            for mix, guided in itertools.product(MIXES, (False, True)):
                if mix == "q2_k_s" and not guided:  # llama-quantize refuses that
                    continue
                options = ["--imatrix", str(imatrix)] * guided
                command = [arguments.llama_bin / "llama-quantize", *options, source, out, mix, "1"]
                subprocess.run(command, capture_output=True, check=True)
                with qbench.open_gguf(out) as file:
                    theirs = {name: info.type.name for name, info in file.tensors.infos.items() if info.type}
                    assert file.metadata["general.file_type"] == mixes.MIXES[mix].file_type
                importance = read_imatrix(imatrix) if guided else None
                steps = pipeline.plan(pipeline.open_source(str(source)), mixes.MIXES[mix], imatrix=importance)
                wrong = [step for step in steps if step.type.name != theirs[step.source.name]]
                for step in wrong[:3]:
                    name = step.source.name
                    print(f"{build} {mix} {options[:1]} {name}: {step.type.name}, not {theirs[name]}")
                runs, compared, differing = runs + 1, compared + len(steps), differing + len(wrong)
                expected[f"{build} {mix}" + " imatrix" * guided] = summary(theirs)
    print(f"{differing} of {compared:,} tensors differ, in {runs} runs of llama-quantize.")
    if arguments.save:
        arguments.save.write_text(json.dumps(expected, indent=0) + "\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()

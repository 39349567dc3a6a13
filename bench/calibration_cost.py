"""Time `qbench quantize --calibrate`, and take its peak memory. Further options go to that command.

python bench/calibration_cost.py MODEL --work FOLDER [--layers 4] [--format q4_0] [--text FILE]
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from qbench._families.mixes import MIXES
from qbench._quantizer import pipeline
from qbench_kernels import host


def first_layers(model: str, count: int, path: Path) -> Path:
    source = pipeline.open_source(model)
    key = f"{source.metadata['general.architecture']}.block_count"
    dropped = tuple(f"blk.{layer}." for layer in range(count, source.metadata[key]))
    source = replace(source, tensors=[each for each in source.tensors if not each.name.startswith(dropped)])
    steps = pipeline.choose_types(source, MIXES["f16"])
    pipeline.write_gguf(path, steps, source.metadata | {key: count}, lambda _: None)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        model = arguments.model
        if arguments.layers:
            model = first_layers(model, arguments.layers, Path(folder, "first.gguf"))
        command = ["qbench", "quantize", model, Path(folder, "out.gguf"), "--calibrate", *options]
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{host.cpu_model()} ({host.cpu_name()}): {time.perf_counter() - start:.0f} s, "
        f"of which {usage.ru_stime:.0f} CPU-s in the system; peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()

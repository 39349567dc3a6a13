"""What the proof adds to `qbench quantize`: seconds, and the peak of resident memory.

python bench/proof_cost.py HuggingFaceTB/SmolLM2-135M-Instruct [--format q4_k_m]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import qbench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--format", default="q4_k_m")
    arguments, marks = parser.parse_args(), [time.perf_counter()]

    def mark(stage: str) -> None:
        marks.append(time.perf_counter())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB
        print(f"{stage}: {marks[-1] - marks[-2]:.1f} s, with a peak so far of {peak:.2f} GiB")

    with tempfile.TemporaryDirectory() as folder:
        report = qbench.quantize_model(
            arguments.model,
            Path(folder, "out.gguf"),
            format=arguments.format,
            progress=lambda line: line.startswith("comparing") and mark("Converting"),
        )
        mark("Proving")
    print(*report.notes, sep="\n")


if __name__ == "__main__":
    main()

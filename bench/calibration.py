"""Compare calibrated files with llama-quantize's, which get an importance matrix from the same tokens.

python bench/calibration.py MODEL --work FOLDER --llama-bin FOLDER [--mixes q4_0,q4_k_m] [--sizes q4_k_m]

llama-cpp-python scores every file against the F16 model, on a text of another kind. Files and scores stay in
the work folder, so pass --remake once qbench has changed.
"""

from __future__ import annotations

import argparse
import hashlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import divergence
import llama_cpp
import numpy as np
import torch
from divergence import CALIBRATION_CONTEXT, CALIBRATION_WINDOWS, mean_text, print_row, ratio_text
from gguf_perplexity import load, log_probabilities

from qbench._evaluate.models import use_threads
from qbench._quantizer.pipeline import open_source
from qbench._quantizer.text import calibration_windows, consecutive_chunks
from qbench.cli.options import parse_list
from qbench.nn import load_tokenizer

QBENCH = (sys.executable, "-m", "qbench")
OUT = object()  # stands for the file that a command writes


def made(path: Path, command: Sequence[object], *, again: bool = False) -> Path:
    """llama.cpp's programs write in place, so a file gets its name only once it is whole."""
    if again or not path.exists():
        partial, log = path.with_suffix(".partial.gguf"), path.with_suffix(".log")
        print(f"Making {path}", file=sys.stderr, flush=True)
        with log.open("w") as file:
            words = [str(partial if word is OUT else word) for word in command]
            if subprocess.run(words, stdout=file, stderr=file).returncode:
                raise SystemExit(f"{' '.join(words)} failed; see {log}")
        partial.replace(path)
    return path


def sampled_ids(source: Path) -> torch.Tensor:
    """What `--calibrate` samples, with windows to spare, as the text drops special tokens."""
    tokens = (CALIBRATION_WINDOWS + 4) * CALIBRATION_CONTEXT
    options = {"tokens": tokens, "context": CALIBRATION_CONTEXT, "seed": 0, "folder": source.parent}
    return calibration_windows(open_source(str(source)), None, progress=lambda _: None, **options)


def check_same_tokens(source: Path, text: Path) -> None:
    ours = consecutive_chunks(open_source(str(source)), text, context=CALIBRATION_CONTEXT).numpy()
    ids = llama_cpp.Llama(str(source), vocab_only=True, verbose=False).tokenize(text.read_bytes())
    theirs = np.reshape(ids[: len(ids) - len(ids) % CALIBRATION_CONTEXT], (-1, CALIBRATION_CONTEXT))
    # Both put a BOS in each window's first place, if the model has one.
    if len(ours) != CALIBRATION_WINDOWS or not np.array_equal(ours[:, 1:], theirs[:, 1:]):
        raise SystemExit(
            f"qbench and llama.cpp do not cut {text} into the same {CALIBRATION_WINDOWS} windows"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="what `qbench quantize` takes")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-quantize")
    parser.add_argument("--imatrix-by", choices=("llama.cpp", "qbench"), default="llama.cpp")
    parser.add_argument("--mixes", default="q4_0")
    parser.add_argument("--sizes", default="", help="mixes at whose size to run --size too")
    parser.add_argument("--files", type=Path, nargs="+", default=[], help="to compare with the first mix")
    parser.add_argument("--remake", action="store_true", help="calibrate again")
    divergence.add_options(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    use_threads(threads := arguments.threads)
    home = divergence.model_folder(arguments.work, arguments.model)
    source = made(home / "f16.gguf", [*QBENCH, "quantize", arguments.model, OUT, "--format", "f16"])
    tokenizer = load_tokenizer(source)

    whole = arguments.text
    if arguments.sampled:
        whole = divergence.sampled_text(tokenizer, home, lambda: sampled_ids(source))
    content = divergence.calibration_text(tokenizer, whole).encode()
    (folder := home / f"text-{divergence.digest(content)}").mkdir(exist_ok=True)
    if not (text := folder / "calibration.txt").exists():
        text.write_bytes(content)
    check_same_tokens(source, text)
    llama_imatrix = [arguments.llama_bin / "llama-imatrix", "-m", source, "-f", text, "-o", OUT, "--no-ppl"]
    imatrix = made(
        folder / f"imatrix-{arguments.imatrix_by}.gguf",
        [*llama_imatrix, "-c", CALIBRATION_CONTEXT, "-t", threads]
        if arguments.imatrix_by == "llama.cpp"
        else [*QBENCH, "imatrix", source, OUT, "--text", text],
    )

    windows = divergence.scored_windows(tokenizer, arguments.score_text, arguments.windows)
    judge = divergence.Judge(home, windows, lambda: log_probabilities(load(source, threads), windows))

    def report(label: str, path: Path, *rivals: np.ndarray) -> np.ndarray:
        with path.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        found = judge.divergences(name, lambda: log_probabilities(load(path, threads), windows))
        ratios = [*(ratio_text(found, rival) for rival in rivals), "", ""][:2]
        print_row(label, f"{path.stat().st_size:,}", mean_text(found), *ratios)
        return found

    def calibrated(name: str, *options: object) -> Path:
        command = [*QBENCH, "quantize", source, OUT, "--calibrate", "--threads", threads, *options]
        return made(folder / f"qbench-{name}.gguf", command, again=arguments.remake)

    print(f"{arguments.model}. {judge.caption}\n")
    print_row("File", "Bytes", "KL", "Over llama-quantize's", "Over the calibrated mix's")
    print_row("---", *["--:"] * 4)
    sizes = parse_list(arguments.sizes)
    for index, mix in enumerate(parse_list([arguments.mixes, *sizes])):
        command = [arguments.llama_bin / "llama-quantize", "--imatrix", imatrix, source, OUT, mix, threads]
        theirs = made(folder / f"llama-quantize-{mix}-{imatrix.stem}.gguf", command)
        baseline = report(f"{mix}, llama-quantize", theirs)
        for path in () if index else arguments.files:
            report(path.name, path, baseline)
        if arguments.baseline_only:
            continue
        ours = calibrated(mix, "--format", mix, "--text", text)
        found = report(f"{mix}, --calibrate", ours, baseline)
        if mix in sizes:
            budget = min(path.stat().st_size for path in (ours, theirs))
            sized = calibrated(f"size-{budget}", "--size", budget, "--text", text)
            report(f"--size of {mix}", sized, baseline, found)


if __name__ == "__main__":
    main()

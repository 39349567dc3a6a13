"""What the calibration benchmarks share: their two texts, and KL divergences that are computed only once."""

from __future__ import annotations

import argparse
import hashlib
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from gguf_perplexity import CONTEXT, SKIPPED

from qbench._calibration.chunks import chunks_of, read_text
from qbench_kernels.files import atomic_write

CALIBRATION_WINDOWS, CALIBRATION_CONTEXT = 32, 512  # as `qbench quantize --calibrate` takes by default
LICENCES = ("Apache-2.0", "Artistic", "CC0-1.0", "GFDL-1.3", "GPL-3", "MPL-2.0")  # one version of each

# For each window, the log-probabilities of its tokens past the first SKIPPED + 1.
Predictions = Callable[[], Iterable[np.ndarray]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps what is computed")
    texts = parser.add_mutually_exclusive_group()
    texts.add_argument("--text", type=Path, help="to calibrate on; default: Python's manual, from pydoc")
    texts.add_argument("--sampled", action="store_true", help="calibrate on the model's own text")
    parser.add_argument("--score-text", type=Path, help="default: licences from /usr/share/common-licenses")
    parser.add_argument("--windows", type=int, default=40, help=f"to score, of {CONTEXT} tokens each")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--baseline-only", action="store_true")


def model_folder(work: Path, model: str) -> Path:
    (folder := work / f"{Path(model).name}-{digest(model.encode())}").mkdir(parents=True, exist_ok=True)
    return folder


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]


def spread(tokenizer: Any, text: str, count: int, length: int) -> torch.Tensor:
    chunks = chunks_of(tokenizer, text, length, None)
    if len(chunks) < count:
        raise SystemExit(f"a text has {chunks.numel():,} tokens, and {count * length:,} are needed")
    return chunks[torch.arange(count) * len(chunks) // count]


def sampled_text(tokenizer: Any, folder: Path, sample: Callable[[], torch.Tensor]) -> Path:
    """The sampled ids as a file, which every tool can take. It is kept, since sampling takes minutes."""
    if not (path := folder / "sampled.txt").exists():
        text = "\n".join(tokenizer.batch_decode(sample(), skip_special_tokens=True))
        with atomic_write(path) as file:
            file.write(text.encode())
    return path


def calibration_text(tokenizer: Any, path: Path | None) -> str:
    """Passages from all over the text. They fill the windows and no further one, so no tool has a choice."""
    text = read_text(path) if path else "\n".join(dict.fromkeys(topics.values()))
    passages = spread(tokenizer, text, CALIBRATION_WINDOWS + 1, CALIBRATION_CONTEXT)
    joined = "".join(tokenizer.batch_decode(passages, skip_special_tokens=True))
    ids = tokenizer.encode(joined, verbose=False)[: CALIBRATION_WINDOWS * CALIBRATION_CONTEXT + 64]
    return tokenizer.decode(ids, skip_special_tokens=True)


def scored_windows(tokenizer: Any, path: Path | None, count: int) -> np.ndarray:
    if path:
        return spread(tokenizer, read_text(path), count, CONTEXT).numpy()
    text = "\n\n".join(read_text(Path("/usr/share/common-licenses", name)) for name in LICENCES)
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))  # prose, without its layout
    return spread(tokenizer, "\n".join(paragraphs), count, CONTEXT).numpy()


class Judge:
    """Keeps the float model's predictions, and each result by a name that the caller gives it."""

    def __init__(self, folder: Path, windows: np.ndarray, base: Predictions) -> None:
        self._folder = folder / f"scores-{digest(windows.tobytes())}"
        self._folder.mkdir(exist_ok=True)
        if not (path := self._folder / "base.f32").exists():
            with atomic_write(path) as file:
                for predicted in base():
                    file.write(predicted.astype(np.float32).tobytes())
        self._base = np.memmap(path, np.float32, "c").reshape(len(windows), CONTEXT - SKIPPED - 1, -1)

    @property
    def caption(self) -> str:
        count, length, _ = self._base.shape
        return f"KL divergence over {count * length:,} tokens, with standard errors over {count} windows."

    def divergences(self, name: str | None, predictions: Predictions) -> np.ndarray:
        """The mean of each window. Without a name, it is not kept."""
        path = self._folder / f"{name}.npy"
        if name and path.exists():
            return np.load(path)
        means = []
        for predicted, stored in zip(predictions(), self._base, strict=True):
            exact = torch.from_numpy(stored)
            means.append(float((exact - torch.from_numpy(predicted)).mul_(exact.exp()).sum(1).mean()))
        if name:
            with atomic_write(path) as file:
                np.save(file, means)
        return np.array(means)


def mean_text(windows: np.ndarray) -> str:
    """The error is by windows, since the tokens of one are correlated."""
    return f"{windows.mean():.4f} ± {windows.std(ddof=1) / math.sqrt(len(windows)):.4f}"


def ratio_text(windows: np.ndarray, baseline: np.ndarray) -> str:
    """The error is paired, by the delta method: a window that is hard for one is hard for the other."""
    ratio = windows.mean() / baseline.mean()
    error = (windows - ratio * baseline).std(ddof=1) / math.sqrt(len(windows)) / baseline.mean()
    return f"{ratio:.3f} ± {error:.3f}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)

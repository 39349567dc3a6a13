"""The calibration text as token ids: cut from a file, or written by the model itself."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from qbench import _families
from qbench._calibration.chunks import chunks_of, read_text
from qbench._errors import blaming
from qbench._families.mixes import MIXES
from qbench._families.parts import EMBEDDING
from qbench._families.pooled import CLASSIFIER
from qbench._families.settings import MetadataKeys
from qbench._quantizer import pipeline
from qbench._quantizer.sampling import sample_windows
from qbench._quantizer.source import Source
from qbench.nn._gguf.load import load_gguf
from qbench.nn._gguf.tokenizer import tokenizer_from

_MOST_WEIGHTS_AT_8_BITS = 3e9


def calibration_windows(
    source: Source,
    text: Path | None,
    *,
    tokens: int,
    context: int,
    seed: int,
    folder: Path,
    progress: Callable[[str], object],
) -> torch.Tensor:
    """At most `tokens` ids, as (windows, length). Without a text, the run's own `folder` holds a file."""
    length = _length(source, min(context, tokens))
    count = tokens // length
    if text is None:
        return _sampled(source, (count, length), seed, folder, progress)
    chunks = consecutive_chunks(source, text, context=length)
    if len(chunks) <= count:
        return chunks
    return chunks[(2 * torch.arange(count) + 1) * len(chunks) // (2 * count)]  # the middles of equal parts


def consecutive_chunks(source: Source, text: Path, *, context: int, most: int | None = None) -> torch.Tensor:
    """The whole text or its first `most` chunks, as llama-imatrix cuts it. A shorter text is one chunk."""
    content, tokenizer = read_text(text), _tokenizer(source)
    with blaming(str(text)):
        chunks = chunks_of(tokenizer, content, _length(source, context), most)
    rows = [tensor.shape[0] for tensor in source.tensors if tensor.name == f"{EMBEDDING}.weight"]
    if rows and chunks.max() >= rows[0]:
        raise ValueError(f"{text} has the token {int(chunks.max())}, which the model's embedding lacks")
    if _families.of_file(source.metadata).is_embedder and tokenizer.add_eos_token:
        chunks[:, -1] = tokenizer.encode("")[-1]  # it never sees a text without its closing token
    return chunks


def _length(source: Source, wanted: int) -> int:
    if wanted < 1:
        raise ValueError(f"a window of calibration text needs at least one token, not {wanted}")
    with blaming("cannot run the model"):
        keys = MetadataKeys(source.metadata, _families.of_file(source.metadata).architecture)
        return min(wanted, keys.size("context_length", wanted))


def _tokenizer(source: Source) -> Any:
    return tokenizer_from(source.metadata, source.files[0])


def _sampled(
    source: Source, shape: tuple[int, int], seed: int, folder: Path, progress: Callable[[str], object]
) -> torch.Tensor:
    """From a plainly rounded copy, since the floats may not fit in memory."""
    ranks = any(tensor.name == f"{CLASSIFIER}.weight" for tensor in source.tensors)
    if ranks or _families.of_file(source.metadata).is_embedder:
        raise ValueError("an embedding model cannot write its own calibration text; give one with --text")
    tokenizer, weights = _tokenizer(source), sum(math.prod(tensor.shape) for tensor in source.tensors)
    mix = MIXES["q8_0" if weights <= _MOST_WEIGHTS_AT_8_BITS else "q4_0"]
    progress(f"writing a {mix.name} copy to sample text from")
    path, steps = folder / "copy.gguf", pipeline.choose_types(source, mix, requantize=True)
    pipeline.write_gguf(path, steps, pipeline.output_metadata(source, mix, None), lambda _: None)
    try:
        return sample_windows(load_gguf(path, fuse=False), tokenizer, shape, seed, progress)
    finally:
        gc.collect()  # a captured model has cycles, which hold its weights and the file's map
        with contextlib.suppress(PermissionError):  # on Windows, while a traceback holds the model
            path.unlink()

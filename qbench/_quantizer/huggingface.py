"""A Hugging Face model as a Source, without torch and without loading it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qbench import _families
from qbench._errors import blaming, import_for_models
from qbench._families import checkpoint, configs
from qbench._families.settings import ConfigKeys
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.source import Source
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.gguf import _spec
from qbench.gguf._lazy import LazyTensor, by_first_axis
from qbench.gguf._sniff import guess_kind

_BYTES = _spec.Plain("u8", -1, "uint8")
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}


def from_huggingface(source: str, pre_tokenizer: str | None = None) -> Source:
    folder = ModelFolder(source)
    whole = folder.read_json("config.json")
    with blaming(f"config.json of {source}"):
        family, given = _families.of_checkpoint(whole)
        packing = ConfigKeys(whole).object("quantization_config")
        if packing and (packing.get("quant_method") != "mxfp4" or not family.interleaves_experts):
            raise ValueError(
                "the model is quantized already (it has a quantization_config); use its float original"
            )
    if family.is_embedder:
        given |= _pooling(folder)
    with blaming(f"config.json of {source}"):
        config = configs.from_checkpoint(family, given)
    metadata = configs.metadata(family, config)
    metadata |= tokenizer_metadata(folder, config["vocab_size"], pre_tokenizer)
    files = folder.weight_files()
    stored = {tensor.name: tensor for path in files for tensor in _stored_tensors(path)}
    with blaming(source):
        tensors = checkpoint.tensors_for_file(family, config, _with_mxfp4(stored))
    tensors[:0] = checkpoint.tables_for_file(family, config)
    return Source(metadata, tensors, list(filter(Path.is_file, folder.path.glob("*.json"))) + files)


def _pooling(folder: ModelFolder) -> dict[str, Any]:
    """As sentence-transformers saves it: each step after the model has a folder with its number and kind."""
    for step in sorted(folder.path.glob("[0-9]*_*/config.json")):
        if not step.parent.name.endswith(("_Pooling", "_Normalize", "_Transformer")):
            raise ValueError(f"GGUF's embedders only pool, and {folder.name} has the step {step.parent.name}")
    found = {}
    for step in folder.path.glob("[0-9]*_Pooling"):
        found = folder.read_json(f"{step.name}/config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in found.items() if "_mode_" in key and on]
    modes = found.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags]
    modes = modes if isinstance(modes, list) else [modes]
    return {"pooling": " and ".join(map(str, modes))} if modes else {}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = import_for_models("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            start = raw.read(256)
        cause = f"it may be truncated ({error})" if start[8:9] == b"{" else guess_kind(start)
        raise ValueError(f"{path} is not a valid safetensors file: {cause}") from None


def _stored_tensors(path: Path) -> list[LazyTensor]:
    found = []
    with _opened(path) as file:
        for key in file.offset_keys():
            part = file.get_slice(key)
            dtype, shape = part.get_dtype().lower(), tuple(part.get_shape())
            # A type that GGUF lacks keeps its name, for the error if the tensor is needed.
            kind = _spec.PLAIN.get(dtype) or _spec.Plain(dtype, _BYTES.type_id, _BYTES.dtype_name)
            found.append(
                LazyTensor(key, kind, shape, by_first_axis(shape, functools.partial(_read, path, key)))
            )
    return found


def _read(path: Path, key: str, some: slice) -> np.ndarray:
    # Opened anew each time, since an open file keeps every page that has been read.
    with _opened(path) as file:
        return file.get_tensor(key) if some == slice(None) else file.get_slice(key)[some]


def _with_mxfp4(stored: dict[str, LazyTensor]) -> list[LazyTensor]:
    """gpt-oss is published with the codes and the scales of its experts as two tensors."""
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks")]:
        codes, scales = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales", None)
        if not scales or len(scales.shape) != 3 or codes.shape != (*scales.shape, 16):
            raise ValueError(f"{codes.name!r} has no scales of its shape")
        if not codes.type == scales.type == _BYTES:
            raise ValueError(f"{codes.name!r} and its scales must be u8")
        shape = (*scales.shape[:2], 32 * scales.shape[2])
        read = functools.partial(_mxfp4_rows, codes, scales)
        stored[name] = LazyTensor(name, _spec.TYPES_BY_NAME["mxfp4"], shape, read)
    return list(stored.values())


def _mxfp4_rows(codes: LazyTensor, scales: LazyTensor, rows: slice) -> np.ndarray:
    """A checkpoint's byte has two neighbours, and GGUF's has two weights that are half a block apart."""
    blocks = scales.shape[-1]
    pairs = codes.read(slice(rows.start * blocks, rows.stop * blocks))
    halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 2, 16)
    packed = np.concatenate([scales.read(rows).reshape(-1, 1), halves[:, 0] | halves[:, 1] << 4], 1)
    return packed.reshape(rows.stop - rows.start, -1)

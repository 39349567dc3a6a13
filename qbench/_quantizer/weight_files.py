"""The tensors in a checkpoint's files, which stay there until some of their rows are read.

Only the libraries' view of a file is used to find them. The rows come by plain reads, since a mapped file
keeps every page that has been read, and kills the process if it shrinks.
"""

from __future__ import annotations

import functools
import json
import math
import pickle
import struct
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np

from qbench._errors import import_for_models
from qbench.gguf import _spec
from qbench.gguf._lazy import LazyTensor, by_first_axis
from qbench.gguf._sniff import guess_kind

# Those that GGUF lacks have no number.
BYTES = _spec.Plain("u8", -1, "uint8")
EXPONENTS = _spec.Plain("f8_e8m0", -1, "float8_e8m0fnu")
FP8 = (_spec.Plain("f8_e4m3", -1, "float8_e4m3fn"), _spec.Plain("f8_e5m2", -1, "float8_e5m2"))
_TYPES = {
    name: kind
    for kind in (*_spec.PLAIN.values(), BYTES, EXPONENTS, *FP8)
    for name in (kind.name, kind.dtype_name)
}
_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header, with the lengths of the name and padding after it


def stored_tensors(path: Path) -> list[LazyTensor]:
    return _in_safetensors(path) if path.suffix == ".safetensors" else _in_pickle(path)


def is_from_mlx(path: Path) -> bool:
    return (
        path.suffix == ".safetensors" and (_header(path)[0].get("__metadata__") or {}).get("format") == "mlx"
    )


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's, and where its data starts."""
    safetensors = import_for_models("safetensors")
    with path.open("rb") as file:
        start = file.read(256)
        try:
            with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
                file.seek(8)
                return json.loads(file.read(int.from_bytes(start[:8], "little"))), file.tell()
        except safetensors.SafetensorError as error:
            cause = f"it may be truncated ({error})" if start[8:9] == b"{" else guess_kind(start)
            raise ValueError(f"{path} is not a valid safetensors file: {cause}") from None


def _in_safetensors(path: Path) -> list[LazyTensor]:
    (header, start), found = _header(path), []
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape = tuple(entry["shape"])
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        read = functools.partial(_bytes_in_file, path, start + entry["data_offsets"][0])
        found.append(_tensor(name, entry["dtype"].lower(), shape, strides, read))
    return found


def _in_pickle(path: Path) -> list[LazyTensor]:
    import torch

    from qbench._torch.private import offset_in_checkpoint

    starts = _starts_in_zip(path)
    state = _unpickled(path, "meta") if starts else {}
    if not starts or not starts.issuperset(map(offset_in_checkpoint, state.values())):
        state = _unpickled(path, "cpu")  # from before torch 1.6, or zipped again: torch reads it only whole
    found = []
    for name, tensor in state.items():
        first = tensor.storage_offset() * tensor.element_size()
        if tensor.is_meta:
            read = functools.partial(_bytes_in_file, path, offset_in_checkpoint(tensor) + first)
        else:
            whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            read = functools.partial(_bytes_in_memory, whole[first:])
        kind = str(tensor.dtype).removeprefix("torch.")
        found.append(_tensor(name, kind, tuple(tensor.shape), tensor.stride(), read))
    return found


def _starts_in_zip(path: Path) -> set[int]:
    """Where the data of each entry begins. Empty unless it is an archive with no compression."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile:
        return set()
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        return set()
    return {
        at + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(_bytes_in_file(path, at, 0, _ZIP_ENTRY.size).tobytes()))
        for at in (entry.header_offset for entry in entries)
    }


def _unpickled(path: Path, device: str) -> dict[str, Any]:
    import torch

    with path.open("rb") as file:
        start = file.read(256)
    if not start.startswith((b"PK", b"\x80")):
        raise ValueError(f"{path} is not a PyTorch checkpoint: {guess_kind(start)}")
    try:
        with warnings.catch_warnings(action="ignore"):  # about pickle's protocol
            state = torch.load(path, device, weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} holds more than tensors, and qbench runs no code from a checkpoint"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is not a valid PyTorch checkpoint: it may be truncated ({cause})") from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(each, torch.Tensor) and each.layout is torch.strided
        for name, each in state.items()
    ):
        raise ValueError(f"{path} is no state_dict, with a dense tensor for each name")
    return state


def _bytes_in_file(path: Path, start: int, offset: int, count: int) -> np.ndarray:
    if len(data := np.fromfile(path, np.uint8, count, offset=start + offset)) < count:
        raise ValueError(f"{path} is truncated")
    return data


def _bytes_in_memory(data: np.ndarray, offset: int, count: int) -> np.ndarray:
    return data[offset : offset + count].copy()


def _tensor(
    name: str,
    type_name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    read_bytes: Callable[[int, int], np.ndarray],
) -> LazyTensor:
    """`strides` count elements. An unknown type keeps its name, for the error if the tensor is needed."""
    kind = _TYPES.get(type_name) or _spec.Plain(type_name, BYTES.type_id, BYTES.dtype_name)

    def read(some: slice) -> np.ndarray:
        steps = [stride * kind.dtype.itemsize for stride in strides or (1,)]
        wanted = range(shape[0] if shape else 1)[some]
        sizes = (len(wanted), *shape[1:])
        if not all(sizes):
            return np.empty(sizes, kind.dtype)
        span = kind.dtype.itemsize + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
        data = read_bytes(wanted.start * steps[0], span)
        return np.ascontiguousarray(np.ndarray(sizes, kind.dtype, data, strides=steps))

    return LazyTensor(name, kind, shape, by_first_axis(shape, read))

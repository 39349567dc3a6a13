"""llama-imatrix's files, in GGUF or the older binary form: how strongly each input of a layer is driven."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qbench._errors import blaming
from qbench.gguf import _spec
from qbench.gguf._mapped import FileMap
from qbench.gguf._reader import open_gguf
from qbench.gguf._sniff import guess_kind
from qbench.gguf._writer import save_gguf

_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass
class InputSums:
    """For each expert of a tensor, or for its one matrix: each column's sum of squares, and the tokens."""

    squares: np.ndarray
    counts: np.ndarray

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> InputSums:
        matrices = math.prod(shape[:-2])
        return cls(np.zeros((matrices, shape[-1])), np.zeros(matrices, np.int64))


def write_imatrix(
    path: Path, sums: Mapping[str, InputSums], dataset: str, chunks: int, chunk_size: int
) -> None:
    tensors = {}
    for name, each in sorted(sums.items()):
        if not (each.squares <= np.finfo(np.float32).max).all():
            raise ValueError(f"the inputs of {name!r} are not finite, so the model's weights may be damaged")
        for suffix, values in ((_SUMS, each.squares), (_COUNTS, each.counts[:, None])):
            # ggml leaves out a leading dimension of 1.
            tensors[name + suffix] = (values[0] if len(values) == 1 else values).astype(np.float32)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": chunks,
        "imatrix.chunk_size": chunk_size,
    }
    save_gguf(path, tensors, metadata)


def read_imatrix(path: Path) -> dict[str, np.ndarray]:
    """By tensor name, a value for each column of each expert, flat. Only ratios in one expert count."""
    if not path.exists():
        raise ValueError(f"there is no importance matrix {path}")
    with blaming(str(path)):
        file = FileMap.open(path)
    tensors = open_gguf(path).tensors if file[:4] == _spec.MAGIC else None
    with blaming(str(path)):
        if tensors is None:
            entries = _older_entries(file)
        else:
            # The ".counts" beside these only scale each expert's sums.
            entries = {name.removesuffix(_SUMS): tensors[name] for name in tensors if name.endswith(_SUMS)}
        if not entries:
            raise ValueError(f"this is no importance matrix: it has no tensors named *{_SUMS}")
        for name, values in entries.items():
            if not isinstance(values, np.ndarray) or not (np.isfinite(values) & (values >= 0)).all():
                raise ValueError(f"the importance of {name!r} must be finite floats that are not negative")
    return {name: values.reshape(-1) for name, values in entries.items()}


def _older_entries(file: FileMap) -> dict[str, np.ndarray]:
    """A count, and then for each entry its name, its number of calls, and its float32 values."""
    count, name_size = (int.from_bytes(file[at : at + 4], "little") for at in (0, 4))
    if not (0 < count <= _spec.MAX_ENTRIES and 0 < name_size <= _spec.MAX_NAME_BYTES):
        raise ValueError(f"this is no importance matrix: {guess_kind(file[:256])}")
    file.seek(4)
    entries: dict[str, np.ndarray] = {}

    def take(size: int) -> bytes:
        if file.tell() + size > len(file):
            raise ValueError(f"the importance matrix is truncated, in entry {len(entries) + 1} of {count}")
        return file.read(size)

    def integer() -> int:
        return int.from_bytes(take(4), "little")

    for _ in range(count):
        name = take(integer()).decode("utf-8", _spec.TEXT_ERRORS)
        integer()
        entries[name] = np.frombuffer(take(4 * integer()), "<f4")
    return entries

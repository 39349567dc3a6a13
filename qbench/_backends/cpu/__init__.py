"""The CPU backend: kernels that are generated for this machine, on NumPy arrays and torch tensors."""

from __future__ import annotations

from qbench._backends.cpu.storage import CpuStorage
from qbench._backends.storage import Storage


def checked_device(name: str) -> str:
    return "cpu"


def place(source: Storage, device: str) -> CpuStorage:
    if isinstance(source, CpuStorage):
        return source
    return CpuStorage(source.format, source.rows, source.cols, source.raw(slice(0, source.rows)))

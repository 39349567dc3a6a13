"""The CUDA backend: fused Triton kernels where they can run, and plain torch where they cannot."""

from __future__ import annotations

import functools
import importlib
import re

import torch

from qbench._backends.cuda.storage import CudaStorage
from qbench._backends.cuda.trust import warn_of_plain_torch
from qbench._backends.storage import Storage
from qbench._measure import machine
from qbench_kernels.cuda.configs import Gpu

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = 75


def checked_device(name: str) -> str:
    if not torch.cuda.is_available():
        cause = "it needs an NVIDIA GPU, and this machine has none"
        if found := machine.gpus():
            cause = f"this machine has a GPU ({found[0]}), but this build of torch cannot use it"
        raise ValueError(f"cannot use the device {name!r}: {cause}")
    _, _, number = name.partition(":")
    index, count = int(number) if number else torch.cuda.current_device(), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"cannot use the device {name!r}: the last GPU is cuda:{count - 1}")
    return f"cuda:{index}"


def place(source: Storage, device: str) -> Storage:
    if source.device == device:
        return source
    return CudaStorage.build(source, torch.device(device), _fused_gpu(torch.device(device)))


@functools.cache
def _fused_gpu(device: torch.device) -> Gpu | None:
    found = torch.cuda.get_device_properties(device)
    gpu = Gpu(found.name, 10 * found.major + found.minor, found.multi_processor_count)
    if obstacle := _obstacle(gpu):
        warn_of_plain_torch(obstacle)
        return None
    return gpu


def _obstacle(gpu: Gpu) -> str:
    """Why the fused kernels cannot run; empty if they can."""
    if torch.version.hip or gpu.capability < _OLDEST_CAPABILITY:
        return "the fused kernels need an NVIDIA GPU of compute capability 7.5 or later"
    advice = 'run pip install ".[cuda]" in qbench\'s source folder'
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return f"Triton is not installed; {advice}"
    if tuple(map(int, re.findall("[0-9]+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; {advice}"
    try:
        triton.runtime.driver.active.get_current_target()  # it builds a C module, if it finds a compiler
    except Exception as error:
        return f"Triton cannot start ({error})"
    return ""

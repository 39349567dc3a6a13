"""Telling NumPy arrays from torch tensors, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_FLOAT_NAMES = "float32, float16, bfloat16 or float64"
_FLOAT_TYPES = (np.float32, np.float16, np.float64)
_FLOAT32 = np.dtype(np.float32)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_torch_dtype(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.dtype)


def check_memory(tensor: Any, name: str) -> None:
    """Refuse a tensor that reaches past its storage, as it does once FSDP or an offloader has freed that."""
    reach = tensor.nbytes
    if reach and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        reach = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    if offset := tensor.storage_offset():
        reach += reach and offset * tensor.itemsize
    if reach > tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed or cut short, so it has no values")
    if reach and not tensor.data_ptr() and not tensor.is_meta:
        raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own; pass a plain tensor")


def check_floats(value: Any, name: str) -> bool:
    """Refuse anything but a dense array or tensor of a supported float type; say whether it is a tensor."""
    if type(value) is np.ndarray and value.dtype is _FLOAT32:
        return False
    torch: Any = sys.modules.get("torch")
    if is_tensor := torch is not None and isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        is_float = value.dtype is torch.float32 or value.dtype in (
            torch.float16,
            torch.bfloat16,
            torch.float64,
        )
    elif isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0)")
        is_float = value.dtype.type in _FLOAT_TYPES or value.dtype.name == "bfloat16"
    else:
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(value).__name__}")
    if not is_float:
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, not {value.dtype}")
    return is_tensor


def as_numpy(value: Any, name: str = "a tensor") -> np.ndarray:
    """The values as a NumPy array, in the same memory if they are on the CPU."""
    if not is_torch(value):
        return np.asarray(value)
    if value.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    check_memory(value, name)
    torch = sys.modules["torch"]
    if value.dtype is torch.bfloat16:
        import ml_dtypes  # only here, since it can take longer to import than all the rest

        return value.detach().resolve_neg().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return value.numpy(force=True)

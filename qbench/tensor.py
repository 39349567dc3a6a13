"""QTensor, an immutable array of quantized weights, and `quantize`, which makes one from floats."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from qbench import _arrays, _backends, formats
from qbench._backends.cpu import CpuStorage
from qbench._backends.meta import MetaStorage
from qbench._backends.storage import Rows, Storage
from qbench._errors import BadIndexError
from qbench._tensorlike import Device, TensorLike
from qbench_kernels.encode import encode
from qbench_kernels.formats.format import Format

_PICKLE_VERSION = 1


class QTensor(TensorLike):
    """Weights of shape (..., rows, cols) in a GGML block format. Use `quantize` or `from_bytes`."""

    __slots__ = ("__weakref__", "_dtype", "_shape", "_storage")
    _shape: tuple[int, ...]
    _storage: Storage

    def __init__(self) -> None:
        raise TypeError("make a QTensor with qbench.quantize or QTensor.from_bytes")

    @classmethod
    def _wrap(cls, storage: Storage, shape: tuple[int, ...]) -> QTensor:
        tensor = object.__new__(cls)
        tensor._storage, tensor._shape, tensor._dtype = storage, shape, None
        return tensor

    @classmethod
    def _adopt(cls, raw: np.ndarray, fmt: Format, shape: tuple[int, ...]) -> QTensor:
        """Around GGUF bytes that nobody else will write to."""
        rows, cols = math.prod(shape[:-1]), shape[-1]
        return cls._wrap(CpuStorage(fmt, rows, cols, raw.reshape(rows, fmt.row_bytes(cols))), shape)

    @classmethod
    def from_bytes(cls, raw: Any, format: str, shape: Sequence[int]) -> QTensor:
        """A copy of GGUF block bytes (bytes, or a uint8 array) that hold weights of this shape."""
        shape = _checked_shape(shape)
        fmt, rows, cols = formats._resolve(format, shape[-1]), math.prod(shape[:-1]), shape[-1]
        data, needed = _as_bytes(raw), rows * fmt.row_bytes(cols)
        if data.size != needed:
            raise ValueError(f"{fmt.name} weights of shape {shape} take {needed} bytes, not {data.size}")
        return cls._adopt(data.copy(), fmt, shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> str:
        return self._storage.format.name

    @property
    def device(self) -> str:
        return Device(self._storage.device)

    @property
    def nbytes(self) -> int:
        """The size in a GGUF file."""
        return self._storage.rows * self._storage.format.row_bytes(self._storage.cols)

    def to_bytes(self) -> bytes:
        """The GGUF block bytes."""
        return self._storage.raw(slice(0, self._storage.rows)).tobytes()

    def dequantize(self) -> Any:
        """The weights as float32: a NumPy array, or from a GPU a torch tensor on it."""
        return self._storage.dequantize(slice(0, self._storage.rows)).reshape(self._shape)

    def to(self, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Any:
        """These weights, still packed, on "cpu", "cuda" or "cuda:N", given by name or as a torch.device.

        With a torch dtype, the result is a float tensor.
        """
        if dtype is not None or _arrays.is_torch(device) or _arrays.is_torch_dtype(device):
            floats = self._wrap(self._storage, self._shape).clone()
            return floats.to(device) if dtype is None else floats.to(device, dtype)
        moved = _backends.move(self._storage, device)
        return self if moved is self._storage else self._like(moved, self._shape)

    def _like(self, storage: Storage, shape: tuple[int, ...]) -> QTensor:
        tensor = self._wrap(storage, shape)
        tensor._dtype = self._dtype
        return tensor

    def element_size(self) -> float:
        """The bytes for each weight, on average."""
        return self._storage.format.block_bytes / self._storage.format.block_size

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: Any) -> QTensor:
        """Index the leading dimensions as NumPy does. Columns stay whole."""
        chosen = _chosen_rows(self._shape, index)
        flat = chosen.reshape(-1)
        rows: Rows = flat
        if len(flat) and (np.diff(flat) == 1).all():
            rows = slice(int(flat[0]), int(flat[-1]) + 1)
        return self._like(self._storage.select(rows), (*chosen.shape, self._shape[-1]))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a QTensor is not an array: multiply with qbench.qmatmul, or call its dequantize()")

    def __repr__(self) -> str:
        return f"QTensor(shape={self.shape}, format={self.format!r}, device={self.device!r})"

    def __copy__(self) -> QTensor:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> QTensor:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "format": self.format,
            "shape": self.shape,
            "raw": self.to_bytes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(
                f"this QTensor was saved in version {state['version']}, which needs a newer qbench"
            )
        loaded = self.from_bytes(state["raw"], state["format"], state["shape"])
        self._storage, self._shape, self._dtype = loaded._storage, loaded._shape, None


def quantize(weights: Any, format: str, *, importance: Any = None, hessian: Any = None) -> QTensor:
    """Encode float weights of shape (..., rows, cols), from NumPy or torch, and leave them on their device.

    `importance` gives each column's share of the error to minimize, as llama.cpp's importance matrix does.
    `hessian` is xᵀx for typical inputs x, (cols, cols). It does better, by minimizing the error in x @ W.T.
    """
    _arrays.check_floats(weights, "weights")
    shape = tuple(weights.shape)
    if len(shape) < 2:
        raise ValueError(f"weights must have the shape (..., rows, cols), not {shape}")
    fmt, rows, cols = formats._resolve(format, shape[-1]), math.prod(shape[:-1]), shape[-1]
    if importance is not None and hessian is not None:
        raise ValueError("give either importance or hessian: the Hessian's diagonal is the importance")
    if importance is not None:
        importance = _checked_importance(importance, cols)
    matrix = _arrays.as_numpy(weights, "weights").reshape(rows, cols)
    raw = encode(fmt, matrix, importance) if hessian is None else _encode_under(fmt, matrix, hessian)
    packed = QTensor._adopt(raw, fmt, shape)
    return packed.to(weights.device) if getattr(weights, "is_cuda", False) else packed


def placeholder(format: str, *shape: int) -> QTensor:
    """Weights on the meta device."""
    rows, cols = math.prod(shape[:-1]), shape[-1]
    return QTensor._wrap(MetaStorage(formats._resolve(format, cols), rows, cols), shape)


def _encode_under(fmt: Format, matrix: np.ndarray, hessian: Any) -> np.ndarray:
    from qbench_kernels.feedback import encode_with_feedback  # SciPy is slow to import
    from qbench_kernels.hessian import Hessian

    raw, shortfall = encode_with_feedback(fmt, matrix, Hessian(_checked_hessian(hessian, matrix.shape[1])))
    if shortfall:
        warnings.warn(f"the weights are {shortfall}", stacklevel=3)
    return raw


def _checked_hessian(hessian: Any, cols: int) -> np.ndarray:
    try:
        values = _arrays.as_numpy(hessian, "hessian")
        values = values.astype(np.promote_types(values.dtype, np.float32), casting="same_kind", copy=False)
    except TypeError as error:
        raise TypeError("hessian must be an array of real numbers") from error
    if values.dtype.kind != "f":
        raise TypeError("hessian must be an array of real numbers")
    if values.shape != (cols, cols):
        raise ValueError(f"hessian must be xᵀx, of shape ({cols}, {cols}), not {values.shape}")
    if not np.isfinite(values).all() or (values.diagonal() < 0).any():
        raise ValueError("hessian must be finite, with no negative entry on its diagonal")
    roots = np.sqrt(values.diagonal())
    if (np.abs(values - values.T) > 0.01 * np.outer(roots, roots)).any():
        raise ValueError("hessian must be xᵀx, which is symmetric")
    return values


def _checked_importance(importance: Any, cols: int) -> np.ndarray:
    try:
        values = _arrays.as_numpy(importance, "importance").astype(np.float64, casting="same_kind")
    except TypeError as error:
        raise TypeError("importance must be an array of real numbers") from error
    if values.shape != (cols,):
        raise ValueError(
            f"importance must have one value for each column, shape ({cols},), not {values.shape}"
        )
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("importance must be finite and not negative")
    # Only the ratios count, and float32 holds those whatever the magnitude.
    return (values / (values.max() or 1)).astype(np.float32)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, such as (rows, cols), not {shape!r}") from None
    if not sizes or min(sizes) < 0:
        raise ValueError(f"a shape has one or more sizes, none of them negative, unlike {sizes}")
    return sizes


def _as_bytes(raw: Any) -> np.ndarray:
    if isinstance(raw, np.ndarray) or _arrays.is_torch(raw):
        data = _arrays.as_numpy(raw, "raw")
    else:
        try:
            data = np.asarray(memoryview(raw))
        except TypeError:
            raise TypeError(f"raw must be bytes or a uint8 array, not {type(raw).__name__}") from None
    if data.dtype != np.uint8:
        raise TypeError(f"raw must be bytes or a uint8 array, not an array of {data.dtype}")
    return data


def _chosen_rows(shape: tuple[int, ...], index: Any) -> np.ndarray:
    """The flat numbers of the rows that `index` picks, in the shape that it gives them."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(_arrays.as_numpy(part) if _arrays.is_torch(part) else part for part in parts)
    # A stand-in for the columns lets NumPy read the index, Ellipsis and all.
    numbers = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    try:
        chosen = numbers[parts]
    except (IndexError, ValueError) as error:
        raise BadIndexError(f"cannot index a QTensor of shape {shape}: {error}") from None
    spans = [np.ndim(part) if np.asarray(part).dtype == bool else 1 for part in parts if part is not None]
    reaches_columns = sum(spans) >= len(shape) or any(part is Ellipsis for part in parts)
    keeps_columns = bool(parts) and (
        parts[-1] is Ellipsis or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
    )
    if reaches_columns and not keeps_columns:
        raise BadIndexError(f"only the leading dimensions of a QTensor can be indexed; its shape is {shape}")
    return chosen[..., 0]

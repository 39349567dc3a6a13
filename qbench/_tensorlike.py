"""What torch code asks of a weight, answered without importing torch until it is asked."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

# These would concern the memory or the graph of a float copy, which is gone after the call.
_OF_MEMORY = ("data_ptr", "storage", "stride", "register_", "retain_grad", "backward", "is_shared")


class Device(str):
    """A device's name, which also has a `torch.device`'s `type`, and equals it."""

    __slots__ = ()
    __hash__ = str.__hash__

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    def __eq__(self, other: object) -> bool:
        return str(self) == (str(other) if other.__class__.__module__ == "torch" else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def refuse_write(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "packed weights cannot be changed or trained; train an adapter over them, "
        "or give the layer new ones from qbench.quantize"
    )


def _torch() -> Any:
    return importlib.import_module("torch")


def _method(name: str) -> Callable[..., Any]:
    def method(self: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(getattr(_torch().Tensor, name), (), (self, *args), kwargs)

    return method


class TensorLike:
    """A frozen float tensor, as far as reading goes. torch's functions reach it by `__torch_function__`."""

    __slots__ = ()
    __torch_function__: ClassVar[Any]  # set by `ops`, since products lie above tensors
    _is_hf_initialized = True  # so transformers never draws new values for it
    _dtype: Any
    grad = grad_fn = None

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def device(self) -> str:
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        """The torch dtype that the weights stand for: that of their layer, or else float32."""
        return self._dtype or _torch().float32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return _torch().Size(self.shape) if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return True

    def detach(self) -> Self:
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return refuse_write() if requires_grad else self

    def t(self) -> Any:
        return Transposed(self) if self.ndim == 2 else _method("t")(self)

    nelement, contiguous = numel, detach
    T = mT = property(lambda self: self.t())
    data = property(detach, refuse_write)
    requires_grad = property(lambda self: False, lambda self, wanted: wanted and refuse_write())
    is_cpu = property(lambda self: self.device == "cpu")
    is_cuda = property(lambda self: self.device.startswith("cuda"))
    is_meta = property(lambda self: self.device == "meta")

    __add__, __radd__, __sub__, __rsub__ = map(_method, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__, __neg__, __pow__ = map(_method, ("__mul__", "__rmul__", "__neg__", "__pow__"))
    __truediv__, __rtruediv__, __matmul__ = map(_method, ("__truediv__", "__rtruediv__", "matmul"))
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refuse_write

    def __getattr__(self, name: str) -> Any:
        """Any other method of a tensor, which works on a float copy."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        if (
            name[:1] == "_"
            or any(part in name for part in _OF_MEMORY)
            or not callable(getattr(tensor, name, 0))
        ):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(_method(name), self)


class Transposed(TensorLike):
    """`w.T`, so that `x @ w.T` multiplies by the packed weights."""

    __slots__ = ("_dtype", "matrix")

    def __init__(self, matrix: Any) -> None:
        self.matrix, self._dtype = matrix, matrix._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    @property
    def device(self) -> str:
        return self.matrix.device

    def t(self) -> Any:
        return self.matrix

    __getitem__ = _method("__getitem__")

"""The custom operators that stand for packed layers in a traced graph.

An operator takes tensors, and a QTensor is none. So a graph gets a handle: a small CPU tensor that names
the weights and keeps them alive. Layers of one shape can then share one compiled graph.
"""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import numpy as np
import torch

from qbench import _torch_ops
from qbench.nn import _state
from qbench.ops import qmatmul
from qbench.tensor import QTensor, _BadIndexError


class _Name(np.ndarray):
    """The memory of a handle. It is random, so that one from another process finds nothing."""

    weight: QTensor


_names: weakref.WeakValueDictionary[bytes, _Name] = weakref.WeakValueDictionary()
_shared: weakref.WeakKeyDictionary[QTensor, _Name] = weakref.WeakKeyDictionary()


def handle_for(weight: QTensor) -> torch.Tensor:
    return _no_weights() if weight.device == "meta" else _as_handle(_new_name(weight))


def shared_handle(weight: QTensor) -> torch.Tensor:
    """For weights that no layer holds. Its name lasts as long as they do, even if a tracer keeps a copy."""
    numbers = _shared_name(weight)
    if torch.compiler.is_dynamo_compiling():  # which mixes up tensors that come from one constant function
        return torch.tensor(numbers, device="cpu")
    return _as_handle(_shared[weight])


@torch.compiler.assume_constant_result
def _shared_name(weight: QTensor) -> tuple[int, ...]:
    if weight not in _shared:  # it names a twin, since a value that held its key would never be freed
        _shared[weight] = _new_name(QTensor._wrap(weight._storage, weight.shape))
    return tuple(_shared[weight].tolist())


@functools.cache
def _no_weights() -> torch.Tensor:
    return _as_handle(_new_name(_state.placeholder("q8_0", 0, 32)))


def _new_name(weight: QTensor) -> _Name:
    name = np.frombuffer(bytearray(os.urandom(16)), np.int64).view(_Name)
    name.weight = weight
    _names[name.tobytes()] = name
    return name


def _as_handle(name: _Name) -> torch.Tensor:
    with torch.inference_mode(False):  # a backward pass has to save it
        return torch.from_numpy(name)


def weight_of(handle: torch.Tensor) -> QTensor:
    name = _names.get(handle.numpy(force=True).tobytes())
    if name is None:
        raise ValueError(
            "this graph's packed weights are not in this process: save the module or its state_dict, "
            "and trace it again after loading"
        )
    return name.weight


def check_loaded(weight: QTensor) -> QTensor:
    if weight.device == "meta":
        raise ValueError("this layer has no weights yet; give it some with load_state_dict")
    return weight


def look_up(indices: torch.Tensor, weight: QTensor, dtype: torch.dtype) -> torch.Tensor:
    """The rows at `indices`, decoded."""
    if not isinstance(indices, torch.Tensor) or indices.dtype not in (torch.int64, torch.int32):
        found = indices.dtype if isinstance(indices, torch.Tensor) else type(indices).__name__
        raise TypeError(f"indices must be a tensor of int64 or int32, not {found}")
    (rows, cols), storage = weight.shape, check_loaded(weight)._storage
    if indices.device != torch.device(weight.device):
        raise ValueError(f"the indices are on {indices.device}, but the weights are on {weight.device}")
    if storage.on_device:
        return storage.gather(indices, dtype)
    flat = indices.numpy().reshape(-1)
    if (outside := flat[(flat < 0) | (flat >= rows)]).size:
        raise _BadIndexError(f"index {outside[0]} is out of range for an embedding of {rows} rows")
    return torch.from_numpy(storage.dequantize(flat).reshape(*indices.shape, cols)).to(dtype)


@torch.library.custom_op("qbench::linear", mutates_args=())
def linear(
    x: torch.Tensor, handle: torch.Tensor, bias: torch.Tensor | None, rows: int, precision: str
) -> torch.Tensor:
    """x @ W.T + bias, where W has `rows` rows."""
    with torch.no_grad():
        return qmatmul(x, check_loaded(weight_of(handle)), bias, precision=precision)


@torch.library.custom_op("qbench::linear_transposed", mutates_args=())
def linear_transposed(grad: torch.Tensor, handle: torch.Tensor, cols: int) -> torch.Tensor:
    """grad @ W, where W has `cols` columns."""
    return _torch_ops.multiply_transposed(grad, weight_of(handle))


@torch.library.custom_op("qbench::embedding", mutates_args=())
def embedding(indices: torch.Tensor, handle: torch.Tensor, cols: int, dtype: torch.dtype) -> torch.Tensor:
    """W[indices], where W has `cols` columns."""
    return look_up(indices, weight_of(handle), dtype)


linear.register_fake(lambda x, handle, bias, rows, precision: x.new_empty((*x.shape[:-1], rows)))
linear_transposed.register_fake(lambda grad, handle, cols: grad.new_empty((*grad.shape[:-1], cols)))
embedding.register_fake(
    lambda indices, handle, cols, dtype: indices.new_empty((*indices.shape, cols), dtype=dtype)
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.width = inputs[0].shape[-1]


def _linear_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    for_x = linear_transposed(grad, *ctx.saved_tensors, ctx.width) if ctx.needs_input_grad[0] else None
    for_bias = grad.sum_to_size(grad.shape[-1:]) if ctx.needs_input_grad[2] else None
    return for_x, None, for_bias, None, None


def _transposed_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return linear(grad, *ctx.saved_tensors, None, ctx.width, "float"), None, None


linear.register_autograd(_linear_backward, setup_context=_remember)
linear_transposed.register_autograd(_transposed_backward, setup_context=_remember)

"""The custom operators that stand for packed layers in a traced graph.

An operator takes tensors, and a QTensor is none. So a graph gets a handle: a small CPU tensor that names
the weights and keeps them alive. Layers of one shape can then share one compiled graph.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qbench import _checks
from qbench._torch import autograd
from qbench.tensor import QTensor, placeholder


class _Name(np.ndarray):
    """The memory of a handle. It is random, so that one from another process finds nothing."""

    weight: QTensor


_names: weakref.WeakValueDictionary[bytes, _Name] = weakref.WeakValueDictionary()
_shared: weakref.WeakKeyDictionary[QTensor, _Name] = weakref.WeakKeyDictionary()


def handle_for(weight: QTensor) -> torch.Tensor:
    return _no_weights() if weight._storage.device == "meta" else _as_handle(_new_name(weight))


def shared_handle(weight: QTensor) -> torch.Tensor:
    """For weights that no layer holds. Its name lasts as long as they do, even if a tracer keeps a copy."""
    id(weight)  # for the guard that dynamo then puts on its identity
    numbers = weight._shared_name()
    if torch.compiler.is_dynamo_compiling():  # which mixes up tensors that come from one constant function
        return torch.tensor(numbers, device="cpu")
    return _as_handle(_shared[weight])


@torch.compiler.assume_constant_result
def _shared_name(weight: QTensor) -> tuple[int, ...]:
    if weight not in _shared:  # it names a twin, since a value that held its key would never be freed
        _shared.setdefault(weight, _new_name(QTensor._wrap(weight._storage, weight.shape)))
    return tuple(_shared[weight].tolist())


# Dynamo in torch 2.10 passes a constant function no object but its `self`.
QTensor._shared_name = _shared_name  # type: ignore[attr-defined]


@functools.cache
def _no_weights() -> torch.Tensor:
    return _as_handle(_new_name(placeholder("q8_0", 0, 32)))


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


@torch.library.custom_op("qbench::linear", mutates_args=())
def linear(
    x: torch.Tensor, handle: torch.Tensor, bias: torch.Tensor | None, rows: int, precision: str
) -> torch.Tensor:
    """x @ W.T + bias, where W has `rows` rows."""
    _checks.check_product(x, w := weight_of(handle), bias, precision)
    return w._storage.multiply(x, bias, None, precision)


@torch.library.custom_op("qbench::linear_transposed", mutates_args=())
def linear_transposed(grad: torch.Tensor, handle: torch.Tensor, cols: int) -> torch.Tensor:
    """grad @ W, where W has `cols` columns."""
    return weight_of(handle)._storage.multiply_transposed(grad)


@torch.library.custom_op("qbench::experts", mutates_args=())
def experts(
    x: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor, rows: int, precision: str
) -> torch.Tensor:
    """x[t] @ W[ids[t, j]].T, where each expert has `rows` rows."""
    _checks.check_experts(x, w := weight_of(handle), precision)
    return w._storage.multiply_experts(x, _checks.checked_ids(ids, len(x), w), w.shape[1], precision)


@torch.library.custom_op("qbench::experts_transposed", mutates_args=())
def experts_transposed(
    grad: torch.Tensor, handle: torch.Tensor, ids: torch.Tensor, cols: int
) -> torch.Tensor:
    """The sum over j of grad[t, j] @ W[ids[t, j]], where each expert has `cols` columns."""
    w = weight_of(handle)
    return w._storage.multiply_experts_transposed(grad, _checks.checked_ids(ids, len(grad), w), w.shape[1])


@torch.library.custom_op("qbench::embedding", mutates_args=())
def embedding(indices: torch.Tensor, handle: torch.Tensor, cols: int, dtype: torch.dtype) -> torch.Tensor:
    """W[indices], where W has `cols` columns."""
    _checks.check_indices(indices)
    return weight_of(handle)._storage.gather(indices, dtype)


linear.register_fake(lambda x, handle, bias, rows, precision: x.new_empty((*x.shape[:-1], rows)))
linear_transposed.register_fake(lambda grad, handle, cols: grad.new_empty((*grad.shape[:-1], cols)))
experts.register_fake(lambda x, handle, ids, rows, precision: x.new_empty((*ids.shape, rows)))
experts_transposed.register_fake(lambda grad, handle, ids, cols: grad.new_empty((grad.shape[0], cols)))
embedding.register_fake(
    lambda indices, handle, cols, dtype: indices.new_empty((*indices.shape, cols), dtype=dtype)
)
embedding.register_vmap(lambda info, dims, *inputs: (embedding(*inputs), dims[0]))


def _pair(operator: Any, saved: int, transposed: Callable[..., torch.Tensor]) -> None:
    """`transposed` takes a gradient, the `saved` inputs that follow x, and the width of x."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        width = inputs[0].shape[-1]
        ctx.save_for_backward(*inputs[1 : 1 + saved])
        ctx.transposed = lambda *operands: transposed(*operands, width)

    operator.register_autograd(autograd.backward, setup_context=setup_context)


_pair(linear, 1, linear_transposed)
_pair(linear_transposed, 1, lambda x, handle, rows: linear(x, handle, None, rows, "float"))
_pair(experts, 2, experts_transposed)
_pair(experts_transposed, 2, lambda x, handle, ids, rows: experts(x, handle, ids, rows, "float"))

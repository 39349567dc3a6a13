"""Weights with a shape and a format, but no values. Only a layer makes these, so `to` does not offer them."""

from __future__ import annotations

from typing import Any, NoReturn

from qbench_kernels.formats.format import Format


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "this layer has no weights yet, only their shape on the meta device; use load_state_dict"
    )


def _empty(like: Any, *shape: int, **options: Any) -> Any:
    return like.new_empty(shape, **options) if getattr(like, "is_meta", False) else _refuse()


class MetaStorage:
    """Its products are of meta tensors, and so have only a shape too."""

    device = "meta"

    def __init__(self, fmt: Format, rows: int, cols: int) -> None:
        self.format, self.rows, self.cols = fmt, rows, cols

    raw = planes = dequantize = select = _refuse

    def gather(self, indices: Any, dtype: Any) -> Any:
        return _empty(indices, *indices.shape, self.cols, dtype=dtype)

    def multiply(self, x: Any, bias: Any, out: Any, precision: str) -> Any:
        return _empty(x, *x.shape[:-1], self.rows)

    def multiply_transposed(self, grad: Any) -> Any:
        return _empty(grad, *grad.shape[:-1], self.cols)

    def multiply_experts(self, x: Any, ids: Any, rows: int, precision: str) -> Any:
        return _empty(x, *ids.shape, rows)

    def multiply_experts_transposed(self, grad: Any, ids: Any, rows: int) -> Any:
        return _empty(grad, len(grad), self.cols)

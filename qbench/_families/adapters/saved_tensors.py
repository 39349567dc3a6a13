"""What PEFT saves: tensors under the names of the model that was trained, and copies of some base weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qbench._arrays import as_numpy
from qbench._families import checkpoint
from qbench._families.family import Family
from qbench._families.settings import Config
from qbench.tensor import QTensor, quantize
from qbench_kernels.formats import BY_NAME

# From names in a model that also sees or hears, as transformers has them now and had them before.
TO_TEXT_MODEL = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
_SAMPLE_ROWS = 64
_BFLOAT16_ERROR = 2**-7


def in_text_model(name: str, family: Family, config: Config) -> str | None:
    """A tensor's or a module's name in the text model. None if it has no part in the logits of a text."""
    for pattern, replacement in TO_TEXT_MODEL.items():
        name = re.sub(pattern, replacement, name)
    return name if checkpoint.short_name(family, config, name) else None


def matrix_in(tensors: Mapping[str, Any], name: str) -> QTensor | np.ndarray:
    """Floats, or packed weights as a layer's `state_dict` has them."""
    values = as_numpy(tensors[name], name)
    if (header := tensors.get(f"{name}_format")) is None:
        return values
    for each in BY_NAME.values():
        if as_numpy(header).tolist() == [1, each.type_id] and values.ndim == 2:
            shape = len(values), values.shape[1] // each.block_bytes * each.block_size
            return QTensor.from_bytes(values, each.name, shape)
    raise ValueError(f"its {name}_format is damaged, or needs a newer qbench")


def check_is_same(module: str, saved: QTensor | np.ndarray, own: QTensor | np.ndarray) -> None:
    """Each row must be the model's own, but for rounding."""
    if saved.shape != own.shape:
        raise ValueError(
            f"it brings its own {module} of the shape {saved.shape}, and the model's is {own.shape}"
        )
    step = max(1, len(own) // _SAMPLE_ROWS)
    sample, bound = np.concatenate([_floats(each[::step]) for each in (saved, own)]), _BFLOAT16_ERROR
    for each in (saved, own):
        if isinstance(each, QTensor):
            bound += 2 * _errors(quantize(sample, each.format).dequantize(), sample).max()
    for start in range(0, len(own), 1024):
        errors = _errors(*(_floats(each[start : start + 1024]) for each in (saved, own)))
        if len(rows := np.flatnonzero(~(errors <= bound))):
            raise ValueError(f"it brings its own {module}, whose row {start + rows[0]} is not the model's")


def _floats(matrix: QTensor | np.ndarray) -> np.ndarray:
    return matrix.dequantize() if isinstance(matrix, QTensor) else matrix.astype(np.float32)


def _errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Of each row, relative to its size. Rows of nearly nothing, as unused tokens have, count as larger."""
    sizes = np.linalg.norm(wanted, axis=1)
    return np.linalg.norm(found - wanted, axis=1) / np.maximum(sizes, 0.1 * sizes.mean() + 1e-30)

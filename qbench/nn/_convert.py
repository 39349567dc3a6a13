"""quantize_module: swapping a model's float layers for packed ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from qbench._checks import check_precision
from qbench.nn._packing.choice import FormatChoice
from qbench.nn._packing.encoding import encode, install
from qbench.nn._transformers.pretrained import mark_packed


def quantize_module(
    model: nn.Module,
    format: str,
    *,
    precision: str = "int8",
    skip: str | Collection[str] = (),
    calibration: Iterable[Any] | None = None,
) -> nn.Module:
    """Swap each Linear, Embedding, GPT-2 Conv1D and set of experts for a packed one, and return the model.

    `format` is one format, or a mix such as "q4_k_m". `skip` lists layers to leave, by name or pattern, such
    as "lm_head" or "*.gate". One warning names every other matrix that got another format or none. Layers on
    the meta device become empty packed ones, for `load_state_dict` to fill. After an error the model is as
    it was.

    `calibration` has batches of typical inputs: each a tensor, a tuple of arguments or a dict of keywords.
    The weights are then rounded for the least error in the model's outputs on them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_precision(precision)
    choice = FormatChoice(model, format, skip)
    if calibration is None:
        packed = {id(getattr(at.module, at.name)): encode(at, chosen) for (at, *_), chosen in choice.chosen}
    else:
        from qbench.nn._packing.calibrated import calibrated  # it imports SciPy

        packed = calibrated(model, choice, calibration, precision)
    choice.warn()
    mark_packed(model := install(model, packed, precision))
    return model

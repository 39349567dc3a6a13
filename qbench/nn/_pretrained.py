"""mark_packed: what a transformers model needs once its layers have been swapped for ours."""

from __future__ import annotations

import sys

from torch import nn

from qbench.nn import _kinds, _model_methods


def mark_packed(model: nn.Module) -> None:
    """Have each transformers model in `model` count its packed weights, and save them so that they load."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, base) and any(map(_kinds.is_frozen, module.modules())):
            from qbench.nn._hf_quantizer import QbenchConfig, QbenchQuantizer

            _model_methods.attach(module)
            config = QbenchConfig.from_dict({"format": None})
            vars(module).setdefault("hf_quantizer", QbenchQuantizer(config))

"""QbenchConfig, and the quantizer that transformers finds by it."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qbench._checks import check_precision
from qbench.nn import _private
from qbench.nn._modules import kinds
from qbench.nn._native import generate
from qbench.nn._native.forward import NativeForward
from qbench.nn._packing.choice import FormatChoice, checked_format
from qbench.nn._packing.encoding import encode, install
from qbench.nn._pickles import stored
from qbench.nn._transformers import checkpoint, model_methods
from qbench.tensor import QTensor

_METHOD = "qbench"
_VERSION = 1


@stored
@register_quantization_config(_METHOD)
class QbenchConfig(QuantizationConfigMixin):
    """Has `from_pretrained` pack each weight as it is read, as `quantize_module` would.

    With `fuse`, a causal language model or an encoder of a family that qbench knows runs natively.
    """

    def __init__(
        self,
        format: str = "q4_k_m",
        *,
        precision: str = "int8",
        skip: str | Collection[str] = (),
        fuse: bool = True,
    ) -> None:
        check_precision(precision)
        self.quant_method, self.version = _METHOD, _VERSION
        self.format: str | None = checked_format(format)  # None if the model was packed in another way
        self.precision, self.skip, self.fuse = (
            precision,
            [skip] if isinstance(skip, str) else list(skip),
            fuse,
        )
        self.layers: checkpoint.Entries = {}  # of a saved model

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if (version := config_dict.get("version", _VERSION)) > _VERSION:
            raise ValueError(f"this model was saved in version {version}, which needs a newer qbench")
        config = cls()
        if unknown := config.update(**config_dict):
            raise ValueError(f"a quantization_config of qbench has no {', '.join(unknown)}")
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config


class _Encoding:
    """The operation that transformers runs on each float weight that it has read."""

    def __init__(self, model: Any, config: QbenchConfig) -> None:
        for tied, source in model.all_tied_weights_keys.items():  # which transformers does only after loading
            path, _, name = tied.rpartition(".")
            setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))
        self._choice, self._precision = FormatChoice(model, str(config.format), config.skip), config.precision
        self.wanted = {place.key: (place, format) for group, format in self._choice.chosen for place in group}
        self._done: dict[str, list[QTensor]] = {}

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {
            key: self._carrier(key, each) if key in self.wanted else each for key, each in tensors.items()
        }

    def _carrier(self, key: str, given: Any) -> nn.Parameter:
        """In the float weight's place: a matrix's bytes, by which transformers compares tied weights."""
        (place, format), values = self.wanted[key], given[0] if isinstance(given, list) else given
        if values.shape != (shape := getattr(place.module, place.name).shape):
            raise ValueError(f"{key} has the shape {tuple(values.shape)}, but the model's is {tuple(shape)}")
        self._done[key] = first, *_ = encode(place, format, values)
        raw = first._storage.raw(slice(0, len(first) if first.ndim == 2 else 0))
        return nn.Parameter(torch.from_numpy(raw), requires_grad=False)

    def finish(self, model: Any, dtype: torch.dtype) -> None:
        packed = {id(model.get_parameter(key)): weights for key, weights in self._done.items()}
        for key, (place, _) in self.wanted.items():
            if id(model.get_parameter(key)) not in packed:
                self._choice.notes["left in float, as the checkpoint lacks it"].append(place.label)
        install(model, packed, self._precision, dtype)
        self._choice.warn()


@stored
@register_quantizer(_METHOD)
class QbenchQuantizer(HfQuantizer):
    _work: Any = None  # while a model loads
    _dtype = torch.float32
    is_trainable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self._dtype = dtype
        return dtype

    def update_device_map(self, device_map: Any) -> Any:
        """accelerate moves only parameters between devices, and would plan by the size of the floats."""
        if isinstance(device_map, str):  # such as "auto"
            return {"": torch.cuda.current_device() if torch.cuda.is_available() else "cpu"}
        if len(devices := set((device_map or {}).values())) > 1 or "disk" in devices:
            raise ValueError(
                "a packed model loads onto one device, so device_map cannot divide or offload it"
            )
        return device_map

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        self._work = (
            checkpoint.Loading(model, config.layers) if self.pre_quantized else _Encoding(model, config)
        )

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [] if self.pre_quantized else weight_conversions  # we save under the model's own names

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._work, _Encoding) and param_name in self._work.wanted

    def get_quantize_ops(self) -> Any:
        return self._work

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._work.finish(model, self._dtype)
        del self._work
        # Out of the mapped file, which can then close. BLAS also rounds otherwise at its odd addresses.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
        for module in model.modules():
            if hasattr(module, "all_tied_weights_keys") and any(map(kinds.is_frozen, module.modules())):
                model_methods.attach(module)
                module.hf_quantizer = self
                # Some models would take another path than after `quantize_module`, and round otherwise.
                _private.forget_quantization(module.config)
        if self.quantization_config.fuse and (part := kinds.native_part(model)) is not None:
            generate.attach(part, self.quantization_config.precision)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """transformers asks for these before it writes the config, so that can describe today's layers."""
        config = model.config.quantization_config = copy.copy(self.quantization_config)
        state, config.layers = checkpoint.saved(model)
        forward = vars(model).get("forward") or vars(model.base_model).get("forward")
        config.fuse = isinstance(forward, NativeForward)  # the step rounds in its own way
        config.precision = forward._precision if isinstance(forward, NativeForward) else config.precision
        _private.save_under_own_names(model)
        return state, {}

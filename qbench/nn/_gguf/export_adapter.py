"""export_adapter: a PEFT model's LoRA as a file for llama.cpp and `Engine`."""

from __future__ import annotations

import os
from typing import Any

from qbench import _families
from qbench._errors import blaming
from qbench._families import configs
from qbench._families.adapters import llama_cpp_file
from qbench._families.adapters.factors import Factors
from qbench._families.adapters.peft_folder import check_is_plain
from qbench._families.adapters.saved_tensors import in_text_model
from qbench.nn._gguf.origin import Origin
from qbench.nn._native import adapter


def export_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the active adapters of a PEFT model, which may be packed or float, as one llama.cpp LoRA file.

    An adapter that such a file cannot hold whole is a ValueError, and nothing is written.
    """
    if not (hasattr(model, "peft_config") and hasattr(model, "get_base_model")):
        raise TypeError(f"model must be a PeftModel, not {type(model).__name__}")
    base, names = model.get_base_model(), list(model.active_adapters)
    with blaming(f"cannot export {os.fsdecode(path)}"):
        for name in names:
            check_is_plain(model.peft_config[name].to_dict())
            if (bias := model.peft_config[name].bias) != "none":
                raise ValueError(f"it has bias={bias!r}, which is more than plain LoRA")
        if origin := Origin.kept_by(base):
            family, config = _families.of_file(origin.metadata()), origin.config
        else:
            family, given = _families.of_checkpoint(base.config.to_dict())
            config = configs.from_checkpoint(family, given)
        changes: dict[str, list[Factors]] = {}
        for saved_as, wrapper in base.named_modules():
            own = [name for name in names if name in getattr(wrapper, "lora_alpha", ())]
            if own and (module := in_text_model(saved_as, family, config)):
                if not adapter.is_lora(wrapper):
                    raise ValueError(f"the adapter on {module} is a {type(wrapper).__name__}, not plain LoRA")
                changes[module] = [adapter.factors_of(wrapper, name) for name in own]
        if not changes:
            raise ValueError("it has no adapter on a layer of the text model")
        llama_cpp_file.write(path, changes, family, config, origin.types if origin else ())

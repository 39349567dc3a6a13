"""The model families. Each module here that defines `FAMILY` is found; nothing is registered.

A family says once what its settings and tensors are called in GGUF and in transformers, and how they differ.
Loading, converting and sharding all read that, and transformers supplies the arithmetic.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from qbench._families.family import Family
from qbench._families.settings import MetadataKeys


@functools.cache
def known() -> list[Family]:
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def of_file(metadata: Mapping[str, Any]) -> Family:
    architecture = metadata.get("general.architecture")
    names = dict.fromkeys(family.architecture for family in known())
    if not isinstance(architecture, str) or architecture not in names:
        found = "names no architecture" if architecture is None else f"is a {architecture!r:.40} model"
        raise ValueError(f"it {found}, and qbench runs {', '.join(names)}")
    keys = MetadataKeys(metadata, architecture)
    has_experts = bool(keys.size("expert_count", 0, least=0))
    for family in known():
        if (family.architecture, family.has_experts) == (architecture, has_experts):
            return family
    raise keys.refusal("expert_count", "0" if has_experts else "positive")


def of_checkpoint(config: Mapping[str, Any]) -> Family:
    convertible = [family for family in known() if not family.has_experts]
    for family in convertible:
        if family.model_type == config.get("model_type"):
            return family
    raise ValueError(
        f"the model type is {config.get('model_type')!r:.40}, and qbench converts "
        f"{', '.join(family.model_type for family in convertible)}. Convert other models "
        "to a float GGUF file with llama.cpp's convert_hf_to_gguf.py, and quantize that"
    )


def of_module(module: object) -> Family | None:
    """The family whose code in transformers defines this module's class."""
    package = type(module).__module__.removeprefix("transformers.models.").partition(".")[0]
    return next((family for family in known() if package in (family.model_type, *family.relatives)), None)

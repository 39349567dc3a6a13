"""The model families. Each module here that defines `FAMILIES` is found; nothing is registered.

A family says once what its settings and tensors are called in GGUF and in transformers, and how they differ.
Loading, converting, exporting and sharding all read that, and transformers supplies the arithmetic.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from qbench._families.family import Family
from qbench._families.settings import ConfigKeys, MetadataKeys


@functools.cache
def known() -> list[Family]:
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return [family for module in modules for family in getattr(module, "FAMILIES", ())]


def of_file(metadata: Mapping[str, Any]) -> Family:
    architecture = metadata.get("general.architecture")
    names = dict.fromkeys(family.architecture for family in known())
    if not isinstance(architecture, str) or architecture not in names:
        found = "names no architecture" if architecture is None else f"is a {architecture!r:.40} model"
        raise ValueError(f"it {found}, and qbench runs {', '.join(sorted(names))}")
    keys = MetadataKeys(metadata, architecture)
    for family in known():
        if family.architecture == architecture and family.claims(keys):
            return family
    raise keys.refusal("expert_count", "0" if keys.get("expert_count", 0) else "positive")


def of_checkpoint(config: Mapping[str, Any]) -> tuple[Family, dict[str, Any]]:
    """With the config of its text model, which a model of images or sound has inside its own."""
    text = ConfigKeys(config).object("text_config")
    if text:
        is_tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        text = {"model_type": f"{config.get('model_type')}_text", **text, **is_tied}
    given = text or dict(config)
    if given.get("model_type") == "mistral" and "layer_types" in given:  # as transformers reads it
        given["model_type"] = "ministral"
    for family in known():
        if given.get("model_type") in family.foreign:
            return family, family.as_own(given)
        if given.get("model_type") in (family.model_type, *family.relatives) and family.converts(given):
            return family, {**family.inner_defaults, **given} if text else given
    raise ValueError(
        f"the model type is {given.get('model_type')!r:.40}, and qbench converts "
        f"{', '.join(sorted({family.model_type for family in known()}))}. Convert other models "
        "to a float GGUF file with llama.cpp's convert_hf_to_gguf.py, and quantize that"
    )


def of_module(module: object) -> Family | None:
    """The family whose code in transformers defines this module's class."""
    package = type(module).__module__.removeprefix("transformers.models.").partition(".")[0]
    names = {package, f"{package}_text", package.replace("_", "-")}
    return next((family for family in known() if names & {family.model_type, *family.relatives}), None)

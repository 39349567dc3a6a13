"""The folder that PEFT's `save_pretrained` writes, for plain LoRA."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qbench._errors import import_for_models, listed_tensors
from qbench._families.adapters import saved_tensors
from qbench._families.adapters.factors import Factors, checked
from qbench._families.json_files import read_object
from qbench._families.parts import Part
from qbench._families.weights import FileWeights

FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
# Any other setting that is on makes it more than LoRA. These are read here, show in the tensors, or concern
# only training.
KNOWN_SETTINGS = """
    peft_type r lora_alpha rank_pattern alpha_pattern use_rslora init_lora_weights
    target_modules exclude_modules layers_to_transform layers_pattern bias ensure_weight_tying
    target_modules_to_tie fan_in_fan_out task_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode lora_dropout megatron_core qalora_group_size eva_config runtime_config
"""
# The other ways to start, such as PiSSA, rewrite the base weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read(folder: Path, model: FileWeights) -> dict[str, Factors]:
    config, tensors = _config(folder), _tensors(folder)
    parts = {part.module: part for part in reversed(model.parts) if part.attribute == "weight"}
    pairs, others = defaultdict[str, dict[str, np.ndarray]](dict), {}
    for name, values in tensors.items():
        if match := _FACTOR.fullmatch(name):
            pairs[match["module"]][match["linear"] or f"embedding_{match['embedding']}"] = values
        elif own := saved_tensors.in_text_model(name, model.family, model.config):
            others[own] = values
    _check_are_the_models(others, parts, model)
    found = {}
    for saved_as, pair in pairs.items():
        if not (module := saved_tensors.in_text_model(saved_as, model.family, model.config)):
            continue
        if module not in parts:
            is_expert = ".experts" in module and model.family.has_experts
            cause = "experts take none" if is_expert else "this model has no such layer"
            raise ValueError(f"it has factors for {module}, but {cause}")
        if set(pair) not in ({"A", "B"}, {"embedding_A", "embedding_B"}):
            raise ValueError(f"it lacks one of the two factors of {module}")
        a, b = (values for _, values in sorted(pair.items()))
        factors = checked(parts[module], Factors(a, b, 1.0, is_embedding="A" not in pair))
        found[module] = factors._replace(scale=scaling(config, saved_as, factors.rank))
    _check_has_all_targets(config, parts, found)
    return found


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).is_file():
        raise ValueError(f"it has no {_CONFIG}, so it is not PEFT's")
    check_is_plain(config := read_object(folder / _CONFIG))
    return config


def check_is_plain(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"its type is {getattr(kind, 'value', kind)!r:.40}, not LORA")
    if further := [key for key, value in config.items() if value and key not in KNOWN_SETTINGS.split()]:
        raise ValueError(f"it has {further[0]!r:.40}, which is more than plain LoRA")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise ValueError(f"its init_lora_weights is {start!r:.40}, so it may be for other base weights")


def _tensors(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / _WEIGHTS).is_file():
        raise ValueError(f"it has no {_WEIGHTS}, which PEFT's save_pretrained writes")
    import ml_dtypes  # noqa: F401  # so that NumPy knows bfloat16; it is slow to import

    safetensors = import_for_models("safetensors")
    try:
        with safetensors.safe_open(folder / _WEIGHTS, "numpy") as file:
            return {
                name.removeprefix("base_model.model."): file.get_tensor(name) for name in file.offset_keys()
            }
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read its {_WEIGHTS}: {error}") from None


def scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    stated, alpha = (
        _setting(config, "r", "rank_pattern", module),
        _setting(config, "lora_alpha", "alpha_pattern", module),
    )
    if stated != rank:
        raise ValueError(f"its {_CONFIG} gives {module} the rank {stated}, but the factors have {rank}")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> float:
    """That of the first pattern which matches the end of the module's name, or else the general one."""
    try:
        patterns = (config.get(patterns_key) or {}).items()
        matches = (own for pattern, own in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        value = next(matches, config.get(key, 8))  # PEFT's default for both
    except (AttributeError, re.error):
        raise ValueError(f"its {patterns_key} must map regular expressions to numbers") from None
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"its {key} for {module} is {value!r:.40}, which is not a number")
    return value


def _check_are_the_models(
    tensors: dict[str, np.ndarray], parts: Mapping[str, Part], model: FileWeights
) -> None:
    """PEFT saves the matrix of an embedding or a head beside its adapter."""
    others = []
    for name in tensors:
        module, _, attribute = name.replace(".base_layer.", ".").rpartition(".")
        part = parts.get(module)
        if not part or len(part.shape) != 2 or attribute not in ("weight", "weight_format"):
            others.append(name)
        elif attribute == "weight":
            own = model.matrix(model.parts[0] if model.is_tied(part) else part)
            saved_tensors.check_is_same(module, saved_tensors.matrix_in(tensors, name), own)
    if others:
        raise ValueError(f"it has more than LoRA's factors: {listed_tensors(others)}")


def _check_has_all_targets(
    config: Mapping[str, Any], parts: Mapping[str, Part], found: Mapping[str, Factors]
) -> None:
    """An adapter for a model with fewer layers fits by its shapes."""
    targets = config.get("target_modules")
    if isinstance(targets, list) and all(
        config.get(key) in (None, []) for key in ("exclude_modules", "layers_to_transform")
    ):
        endings = tuple(f".{target}" for target in targets)
        for module, part in parts.items():
            if f".{module}".endswith(endings) and len(part.shape) == 2 and module not in found:
                raise ValueError(f"it is for another model: it targets {module}, but has no factors for it")

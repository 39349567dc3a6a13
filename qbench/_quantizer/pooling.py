"""What follows an embedder's or a reranker's layers, as sentence-transformers' files list it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from qbench._families import pooled
from qbench._families.family import Family
from qbench._families.json_files import parsed, read_object
from qbench._families.settings import Config
from qbench._quantizer.folder import ModelFolder

_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
# The only Dense step that llama.cpp has. For each setting, its value there and its default.
_PLAIN_DENSE = {
    "bias": (False, True),
    "activation_function": ("torch.nn.modules.linear.Identity", "Tanh"),
    "use_residual": (False, False),
    "module_input_name": ("sentence_embedding",) * 2,
    "module_output_name": ("sentence_embedding",) * 2,
}


class Steps:
    """A model's own, or else those of an adapter's base."""

    def __init__(self, folder: ModelFolder) -> None:
        self.path = folder.own_path if _listed(folder.own_path) else folder.base_path
        self._steps = _listed(self.path)
        self._options = read_object(self.path / "config_sentence_transformers.json")

    def places(self, kind: str) -> list[Path]:
        return [place for each, place in self._steps if each == kind]

    def pooling(self, family: Family) -> Config:
        """Settings for the config, or none if it does not pool. A step that no file holds is an error."""
        # A decoder that reranks reads its score from the logits.
        kept = ["Transformer", "Pooling", "Normalize", *["LogitScore"] * (not family.is_embedder)]
        for kind, _ in self._steps:
            if kind not in (*kept, *["Dense"] * family.has_dense_steps):
                raise ValueError(f"GGUF's {family.architecture} has no place for its step {kind!r:.40}")
        if not (modes := [mode for place in self.places("Pooling") for mode in _modes(place)]):
            return {}
        if self._options.get("truncate_dim"):
            raise ValueError("GGUF has no truncate_dim; remove it, and cut the vectors yourself")
        found = {"pooling": " and ".join(modes), "normalize_embeddings": bool(self.places("Normalize"))}
        return found | self._dense()

    def prompt(self) -> str:
        """What goes before each text, unless the caller names another."""
        prompts: Any = self._options.get("prompts")
        name = self._options.get("default_prompt_name")
        if not (prompt := prompts.get(name) if isinstance(prompts, dict) and isinstance(name, str) else None):
            return ""
        if not all(_config(place).get("include_prompt", True) for place in self.places("Pooling")):
            raise ValueError("its pooling leaves out the tokens of its default prompt, which GGUF cannot say")
        return str(prompt)

    def _dense(self) -> Config:
        if not (configs := list(map(_config, self.places("Dense")))):
            return {}
        order = [kind for kind, _ in self._steps if kind != "Transformer"]
        if order[:3] != ["Pooling", "Dense", "Dense"] or len(configs) != len(pooled.DENSE):
            raise ValueError("GGUF has two Dense steps, right after the pooling, or none")
        for name, (wanted, default) in _PLAIN_DENSE.items():
            for config in configs:
                if (given := default if config.get(name) is None else config[name]) != wanted:
                    raise ValueError(f"GGUF's Dense steps have {name} = {wanted}, not {given!r:.60}")
        return {"dense_size": configs[0].get("out_features", 0)}


def _config(place: Path) -> dict[str, Any]:
    if not (config := read_object(place / "config.json")):
        raise ValueError(f"{place / 'config.json'}, which says how it pools, is missing or empty")
    return config


def _modes(place: Path) -> list[str]:
    config = _config(place)
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
    named = config.get("pooling_mode") or [_OLDER_NAMES.get(flag, flag) for flag in flags] or "mean"
    return list(map(str, named if isinstance(named, list) else [named]))


def _listed(folder: Path) -> list[tuple[str, Path]]:
    """Each step's kind and folder. Without the list, the folders' names have their numbers and kinds."""
    if not (listing := folder / "modules.json").exists():
        places = [config.parent for config in sorted(folder.glob("[0-9]_[A-Z]*/config.json"))]
        return [(place.name.partition("_")[2], place) for place in places]
    try:
        return [(step["type"].rpartition(".")[2], folder / step["path"]) for step in parsed(listing)]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{listing} must be a list of steps, each with a type and a path") from None

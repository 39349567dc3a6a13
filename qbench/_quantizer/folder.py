"""The files of a Hugging Face model, in a folder or on the Hub. An adapter's folder brings its base's."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

from qbench._errors import blaming
from qbench._families.json_files import read_object
from qbench._hub import REPOSITORY, download, expanded
from qbench._quantizer.source import WatchedFiles

ADAPTER_CONFIG = "adapter_config.json"
# In the order in which transformers looks for them. Each may be in shards, which its index lists.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    "modules.json",
    "[0-9]*_*/config.json",
    "*[Pp]ooling/config.json",
    "tokenizer*",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "README.md",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    *(f"{name}.index.json" for name in _WEIGHTS),
]


class ModelFolder:
    """From the Hub, the weights come last, so that a model which cannot be converted costs no download."""

    own_path: Path  # the folder that was named
    base_path: Path  # has config.json and the weights: the same, unless that holds only an adapter
    path: Path  # whichever of the two has the tokenizer

    def __init__(self, source: str) -> None:
        if not expanded(source).is_dir() and not REPOSITORY.fullmatch(source):
            raise ValueError(f"there is no file or folder {source}")
        self.watched = WatchedFiles()
        self._own = self._base = _Repository(source, self.watched)
        self.name, self.own_path = expanded(source).resolve().name, self._own.path
        self.has_adapter = self._own.has(ADAPTER_CONFIG)
        self.adapter_config = read_object(self.own_path / ADAPTER_CONFIG)
        if self.has_adapter and not self._own.holds_model():
            self._base = self._named_base(source)
        self.base_path, self.base_name = self._base.path, expanded(self._base.source).name
        self.path = self.own_path if self._own.has(*_TOKENIZERS) else self.base_path
        if not self._base.has("config.json"):
            raise ValueError(f"{self._base.source} has no config.json, so it is no Hugging Face model")

    def _named_base(self, source: str) -> _Repository:
        name, revision = (self.adapter_config.get(key) for key in ("base_model_name_or_path", "revision"))
        if not name or not isinstance(name, str):
            raise ValueError(
                f"{source} is an adapter, and its {ADAPTER_CONFIG} has no base_model_name_or_path"
            )
        with blaming(f"the base of the adapter {source}"):
            # The oldest models on the Hub have no owner in their names.
            if not expanded(name).is_dir() and not REPOSITORY.fullmatch(name if "/" in name else f"a/{name}"):
                raise ValueError(f"there is no folder {name}; correct base_model_name_or_path")
            base = _Repository(name, self.watched, str(revision) if revision else None)
            if base.has(ADAPTER_CONFIG) and base.path != self.own_path:
                raise ValueError(f"{name} has an adapter of its own; merge that one first")
        return base

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if name == "generation_config.json" and self._own.has(name):
            return read_object(self.own_path / name)
        is_of_base = name in ("config.json", "generation_config.json")
        return read_object((self.base_path if is_of_base else self.path) / name)

    def weight_files(self) -> list[Path]:
        return self._base.weight_files(_WEIGHTS)

    def step_files(self, place: Path) -> list[Path]:
        """The weights of a step of sentence-transformers, by its folder."""
        holder = self._own if place.is_relative_to(self.own_path) else self._base
        return holder.weight_files(
            tuple((place.relative_to(holder.path) / kind).as_posix() for kind in _WEIGHTS)
        )

    def adapter_files(self) -> list[Path]:
        return self._own.weight_files(_ADAPTER_WEIGHTS)


class _Repository:
    """One folder, or one snapshot from the Hub."""

    def __init__(self, source: str, watched: WatchedFiles, revision: str | None = None) -> None:
        self.source, self.path, self._watched = source, expanded(source), watched
        self._is_on_hub = not self.path.is_dir()
        if self._is_on_hub:
            self.path = download(source, _SMALL_FILES, revision)
        watched.add(path for each in _SMALL_FILES for path in sorted(self.path.glob(each)) if _is_input(path))

    def has(self, *names: str) -> bool:
        return any((self.path / name).is_file() for name in names)

    def holds_model(self) -> bool:
        """As in transformers, an adapter on the Hub takes the base that it names, whatever is beside it."""
        has_weights = self.has(*_WEIGHTS, *(f"{name}.index.json" for name in _WEIGHTS))
        return not self._is_on_hub and self.has("config.json") and has_weights

    def weight_files(self, kinds: tuple[str, ...]) -> list[Path]:
        """Those of the first kind that it has."""
        listed = {kind: self._names(kind) for kind in kinds}
        # What was downloaded before needs no Hub.
        downloaded = [names for names in listed.values() if self._is_on_hub and all(map(self.has, names))]
        for names in downloaded or listed.values():
            if self._is_on_hub and not downloaded:
                download(self.source, list(map(glob.escape, names)), revision=self.path.name)
            if not (missing := [name for name in names if not self.has(name)]):
                self._watched.add(paths := [self.path / name for name in names])
                return paths
            if missing[0] not in kinds:  # a shard
                raise ValueError(f"{self.source} has no {missing[0]}")
        raise ValueError(f"{self.source} has no {' or '.join(kinds)}")

    def _names(self, kind: str) -> list[str]:
        index = self.path / f"{kind}.index.json"
        return [kind] if self.has(kind) or not index.is_file() else _shards(index)


def _is_input(path: Path) -> bool:
    return path.is_file() and path.suffix != ".gguf"


def _shards(index: Path) -> list[str]:
    places = read_object(index).get("weight_map")
    if (
        not places
        or not isinstance(places, dict)
        or not all(isinstance(name, str) for name in places.values())
    ):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    if outside := [name for name in places.values() if Path(name).name != name]:
        raise ValueError(f"{index} names a file outside its folder: {outside[0]}")
    return sorted(set(places.values()))

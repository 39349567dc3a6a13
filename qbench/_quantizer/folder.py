"""The files of a Hugging Face model, in a folder or on the Hub."""

from __future__ import annotations

import glob
import json
from pathlib import Path
from typing import Any

from qbench._hub import REPOSITORY, download, expanded
from qbench.gguf._sniff import guess_kind

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "[0-9]*_*/config.json",
    "tokenizer*",
    "sentence_bert_config.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    _INDEX,
]


class ModelFolder:
    """From the Hub, the weights come last, so that a model which cannot be converted costs no download."""

    def __init__(self, source: str) -> None:
        self.path, self._hub_name = expanded(source), None
        self.name = self.path.resolve().name
        if not self.path.is_dir():
            if not REPOSITORY.fullmatch(source):
                raise ValueError(f"there is no file or folder {source}")
            self._hub_name = source
            self.path = download(source, _SMALL_FILES)
        if not (self.path / "config.json").is_file():
            raise ValueError(f"{source} has no config.json, so it is no Hugging Face model")

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.path / name
        if not path.exists():
            return {}
        data = path.read_bytes()
        try:
            content = json.loads(data)
        except (ValueError, RecursionError) as error:
            cause = error if data.lstrip().startswith(b"{") else guess_kind(data[:256])
            raise ValueError(f"{path} is not valid JSON: {cause}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = [_SINGLE]
        if not (self.path / _SINGLE).exists() and (index := self.read_json(_INDEX)):
            places = index.get("weight_map")
            if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
                raise ValueError(f"{self.path / _INDEX} has no weight_map from tensors to files")
            names = sorted(set(places.values()))
        if self._hub_name:
            download(self._hub_name, list(map(glob.escape, names)), revision=self.path.name)
        for name in names:
            if Path(name).name != name:
                raise ValueError(f"{self.path / _INDEX} names a file outside its folder: {name}")
            if not (self.path / name).is_file():
                hint = "; qbench reads only safetensors, which save_pretrained writes" * (name == _SINGLE)
                raise ValueError(f"{self._hub_name or self.path} has no {name}{hint}")
        return [self.path / name for name in names]

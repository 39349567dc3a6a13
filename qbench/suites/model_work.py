"""The least that a model must read and compute for some tokens, from its file's header."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qbench import _families
from qbench._families import configs, pooled, rope
from qbench._families.family import SLIDING
from qbench._families.parts import EMBEDDING, OUTPUT
from qbench._families.settings import Config
from qbench.gguf import GGUFFile, _spec

_TABLES = (EMBEDDING, "per_layer_token_embd", "position_embd", "token_types")  # a token reads one row
# What a layer multiplies before it writes to the cache.
_INTO_THE_CACHE = re.compile(
    r"attn_(q|k|v|qkv|gate|qkv_gate)|ssm_(alpha|beta|beta_alpha|conv1d)|shortconv.(in_proj|conv)"
)
_LAYER = re.compile(r"(?:blk\.([0-9]+)\.)?(.*?)(\.weight|\.bias|\.scale)?")
_DELTA_RULE_OPERATIONS = 7  # for each element of its state: the decay, and three multiply-adds


class Work(NamedTuple):
    nbytes: float
    operations: float
    float_operations: float  # those of `operations` that no int8 kernel can do


@dataclass(frozen=True)
class _Tensor:
    size: int
    nbytes: int
    is_packed: bool
    is_matrix: bool
    share: float  # that a token uses: below 1 for experts
    is_late: bool  # after the last write to the cache, so that only a prompt's last token needs it


@dataclass(frozen=True)
class _Attention:
    queries: int  # values for a token, in all heads
    keys: int
    window: float
    is_late: bool


class Model:
    """Raises ValueError for a file that qbench cannot run."""

    def __init__(self, path: Path, file: GGUFFile) -> None:
        self.path, family = path, _families.of_file(file.metadata)
        config = configs.from_file(family, file.metadata, file.tensors)
        spare, infos = (*family.spare(config), *rope.TABLES), file.tensors.infos
        used = file.metadata.get(f"{family.architecture}.expert_used_count", 1)
        self.is_embedder: bool = family.is_embedder
        self.generates = not pooled.is_pooled(config)
        self.vocabulary: int = config["vocab_size"]
        self.context: float = config.get("max_position_embeddings", math.inf)
        self.parameters = sum(math.prod(info.shape) for info in infos.values())
        self.file_bytes = sum(info.nbytes for info in infos.values())

        layers: list[dict[str, tuple[int, ...]]] = [{} for _ in range(config["num_hidden_layers"])]
        for part in family.parts(config):
            if (layer := _place(part.name))[0] >= 0:
                layers[layer[0]][layer[1]] = part.shape
        writers = [
            n for n, shapes in enumerate(layers) if shapes.keys() & {"attn_k", "attn_qkv", "shortconv.conv"}
        ]
        last = len(layers) if self.is_embedder else max(writers)
        self._attention = _attention_layers(layers, config, last)
        self._state = sum(s["ssm_out"][1] * config["linear_key_head_dim"] for s in layers if "ssm_out" in s)
        self._tensors = []
        for name, info in infos.items():
            number, stem = _place(name)
            is_head = stem == OUTPUT or (
                stem == EMBEDDING and config["tie_word_embeddings"] and not self.is_embedder
            )
            if name.startswith(spare) or (stem in _TABLES and not is_head):
                continue
            is_late = is_head or number > last or (number == last and not _INTO_THE_CACHE.fullmatch(stem))
            is_stack = stem.endswith("_exps") and len(info.shape) > 1
            self._tensors.append(
                _Tensor(
                    math.prod(info.shape),
                    info.nbytes,
                    is_packed=not isinstance(info.type, _spec.Plain),
                    is_matrix=len(info.shape) > 1 and name.endswith(".weight"),
                    share=int(used) / info.shape[0] if is_stack else 1,
                    is_late=is_late,
                )
            )
        self.has_experts = any(tensor.share < 1 for tensor in self._tensors)

    def work(self, sequences: int, depth: int, length: int, steps: int, *, in_floats: bool = False) -> Work:
        """Of `steps` steps of `length` tokens a sequence. `in_floats` has all in float32."""
        nbytes = packed = floats = 0.0
        for tensor in self._tensors:
            tokens = sequences * (1 if tensor.is_late else length)
            # An expert that several tokens choose is read once. This expects them to choose evenly.
            nbytes += (
                steps * (4 * tensor.size if in_floats else tensor.nbytes) * (1 - (1 - tensor.share) ** tokens)
            )
            operations = 2 * tensor.size * tensor.share * tokens * steps * tensor.is_matrix
            is_packed = tensor.is_packed and not in_floats
            packed, floats = packed + operations * is_packed, floats + operations * (not is_packed)
        attention = self.attention_work(sequences, depth, length, steps, in_floats=in_floats)
        floats += attention.operations + _DELTA_RULE_OPERATIONS * self._state * sequences * length * steps
        nbytes += attention.nbytes + 4 * self._state * sequences * steps
        return Work(nbytes, packed + floats, floats)

    def attention_work(
        self, sequences: int, depth: int, length: int, steps: int, *, in_floats: bool = False
    ) -> Work:
        """Attention's part of `work`."""
        nbytes = floats = 0.0
        positions = depth + 1 + np.arange(steps * length).reshape(steps, length)
        for layer in self._attention:
            seen = (
                np.full_like(positions, length) if self.is_embedder else np.minimum(positions, layer.window)
            )
            floats += 4 * layer.queries * sequences * float((seen[:, -1] if layer.is_late else seen).sum())
            cached = float(np.minimum(positions[:, 0], layer.window).sum()) - steps
            nbytes += 2 * layer.keys * (4 if in_floats else 2) * sequences * cached
        return Work(nbytes, floats, floats)

    def cache_bytes(self, sequences: int, length: int) -> float:
        """The size of the keys and values in float16, and of the recurrent states in float32."""
        keys = sum(each.keys * min(length, each.window) for each in self._attention)
        return sequences * 4 * (keys + self._state)


def _place(name: str) -> tuple[int, str]:
    """A tensor's layer, or -1, and its stem."""
    found = _LAYER.fullmatch(name)
    return (int(found[1] or -1), found[2]) if found else (-1, name)


def _attention_layers(
    layers: list[dict[str, tuple[int, ...]]], config: Config, last: int
) -> list[_Attention]:
    found, keys = [], {}
    for number, shapes in enumerate(layers):
        if "attn_output" in shapes:
            kind, queries = (
                config["layer_types"][number] if "layer_types" in config else SLIDING,
                shapes["attn_output"][1],
            )
            if "attn_k" in shapes:  # or else the layer reads an earlier one's
                keys[kind] = shapes["attn_k"][0]
            elif "attn_qkv" in shapes:
                keys[kind] = (shapes["attn_qkv"][0] - queries) // 2
            window = (kind == SLIDING and config.get("sliding_window")) or math.inf
            found.append(_Attention(queries, keys[kind], window, is_late=number >= last))
    return found

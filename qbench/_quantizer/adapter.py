"""A PEFT adapter, merged into its base's tensors in float32 as they are read.

Each of its tensors and settings is applied or refused, so that no part of it is lost.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qbench._families import checkpoint
from qbench._families.adapters import peft_folder
from qbench._families.family import Family
from qbench._families.settings import Config, ConfigKeys
from qbench.gguf import _lazy, _spec
from qbench.gguf._lazy import LazyTensor

Tensors = dict[str, LazyTensor]
_Factors = Callable[[int], tuple[np.ndarray, np.ndarray]]  # their product adds to that matrix of a stack

# The settings beyond plain LoRA that are merged, or that serve only training. Any other must be off.
_FURTHER_SETTINGS = """
    use_dora lora_bias target_parameters modules_to_save modules_to_tie
    trainable_token_indices token_indices init_weights loftq_config corda_config lora_ga_config
"""
_NAME = re.compile(
    r"(?P<module>.+?)(?P<depth>(\.base_layer|\.token_adapter)*)\."
    r"(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.weight)?"
)


def check_settings(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) not in ("LORA", "TRAINABLE_TOKENS"):
        found = f"is of the type {kind!r:.40}" if kind else "has no peft_type, like those of MLX"
        raise ValueError(f"it {found}, and qbench merges only PEFT's LoRA; merge it with its own library")
    known = f"{peft_folder.KNOWN_SETTINGS} {_FURTHER_SETTINGS}".split()
    refused = [key for key, value in settings.items() if value and key not in known]
    if settings.get("init_lora_weights", True) not in peft_folder.PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"qbench cannot merge it with {refused[0]!s:.40} = {settings[refused[0]]!r:.40}; "
            "use PEFT's merge_and_unload, and convert what that gives"
        )


def vocabulary_size(own: Sequence[LazyTensor]) -> int | None:
    """An adapter that was trained with further tokens holds the whole embedding."""
    table = re.compile(r".*\.(embed_tokens|word_embeddings)(\.base_layer|\.token_adapter)*\.weight")
    return next((each.shape[0] for each in own if table.fullmatch(each.name) and each.shape), None)


def merged(
    family: Family, config: Config, base: Tensors, own: Sequence[LazyTensor], settings: Mapping[str, Any]
) -> Tensors:
    """`base` and the result are by `checkpoint.short_name`."""
    if not own:
        raise ValueError("it has no tensors")
    merge, layers = _Merge(family, config, base, settings), defaultdict[tuple[str, str], Tensors](dict)
    for tensor in own:
        if tensor.type.name not in _spec.FLOATS:
            raise ValueError(f"{tensor.name!r} is {tensor.type.name}, not one of {', '.join(_spec.FLOATS)}")
        name = tensor.name.removeprefix("base_model.model.")
        if found := _NAME.fullmatch(name):
            layers[found["module"], found["depth"]][found["role"]] = tensor
        else:
            merge.replace(re.sub(r"\.(base_layer|token_adapter)(?=\.)", "", name), tensor)
    for (module, _), roles in layers.items():
        merge.add(module, roles)
    return merge.tensors


class _Merge:
    def __init__(self, family: Family, config: Config, base: Tensors, settings: Mapping[str, Any]) -> None:
        self.tensors, self._family, self._keys = dict(base), family, ConfigKeys(settings)
        self._scaling = functools.partial(peft_folder.scaling, settings)
        self._short = functools.partial(checkpoint.short_name, family, config)
        # Tied weights become two, since an adapter may change one alone. If they stay equal, one is written.
        self._tied: set[str] = set()
        table = str(self._short(family.parts(config)[0].target))
        if config["tie_word_embeddings"] and not family.is_embedder and checkpoint.tie(self.tensors, table):
            self._tied = {table, checkpoint.HEAD}

    def replace(self, name: str, tensor: LazyTensor) -> None:
        """With a tensor that the adapter holds whole."""
        if (short := self._short(name)) is None:
            return
        if self._is_among("modules_to_save", name.removesuffix(".weight")):
            self._tied -= {short}  # PEFT has trained a copy, which is no longer tied
        for each in self._sharing(short):
            self.tensors[each] = dataclasses.replace(tensor, name=each)

    def add(self, module: str, roles: Tensors) -> None:
        if (name := self._short(f"{module}.weight")) is None:
            return
        if rows := roles.pop("trainable_tokens_delta", None):
            ids = self._token_ids(module)
            self.tensors |= {each: _with_rows(self._base(each), ids, rows) for each in self._sharing(name)}
        if {"lora_embedding_A", "lora_embedding_B"} <= roles.keys():
            a, b = roles.pop("lora_embedding_A"), roles.pop("lora_embedding_B")
            _check_fit(table := self._base(name), a, b, table.shape[::-1])
            scaling = self._scaling(module, a.shape[0])
            self.tensors[name] = _plus(table, lambda _: (a.whole().T, scaling * b.whole().T))
        elif {"lora_A.weight", "lora_B.weight"} <= roles.keys():
            if module.rpartition(".")[2] == "experts":
                self._add_to_experts(module, roles.pop("lora_A.weight"), roles.pop("lora_B.weight"))
            else:
                self._add_to_linear(module, name, roles)
        if roles:
            raise ValueError(f"qbench cannot merge its tensor {next(iter(roles.values())).name!r}")

    def _add_to_linear(self, module: str, name: str, roles: Tensors) -> None:
        a, b = roles.pop("lora_A.weight"), roles.pop("lora_B.weight")
        _check_fit(weight := self._base(name), a, b, weight.shape)
        is_parameter = self._is_among("target_parameters", f"{module}.weight")
        scaling = self._scaling(f"{module}.weight" if is_parameter else module, a.shape[0])
        self.tensors[name] = _plus(weight, lambda _: (b.whole(), scaling * a.whole()))
        if self._keys.get("use_dora"):
            if not (lengths := roles.pop("lora_magnitude_vector", None)) or lengths.shape != weight.shape[:1]:
                raise ValueError(f"{module} lacks DoRA's magnitude for each row")
            self.tensors[name] = _with_lengths(self.tensors[name], lengths)
        elif more := roles.pop("lora_B.bias", None):
            bias = self._base(name := name.removesuffix("weight") + "bias")
            if more.shape != bias.shape:
                raise ValueError(f"{more.name!r} has the shape {more.shape}, unlike {bias.name!r}")
            self.tensors[name] = LazyTensor.of(bias.name, bias.whole() + scaling * more.whole())

    def _add_to_experts(self, module: str, a: LazyTensor, b: LazyTensor) -> None:
        """PEFT's `target_parameters`. Only its shape says which of the two projections a pair is for."""
        experts = str(self._short(f"{module}.weight")).removesuffix(".weight")
        for projection, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            stack = self._stack(experts, projection, roles)
            is_transposed = self._family.interleaves_experts and isinstance(stack.type, _spec.Plain)
            count, rows, cols = (_lazy.transposed(stack) if is_transposed else stack).shape
            if a.shape[1:] == (cols,) and b.shape == (rows, a.shape[0]) and not a.shape[0] % count:
                break
        else:
            raise ValueError(f"{a.name!r} and {b.name!r} fit no projection of the experts")
        rank = a.shape[0] // count
        scaling = self._scaling(f"{module}.{projection}", rank)

        def factors(expert: int) -> tuple[np.ndarray, np.ndarray]:
            right = scaling * a.floats(a.read(slice(expert * rank, (expert + 1) * rank)))
            left = b.floats(b.read(slice(0, rows))[:, expert::count])
            return (right.T, left.T) if is_transposed else (left, right)

        stack = _plus(stack, factors)
        # gpt-oss's floats are held transposed, unlike the MXFP4 that these were.
        needs_turn = self._family.interleaves_experts and not is_transposed
        self.tensors[f"{experts}.{projection}"] = _lazy.transposed(stack) if needs_turn else stack

    def _stack(self, experts: str, projection: str, roles: tuple[str, ...]) -> LazyTensor:
        """As transformers holds them. A checkpoint may have each expert's apart, and then they are joined."""
        name, singles = f"{experts}.{projection}", list[LazyTensor]()
        for spelling in (
            [f"{role}_proj" for role in roles],
            [checkpoint.OLDER_NAMES[role] for role in roles],
        ):
            while f"{experts}.{(count := len(singles) // len(roles))}.{spelling[0]}.weight" in self.tensors:
                for key in [f"{experts}.{count}.{each}.weight" for each in spelling]:
                    singles.append(checkpoint.widened(self._base(key)))
                    del self.tensors[key]
        if singles and len({each.shape for each in singles}) == 1:
            shape = (count, len(roles) * singles[0].rows, singles[0].shape[-1])
            self.tensors[name] = dataclasses.replace(_lazy.joined(singles, shape), name=name)
        if len((stack := self._base(name)).shape) != 3:
            raise ValueError(f"{stack.name!r} has the shape {stack.shape}, and is no stack of experts")
        return stack

    def _base(self, name: str) -> LazyTensor:
        if not (tensor := self.tensors.get(name)):
            raise ValueError(f"it changes {name!r}, which its base lacks")
        checkpoint.check_holds_weights(tensor)
        return tensor

    def _sharing(self, name: str) -> set[str]:
        return self._tied if name in self._tied else {name}

    def _is_among(self, setting: str, name: str) -> bool:
        if not isinstance(endings := self._keys.get(setting) or [], list):
            raise ValueError(f"its {setting} must be a list of names, not {endings!r:.40}")
        return name.endswith(tuple(map(str, endings)))

    def _token_ids(self, module: str) -> list[int]:
        ids = self._keys.get("trainable_token_indices") or self._keys.get("token_indices")
        if isinstance(ids, dict):
            ids = next((each for ending, each in ids.items() if module.endswith(ending)), None)
        if not isinstance(ids, list) or not all(type(each) is int for each in ids):
            raise ValueError(f"its config does not say which tokens of {module} were trained")
        return ids


def _check_fit(base: LazyTensor, a: LazyTensor, b: LazyTensor, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or a.shape[1:] != shape[1:] or b.shape != (shape[0], a.shape[0]):
        raise ValueError(f"{a.name!r} {a.shape} and its partner {b.shape} do not fit the base's {base.shape}")


def _changed(base: LazyTensor, change: Callable[[np.ndarray, slice], np.ndarray]) -> LazyTensor:
    floats = checkpoint.widened(base)
    return dataclasses.replace(floats, read=lambda rows: change(floats.read(rows), rows))


def _plus(base: LazyTensor, factors: _Factors) -> LazyTensor:
    height = base.shape[-2]

    def change(values: np.ndarray, rows: slice) -> np.ndarray:
        pieces = []
        for matrix in range(rows.start // height, -(-rows.stop // height)):
            left, right = factors(matrix)
            pieces.append(left[max(rows.start - matrix * height, 0) : rows.stop - matrix * height] @ right)
        return values + np.concatenate(pieces)

    return _changed(base, change)


def _with_lengths(base: LazyTensor, lengths: LazyTensor) -> LazyTensor:
    return _changed(base, lambda w, rows: w * (lengths.whole()[rows] / np.linalg.norm(w, axis=1))[:, None])


def _with_rows(base: LazyTensor, ids: list[int], own: LazyTensor) -> LazyTensor:
    """Despite their name, PEFT's deltas for trainable tokens are the rows themselves."""
    if own.shape != (len(ids), base.shape[-1]) or not all(0 <= each < base.rows for each in ids):
        raise ValueError(f"{own.name!r} and its tokens do not fit the base's {base.shape}")
    numbers = np.array(ids, int)

    def change(values: np.ndarray, rows: slice) -> np.ndarray:
        within = (rows.start <= numbers) & (numbers < rows.stop)
        values[numbers[within] - rows.start] = own.whole()[within]
        return values

    return _changed(base, change)

"""Which format each weight of a module gets, and why the others stay float."""

from __future__ import annotations

import fnmatch
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from qbench._families import tensor_types
from qbench._families.mixes import MIXES
from qbench._torch import private
from qbench.formats import FORMATS
from qbench.nn._modules import kinds

# The roles that a mix tells apart, by the names that torch models give them.
_ROLES = {
    "attn_v": r"v|v_proj|value|to_v|v_lin|(\w+_)?qkv(_proj)?|query_key_value|c_attn|kv_b_proj",
    "attn_q": r"q|q_proj|query|to_q|q_lin",
    "attn_k": r"k|k_proj|key|to_k|k_lin",
    "attn_output": r"o|o_proj|to_out\.0|out_lin|(self_)?att(n|ention)\.(out_proj|c_proj|(output\.)?dense)",
    "ffn_down": r"down|down_proj|wo|w2|fc2|lin2|fc_out|dense_4h_to_h|mlp\.c_proj|output\.dense|net\.2",
    "ffn_up": r"(gate|up|gate_up)_proj|wi(_\d)?|w[13]|fc1|lin1|fc_in|dense_h_to_4h|c_fc|intermediate\.dense",
}
_SENSITIVE = re.compile(r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate|per_layer_model_projection)$")
_SMALL_TABLE = re.compile(r"pos|wpe|type|relative")


class Place(NamedTuple):
    """Where a module holds a tensor."""

    path: str
    module: Any
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    @property
    def label(self) -> str:
        return (self.path or "the model") if self.name == "weight" else self.key

    @property
    def is_packable(self) -> bool:
        return kinds.is_layer(self.module) or (
            self.name in kinds.PROJECTIONS and kinds.is_experts(self.module)
        )


def checked_format(name: str) -> str:
    """A format or a mix. A name that could be either, such as q4_k, is the format."""
    mix = MIXES.get(str(name).lower())
    if mix and mix.base in FORMATS and mix.name not in FORMATS:
        return mix.name
    return FORMATS[name].name


class FormatChoice:
    """`chosen` has the format of each weight to pack, with every place that holds it."""

    def __init__(self, model: nn.Module, format: str, skip: str | Collection[str]) -> None:
        self._format = checked_format(format)
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.shortfalls: dict[str, list[str]] = defaultdict(list)  # of a calibration
        self.chosen: list[tuple[list[Place], str]] = []
        modules = dict(model.named_modules(remove_duplicate=False))
        skipped = _matching(modules, [skip] if isinstance(skip, str) else skip)
        groups = [group for group in holders(modules) if not skipped.issuperset(each.path for each in group)]
        packable = [group for group in groups if self._admit(group, skipped)]
        for group, (wanted, fitting) in zip(packable, self._choices(model, packable), strict=True):
            if fitting != wanted:
                cols = _columns(group)
                self._note(
                    f"{fitting or 'left in float'}, as {cols} columns are no multiple of its block", group
                )
            if fitting:
                self.chosen.append((group, fitting))

    def warn(self) -> None:
        for lack, notes in ((f"in {self._format}", self.notes), ("fully calibrated", self.shortfalls)):
            if notes:
                lines = [f"  {note}: {', '.join(names)}" for note, names in notes.items()]
                warnings.warn("\n".join([f"some layers are not {lack}:", *lines]), stacklevel=3)

    def _note(self, note: str, group: list[Place]) -> None:
        self.notes[note] += [place.label for place in group]

    def _admit(self, group: list[Place], skipped: set[str]) -> bool:
        if not any(place.is_packable for place in group):
            obstacle = "no packed layer takes it"
            if not _is_matrix(group[0]):
                return False
        elif (
            any(place.path in skipped or not place.is_packable for place in group)
            or len({kinds.is_conv1d(place.module) for place in group}) > 1
        ):
            obstacle = "the weight is tied to one that stays float"
        else:
            found = (kinds.obstacle(place.module) for place in group if place.name == "weight")
            obstacle = next(filter(None, found), "")
        if not obstacle and self._format not in FORMATS and _mix_keeps(group[0]):
            obstacle = "a mix keeps such small and sensitive layers"
        if obstacle:
            self._note(f"left in float, as {obstacle}", group)
        return not obstacle

    def _choices(self, model: Any, groups: list[list[Place]]) -> list[tensor_types.Choice]:
        tables = [each.module for group in groups for each in group if isinstance(each.module, nn.Embedding)]
        tokens = max(tables, key=lambda table: table.num_embeddings, default=None)  # the first, of equals
        names = [_gguf_name(group, number, tokens) for number, group in enumerate(groups)]
        stacks = [
            len(weight) for (place, *_) in groups if (weight := getattr(place.module, place.name)).ndim == 3
        ]
        config: Any = getattr(model, "config", None)
        # As a dict, since a config refuses to give a setting that differs between its layers.
        settings = config.get_text_config().to_dict() if hasattr(config, "get_text_config") else {}
        counts = {
            "attention.head_count": settings.get("num_attention_heads"),
            "attention.head_count_kv": settings.get("num_key_value_heads"),
            "expert_count": max(stacks, default=0),
        }
        family = settings.get("model_type", "")
        metadata = {f"{family}.{key}": count for key, count in counts.items() if isinstance(count, int)}
        return tensor_types.choose(
            self._format if self._format in FORMATS else MIXES[self._format],
            list(zip(names, map(_columns, groups), strict=True)),
            metadata | {"general.architecture": family},
        )


def _columns(group: list[Place]) -> int:
    return kinds.matrices(group[0].module, group[0].name)[0].shape[-1]


def holders(modules: dict[str, nn.Module]) -> list[list[Place]]:
    """For each tensor, the places that hold it. A layer counts for its weight alone."""
    found = defaultdict(list)
    for path, module in modules.items():
        held = private.own_parameters(module)
        if kinds.is_layer(module):
            held = {"weight": kinds.stored(module).get("weight", module)}
        for name, tensor in held.items():
            if tensor is not None:
                found[id(tensor)].append(Place(path, module, name))
    return list(found.values())


def _matching(names: Collection[str], patterns: Collection[str]) -> set[str]:
    """The modules that a pattern names, and those inside them."""
    found = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")):
            raise ValueError(f"skip has {pattern!r}, which matches no module's name")
        found.update(matches)
    return found


def _is_matrix(place: Place) -> bool:
    tensor = getattr(place.module, place.name)
    if nn.parameter.is_lazy(tensor) or place.name.endswith("bias"):
        return False
    return tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1


def _mix_keeps(place: Place) -> bool:
    if isinstance(place.module, nn.Embedding):
        return bool(_SMALL_TABLE.search(place.path.rpartition(".")[2]))
    return isinstance(place.module, nn.Linear) and bool(_SENSITIVE.search(place.path))


def _gguf_name(group: list[Place], number: int, tokens: nn.Module | None) -> str:
    """One that says what a mix asks about. `number` keeps an encoder's apart from a decoder's."""
    place = group[0]
    if any(each.module is tokens for each in group):
        return "token_embd.weight"
    if place.path.endswith("embed_tokens_per_layer"):
        return "per_layer_token_embd.weight"
    if place.path.rpartition(".")[2] in ("lm_head", "embed_out", "output") and place.path.count(".") < 2:
        return "output.weight"
    stem = place.key.removesuffix(".weight")
    role = next((role for role, names in _ROLES.items() if re.search(rf"(^|\.)({names})$", stem)), "other")
    layer = next(filter(str.isdecimal, stem.split(".")), "0")
    return f"{number}.blk.{layer}.{role}{'_exps' * (getattr(place.module, place.name).ndim == 3)}.weight"

"""From a model's tensors under transformers' names to a file's, without reading any matrix."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from qbench._families.family import Family
from qbench._families.parts import OUTPUT, Part
from qbench._families.settings import Config
from qbench.gguf import _lazy, _spec
from qbench.gguf._lazy import LazyTensor
from qbench.gguf._writer import row_chunks

HEAD = "lm_head.weight"
_PREFIX = re.compile(r"^((model|language_model|text_model|bert|roberta)\.)*")
# Tables that old checkpoints hold, and the parts for images and sound.
_NOT_OF_THE_TEXT_MODEL = re.compile(
    r".*rotary_emb\.inv_freq|image_newline"
    r"|(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|connector)\..*"
)
_GATE_OR_UP = re.compile(r"\.(gate|up)_proj\.weight$")
OLDER_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}  # of an expert's projections
_F32, _Q8_0 = _spec.PLAIN["f32"], _spec.TYPES_BY_NAME["q8_0"]


def tensors_for_file(family: Family, config: Config, given: Iterable[LazyTensor]) -> list[LazyTensor]:
    """All of a file's, but for those that come from the config. A missing or an extra one is an error."""
    return arranged_for_file(family, config, of_text_model(family, config, given))


def arranged_for_file(family: Family, config: Config, tensors: dict[str, LazyTensor]) -> list[LazyTensor]:
    """As `tensors_for_file`, from tensors by their `short_name`."""
    stored, parts = _Stored(family, family.completed(config, dict(tensors))), family.parts(config)
    if config["tie_word_embeddings"] and not family.is_embedder and tie(stored.tensors, _name(parts[0])):
        del stored.tensors[HEAD]
        parts = [part for part in parts if part.stem != OUTPUT]
    found = []
    for part in parts:
        # A loaded model has the biases that its file had.
        has_bias = part.has_bias or (part.attribute == "weight" and _name(part.bias) in stored.tensors)
        for each in (part, part.bias) if has_bias else (part,):
            found.append(_for_file(each, stored.take(each), config))
    if extra := [tensor.name for name, tensor in stored.tensors.items() if name not in stored.used]:
        raise ValueError(f"GGUF's {family.architecture} has no place for the tensor {extra[0]!r}")
    return found


def of_text_model(family: Family, config: Config, given: Iterable[LazyTensor]) -> dict[str, LazyTensor]:
    """By `short_name`, and without those that have none."""
    found: dict[str, LazyTensor] = {}
    for tensor in given:
        name = short_name(family, config, tensor.name)
        if name and not _equal(other := found.setdefault(name, tensor), tensor):
            raise ValueError(f"{other.name!r} and {tensor.name!r} are one tensor's names, but differ")
    return found


def short_name(family: Family, config: Config, name: str) -> str | None:
    """A tensor's name within the text model, whatever holds that. None if the text model does without it."""
    name = _PREFIX.sub("", name)
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return None if name.startswith(family.spare(config)) or _NOT_OF_THE_TEXT_MODEL.fullmatch(name) else name


def tie(tensors: dict[str, LazyTensor], embedding: str) -> bool:
    """Whether the head is the embedding. A tied pair may be saved under either name, and then gets both."""
    if not (either := tensors.get(embedding) or tensors.get(HEAD)):
        return False
    return _equal(tensors.setdefault(embedding, either), tensors.setdefault(HEAD, either))


def check_holds_weights(tensor: LazyTensor) -> None:
    if isinstance(tensor.type, _spec.Plain) and tensor.type.name not in _spec.FLOATS:
        raise ValueError(f"{tensor.name!r} is {tensor.type.name}, not one of {', '.join(_spec.FLOATS)}")


def widened(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.name, _F32, tensor.shape, lambda rows: tensor.floats(tensor.read(rows)))


def tables_for_file(family: Family, config: Config) -> Iterator[LazyTensor]:
    return (LazyTensor.of(name, values) for name, values in family.tables(config).items())


def _name(part: Part) -> str:
    return _PREFIX.sub("", part.target)


class _Stored:
    def __init__(self, family: Family, tensors: dict[str, LazyTensor]) -> None:
        self.tensors = tensors
        self.used: set[str] = set()
        self._interleaves = family.interleaves_experts

    def take(self, part: Part) -> LazyTensor:
        name = _name(part)
        if skipped := part.skipped_rows:
            whole = self._named(name, (skipped + part.shape[0], part.shape[1]))
            return whole.picked(whole.numbered_rows()[skipped:])
        if name not in self.tensors:
            if part.stem.endswith("_exps") and part.suffix != ".scale":
                return self._experts(part)
            if (fused := _GATE_OR_UP.sub(".gate_up_proj.weight", name)) in self.tensors:
                both = self._named(fused, (2 * part.shape[0], part.shape[1]))
                return both.picked(both.numbered_rows().reshape(2, -1)[int(".up_proj." in name)])
        return self._named(name, part.shape)

    def _named(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if not (found := self.tensors.get(name)):
            raise ValueError(f"the tensor {name!r} is missing")
        if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"{found.name!r} has the shape {found.shape}, but the config implies {shape}")
        check_holds_weights(found)
        self.used.add(name)
        return found

    def _experts(self, part: Part) -> LazyTensor:
        """They may be stored one by one, or all in one tensor, with gate and up together."""
        experts, role, kind = _name(part).rsplit(".", 2)
        (count, rows, *cols), is_bias = part.shape, kind == "bias"
        if is_bias and f"{experts}.{role}_bias" in self.tensors:
            return self._named(f"{experts}.{role}_bias", part.shape)
        for each in (f"{role}_proj", OLDER_NAMES[role]):
            if f"{experts}.0.{each}.{kind}" in self.tensors:
                single = [self._named(f"{experts}.{n}.{each}.{kind}", part.shape[1:]) for n in range(count)]
                are_alike = len({tensor.type.name for tensor in single}) == 1
                return _lazy.joined(single if are_alike else list(map(widened, single)), part.shape)
        name = f"{experts}.{'down' if role == 'down' else 'gate_up'}_proj{'_bias' * is_bias}"
        shape = (count, rows if role == "down" else 2 * rows, *cols)
        is_plain = name in self.tensors and isinstance(self.tensors[name].type, _spec.Plain)
        if self._interleaves and is_plain and not is_bias:
            both = _lazy.transposed(self._named(name, (count, shape[2], shape[1])))
        else:
            both = self._named(name, shape)
        if role == "down":
            return both
        half = int(role == "up")
        own = slice(half, None, 2) if self._interleaves else slice(half * rows, (half + 1) * rows)
        return (
            LazyTensor.of(name, both.whole()[:, own])
            if is_bias
            else both.picked(both.numbered_rows()[:, own])
        )


def _for_file(part: Part, tensor: LazyTensor, config: Config) -> LazyTensor:
    order = part.rows_in_file(config)
    if len(part.shape) == 1 or part.is_float32:
        small = tensor

        def read(rows: slice) -> np.ndarray:
            values = small.whole().reshape(part.shape)
            values = part.transform.to_file(values) if part.transform else values
            return (values if order is None else values[order.argsort()]).reshape(-1, part.shape[-1])[rows]

        return LazyTensor(part.name, _F32, part.shape, read)
    if order is not None:
        tensor = tensor.picked(order.argsort())
    if part.column_groups:
        tensor = _regrouped(tensor, part.column_groups)
    return dataclasses.replace(tensor, name=part.name, shape=part.shape)


def _regrouped(tensor: LazyTensor, groups: tuple[int, int]) -> LazyTensor:
    if _lazy.can_regroup(tensor.type, tensor.shape[-1], groups):
        return dataclasses.replace(tensor, read=lambda rows: _lazy.regrouped(tensor.read(rows), groups))

    def read(rows: slice) -> np.ndarray:
        """A block spans groups, so the weights are encoded again, in the format that loses least."""
        weights = _lazy.regrouped(tensor.floats(tensor.read(rows)), groups)
        return LazyTensor.of(tensor.name, weights).converted(weights, _Q8_0)

    return LazyTensor(tensor.name, _Q8_0, tensor.shape, read)


def _equal(one: LazyTensor, other: LazyTensor) -> bool:
    if one.read == other.read or one.shape != other.shape or len(one.shape) != 2:
        return one.read == other.read
    return all(np.array_equal(one.read(rows), other.read(rows)) for rows in row_chunks(*one.shape))

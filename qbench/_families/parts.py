"""A model's tensors: what each is called in GGUF and in transformers, and how the two differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qbench._families.settings import Config

EMBEDDING, OUTPUT = "token_embd", "output"
PROJECTIONS = ("gate", "up", "down")  # of experts
# A file may hold these parts of a layer as one tensor, with the rows of each after those of the last.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class Transform(NamedTuple):
    to_file: Callable[[np.ndarray], np.ndarray]
    from_file: Callable[[np.ndarray], np.ndarray]


# For norms that multiply by 1 + weight in transformers, and by the weight alone in llama.cpp.
PLUS_ONE = Transform(lambda values: values + 1, lambda values: values - 1)


@dataclass(frozen=True)
class Part:
    """A tensor of a module. Its shape is the file's, which transformers' may exceed by dimensions of 1."""

    stem: str  # in GGUF, before the suffix
    module: str  # in transformers. Experts are three modules, as in a packed model
    shape: tuple[int, ...]
    has_bias: bool = False  # in a checkpoint; in a file, a linear layer simply has one or not
    # For each of so many rows in transformers, which row of the file it is.
    row_order: Callable[[int, Config], np.ndarray] | None = None
    # With (a, b), the columns are a x b groups in transformers, and b x a in the file.
    column_groups: tuple[int, int] | None = None
    transform: Transform | None = None
    is_float32: bool = False  # a matrix that llama.cpp wants so, as it does every vector
    attribute: str = "weight"
    suffix: str = ".weight"
    skipped_rows: int = 0  # at the start of transformers' table, which the file lacks. They load as zeros

    @property
    def name(self) -> str:
        return self.stem + self.suffix

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def bias(self) -> Part:
        return Part(
            self.stem, self.module, self.shape[:-1] or self.shape, False, self.row_order,
            is_float32=True, attribute="bias", suffix=".bias",
        )  # fmt: skip

    def rows_in_file(self, config: Config) -> np.ndarray | None:
        return self.row_order(self.shape[0], config) if self.row_order else None

    def from_file(self, values: np.ndarray, config: Config) -> np.ndarray:
        """A file's float values as the model holds them, except that columns are not regrouped."""
        values = self.transform.from_file(values) if self.transform else values
        values = np.pad(values, ((self.skipped_rows, 0), (0, 0))) if self.skipped_rows else values
        return values if (order := self.rows_in_file(config)) is None else values[order]


@dataclass(frozen=True)
class Pairing:
    """Projections in one module with only steps within a head or a channel between `first` and `last`.

    So the ranks of a sharded model can each take some heads or channels, and communicate once.
    """

    first: tuple[str, ...]
    last: str
    heads_of: str = ""  # the projection with the fewest heads, which cannot be divided; empty for channels
    norms: tuple[str, ...] = ()  # that all heads share


def changed(parts: list[Part], stems: str, **fields: Any) -> list[Part]:
    """With other fields in the parts that `stems` names, separated by spaces."""
    return [dataclasses.replace(part, **fields) if part.stem in stems.split() else part for part in parts]


def without(parts: list[Part], stems: str) -> list[Part]:
    return [part for part in parts if part.stem not in stems.split()]


def norms_plus_one(parts: list[Part]) -> list[Part]:
    """transformers calls every such norm `layernorm`, `q_norm` or `k_norm`, or else the model's `norm`."""
    endings = ("layernorm", "_norm", "model.norm")
    return [dataclasses.replace(p, transform=PLUS_ONE) if p.module.endswith(endings) else p for p in parts]


def head_norms(size: int, name: str = "norm") -> list[Part]:
    return [Part(f"attn_{side}_norm", f"self_attn.{side}_{name}", (size,)) for side in "qk"]


def gated(module: str, width: int, hidden: int, ending: str = "") -> list[Part]:
    return [
        Part(f"ffn_{role}{ending}", f"{module}.{role}_proj", _projection(role, width, hidden))
        for role in PROJECTIONS
    ]


def mixture(router: str, experts: str, count: int, width: int, hidden: int) -> list[Part]:
    return [
        Part("ffn_gate_inp", router, (count, width), is_float32=True),
        *(
            Part(f"ffn_{role}_exps", f"{experts}.{role}", (count, *_projection(role, width, hidden)))
            for role in PROJECTIONS
        ),
    ]


def _projection(role: str, width: int, hidden: int) -> tuple[int, int]:
    return (width, hidden) if role == "down" else (hidden, width)


def fusions(parts: list[Part], names: Collection[str]) -> Iterator[tuple[str, list[Part]]]:
    """The fused tensors among `names`, each with the parts, biases or scales that it holds."""
    scales = [dataclasses.replace(part, suffix=".scale") for part in parts]
    by_name = {part.name: part for part in (*scales, *(part.bias for part in parts), *parts)}
    for name in names:
        *layer, stem, suffix = ["", *name.split(".")]
        members = [".".join([*layer[1:], member, suffix]) for member in _FUSED.get(stem, ())]
        if members and name not in by_name and all(member in by_name for member in members):
            yield name, [by_name[member] for member in members]


def with_same_input(name: str) -> list[str]:
    """This tensor's name, and then those of the tensors that it is a part of, or that are parts of it."""
    *layer, stem, suffix = ["", *name.split(".")]
    wholes = [whole for whole, members in _FUSED.items() if stem in members]
    return [name, *(".".join([*layer[1:], each, suffix]) for each in (*wholes, *_FUSED.get(stem, ())))]

"""qbench's own keys, which say what a checkpoint's tokenizer does where GGUF's cannot.

They hold the stages of a tokenizer.json around the file's own vocabulary. llama.cpp ignores them.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PIPELINE, MERGES = "tokenizer.qbench.pipeline", "tokenizer.qbench.merges"
VERSION = 1
STAGES = ("normalizer", "pre_tokenizer", "post_processor")
TOKEN_NAME = re.compile(r"\b[a-z]\w{0,40}_token\b")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token
LONGEST_WORD = 1000  # for WordPiece, whose time grows with the cube of a word's length

_MOST_STEPS, _MOST_GROWTH, _LONGEST_PATTERN = 64, 1024, 4096
_REPEAT = 1000  # what `*` and `+` count as
_MOST_PATHS = 100 * _REPEAT**2  # so two repeats in a row, as GPT-4o's pattern has, but not three
_PATTERN_PART = re.compile(
    r"(?P<open>\((?:\?(?:[=!>]|<[=!]|[im]*:))?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<repeat>(?:[?*+]|\{(?=,?\d)(?P<least>\d*)(?P<comma>,?)(?P<most>\d*)\})[?+]?)"
    r"|(?P<call>\\[1-9gk])|\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|\[(?:\\.|[^]\\])*\]|[^]\\])*+\]|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class Pipeline:
    """Whatever it leaves out is as in llama.cpp."""

    stages: dict[str, Any] = field(default_factory=dict)  # as in tokenizer.json
    options: dict[str, Any] = field(default_factory=dict)  # of the model, such as ignore_merges
    spellings: dict[int, str] = field(default_factory=dict)  # of the tokens that GGUF spells otherwise
    # The flags of the tokens that are matched in a text, and None for those that only llama.cpp matches.
    added: dict[int, dict[str, bool] | None] = field(default_factory=dict)
    # The first and last token by GGUF's keys, when this was written. A later edit of those keys counts.
    frame: tuple[int | None, ...] = ()
    max_length: int | None = None
    merges: np.ndarray | None = None  # pairs of ids
    # The chat templates' variables, such as bos_token, where GGUF's keys say otherwise. None is undefined.
    named: dict[str, int | None] = field(default_factory=dict)

    @classmethod
    def read(cls, metadata: Mapping[str, Any], size: int) -> Pipeline:
        """For a vocabulary of `size` tokens."""
        if PIPELINE not in metadata:
            return cls()
        try:
            held = json.loads(metadata[PIPELINE])
            if held["version"] != VERSION:
                raise ValueError(f"its version is {held['version']!r:.20}, and this qbench reads {VERSION}")
            added = {
                at: None if flags is None else {flag: flag in flags for flag in FLAGS}
                for flags, ids in held["added"]
                for at in ids
            }
            self = cls(
                {name: held[name] for name in STAGES if name in held},
                dict(held["options"]),
                dict(held["spellings"]),
                added,
                tuple(held["frame"]),
                held["max_length"],
                metadata[MERGES].reshape(-1, 2) if MERGES in metadata else None,
                dict(held.get("named", {})),
            )
            self._check(size)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = error if isinstance(error, ValueError) else f"it is malformed: {error!r}"
            raise ValueError(f"cannot read {PIPELINE}: {cause}") from None
        return self

    def as_metadata(self) -> dict[str, Any]:
        groups: dict[tuple[str, ...] | None, list[int]] = {}
        for at, flags in sorted(self.added.items()):
            groups.setdefault(None if flags is None else tuple(filter(flags.get, FLAGS)), []).append(at)
        held = {
            "version": VERSION,
            **self.stages,
            "options": self.options,
            "spellings": sorted(self.spellings.items()),
            "added": list(groups.items()),
            "frame": self.frame,
            "max_length": self.max_length,
            **({"named": self.named} if self.named else {}),
        }
        merges = {} if self.merges is None else {MERGES: self.merges.ravel()}
        return {PIPELINE: json.dumps(held, separators=(",", ":"))} | merges

    def _check(self, size: int) -> None:
        ids = [*self.spellings, *self.added, *(at for at in self.named.values() if at is not None)]
        ids += [] if self.merges is None or not self.merges.size else [self.merges.min(), self.merges.max()]
        if not all(isinstance(at, int | np.integer) and 0 <= at < size for at in ids):
            raise ValueError(f"it names a token that is not among the file's {size:,}")
        if not all(map(TOKEN_NAME.fullmatch, self.named)):
            raise ValueError("it gives a token a name that is not like bos_token")
        if self.options.get("max_input_chars_per_word", 0) > LONGEST_WORD or "dropout" in self.options:
            raise ValueError("its options would make tokenizing slow or random")
        if self.max_length is not None and not (type(self.max_length) is int and self.max_length > 0):
            raise ValueError("its max_length is not a positive integer")
        if not is_bounded(self.stages):
            raise ValueError("its steps could take time or memory out of proportion to a text")


def without_pipeline(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in (PIPELINE, MERGES)}


def state_of(stage: Any) -> dict[str, Any] | None:
    """A part of a `tokenizers.Tokenizer` as tokenizer.json has it."""
    return None if stage is None else json.loads(stage.__getstate__())


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a normalizer, a pre-tokenizer or a post-processor."""
    if stage and stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
        return [step for part in inner for step in steps_of(part)]
    return [stage] if stage else []


def is_bounded(stages: Mapping[str, Any]) -> bool:
    """They come from a stranger's file, and nothing can stop them once they run."""
    steps = [step for stage in stages.values() for step in steps_of(stage)]
    patterns = [step["pattern"]["Regex"] for step in steps if "Regex" in step.get("pattern", ())]
    return (
        len(steps) <= _MOST_STEPS
        and math.prod(map(_growth, steps)) <= _MOST_GROWTH
        and all(len(pattern) <= _LONGEST_PATTERN and _paths(pattern) <= _MOST_PATHS for pattern in patterns)
    )


def _growth(step: dict[str, Any]) -> float:
    """How many times longer a step can make a text."""
    if step["type"] == "Replace" and (old := step["pattern"].get("String")):
        return max(1, len(step["content"]) / len(old))
    if step["type"] == "TemplateProcessing":
        return max(sum("Sequence" in part for part in step[kind]) for kind in ("single", "pair")) or 1
    fixed = {"ByteLevel": 4, "Precompiled": 18, "Metaspace": 2, "BertNormalizer": 3}
    return fixed.get(step["type"], 1 + len(step.get("content", "") + step.get("prepend", "")))


def _paths(pattern: str) -> float:
    """About how many ways a backtracking matcher may try at one place in a text."""
    groups: list[list[list[float]]] = [[[]]]  # each open group's alternatives, and the paths of their parts
    for part in _PATTERN_PART.finditer(pattern):
        row = groups[-1][-1]
        if part["call"] or (part["repeat"] and not row) or (part["close"] and len(groups) == 1):
            return math.inf
        if part["open"]:
            groups.append([[]])
        elif part["close"]:
            inner = sum(map(math.prod, groups.pop()))
            groups[-1][-1].append(inner)
        elif part["bar"]:
            groups[-1].append([])
        elif part["repeat"]:
            sign, least = part["repeat"][0], int(part["least"] or 0)
            most = (
                1
                if sign == "?"
                else int(part["most"] or (least if sign == "{" and not part["comma"] else _REPEAT))
            )
            is_nested = row[-1] > 1 and most > 1
            row[-1] = math.inf if is_nested else row[-1] * (abs(most - least) + 1)
        else:
            row.append(1.0)
    return sum(map(math.prod, groups[0])) if len(groups) == 1 else math.inf

"""Answers that follow a JSON Schema. llguidance says which tokens may come next."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from qbench._errors import import_for_models
from qbench._families.tokens.codec import Codec
from qbench_kernels.graph.masking import mask_logits

# The layout of json.dumps. With no choice of blanks, none can run on, and more tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEVER = b"\xff"  # llguidance's mark for a token that is no text
_EXACT_INTEGERS = 2**53  # llguidance holds numbers as float64
_MARGIN = 1e-14  # of an exclusive bound
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KEPT_GRAMMARS = 32
_AROUND_THE_CAUSE = re.compile(r"\Aat .*?: failed to compile JSON schema: |\n +1 \| start.*", re.DOTALL)


class Grammars:
    """The grammars of one vocabulary. Threads may share it, and each `Grammar`."""

    def __init__(self, codec: Codec, vocabulary_size: int, end_tokens: Collection[int]) -> None:
        self._library = library = import_for_models("llguidance")
        self._adds_space, self._ends = codec.words_start_with_a_space, frozenset(end_tokens)
        speller = _Speller(codec, vocabulary_size, self._ends)
        self._tokenizer = library.LLTokenizer(
            library.TokenizerWrapper(speller),
            eos_token=[speller.eos_token_id, *self._ends],
            slices=library.LLTokenizer.json_slices(),
        )
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def compile(self, schema: Mapping[str, Any] | str) -> Grammar:
        """`schema` is a mapping or JSON text. What cannot be enforced is a ValueError."""
        if not isinstance(schema, Mapping | str):
            raise TypeError(f"schema must be a dict or JSON text, not {type(schema).__name__}")
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema, default=_as_dict)
            return self._compiled(text.removeprefix("\ufeff"))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            cause = f"it is not valid JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"cannot use the schema: {cause}") from None

    def _compile(self, text: str) -> Grammar:
        schema = _enforceable(json.loads(text))
        if schema is not True and not isinstance(schema, dict):
            raise ValueError(f"it must be a JSON object, not {text:.40}")
        schema = ({} if schema is True else schema) | {"x-guidance": _LAYOUT}
        # A SentencePiece model starts its answer with a space, as it does any word.
        start = '" "? ' * self._adds_space
        source = f"start: {start}value\nvalue: %json {json.dumps(schema, allow_nan=False)}"
        limits = self._library.LLParserLimits(verbose_errors=False)
        matcher = self._library.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(_AROUND_THE_CAUSE.sub("", matcher.get_error()))
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise ValueError("no JSON fits it")
        return Grammar(matcher, self._ends)


class Grammar:
    def __init__(self, matcher: Any, ends: frozenset[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def start(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._ends)


class Constraint:
    """Where one answer stands in its grammar. What it allows depends only on the tokens so far."""

    def __init__(self, matcher: Any, ends: frozenset[int]) -> None:
        self._matcher, self._ends = matcher, ends
        self.forced: list[int] = matcher.compute_ff_tokens()  # the next tokens, if they leave no choice

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end token may follow."""
        return bool(self._matcher.is_stopped())

    def mask(self, logits: np.ndarray) -> None:
        """Set the forbidden entries of a float32 row to -inf."""
        if self.forced:
            kept = logits[self.forced[0]]
            logits.fill(-np.inf)
            logits[self.forced[0]] = kept
        else:
            allowed = self._matcher.compute_bitmask()
            self._check()
            mask_logits(logits, allowed)

    def advance(self, token: int) -> None:
        is_taken = self._try(token)
        self._check()
        if not is_taken:
            raise ValueError(f"the schema does not allow the token {token} here")

    def _try(self, token: int) -> bool:
        if self.is_complete:
            return token in self._ends
        if self.forced and token != self.forced[0]:
            return False
        if is_taken := bool(self._matcher.try_consume_tokens([token])):
            self.forced = self.forced[1:] or self._matcher.compute_ff_tokens()
        return is_taken

    def _check(self) -> None:
        if self._matcher.is_error():  # it then allows only an end token, as if the answer were whole
            raise ValueError(f"cannot follow the schema any further: {self._matcher.get_error()}")


class _Speller:
    """The vocabulary as llguidance takes it."""

    bos_token_id = None

    def __init__(self, codec: Codec, size: int, ends: frozenset[int]) -> None:
        known = codec.token_bytes()[:size]
        # One more than the model has, since llguidance needs an end token and a file may name none.
        self.tokens = [data or _NEVER for data in known] + [_NEVER] * (size + 1 - len(known))
        self.eos_token_id = size
        for token in ends:
            self.tokens[token] = _NEVER
        self._codec, self._ids = codec, {data: at for at, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens that the model would write for a text that the grammar forces."""
        # After a character that joins nothing, since the start of a text may get a space.
        before = "\x02" if self._codec.words_start_with_a_space else "\n"
        ids = self._codec.encode_part(before + data.decode(errors="replace"))
        start, length = len(ids), 0
        while start and length < len(data) and ids[start - 1] < len(self.tokens):
            start -= 1
            length += len(self.tokens[ids[start]])
        if b"".join(self.tokens[at] for at in ids[start:]) == data:
            return ids[start:]
        return self._longest_first(data)  # the tokenizer changes this text, or finds a special token in it

    def _longest_first(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._ids), None)) is None:
                break  # no token has this byte, and llguidance finds the dead end
            ids.append(self._ids[data[start:end]])
            start = end
        return ids


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}, which is not JSON")
    return dict(value)


def _enforceable(schema: Any) -> Any:
    """Mends or refuses what llguidance accepts, but lets an answer break."""
    if not isinstance(schema, dict):
        return list(map(_enforceable, schema)) if isinstance(schema, list) else schema
    schema = dict(schema)
    for key, value in schema.items():
        if key in ("const", "enum"):
            json.loads(json.dumps(value), parse_int=_check_is_exact)
        elif key in _BY_NAME and isinstance(value, dict):
            schema[key] = {name: _enforceable(each) for name, each in value.items()}
        elif key not in ("default", "examples"):
            schema[key] = _enforceable(value)
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise ValueError("minProperties cannot be enforced, since an answer could repeat a key")
    # It lets some numbers equal an exclusive bound, and others come so close that they are read as equal.
    for key, sign, tighter in (("minimum", 1, max), ("maximum", -1, min)):
        if type(bound := schema.get(f"exclusive{key.title()}")) in (int, float):
            inside = float(f"{bound + sign * _MARGIN * (abs(bound) or 1):.15g}")
            schema[key] = tighter(schema.get(key, inside), inside)
    return schema


def _check_is_exact(digits: str) -> None:
    if abs(int(digits)) > _EXACT_INTEGERS:
        raise ValueError(f"the constant {digits:.40} is past the limit of 2**53")

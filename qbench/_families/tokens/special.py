"""The tokens with a role: those that a file names, and those that llama.cpp knows by their text."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

PREFIX = "tokenizer.ggml."
# From transformers' word for a role to GGUF's, whose spelling of "separator" is its own.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# Not a key of llama.cpp's, which has room for three end tokens beside those that it knows by text.
ALL_ENDS = "eos_token_ids"

_DEFAULTS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
_BAR, _SPACE = "\uff5c", "\u2581"  # DeepSeek writes its markers with these
END_TEXTS = {
    *(
        "</s>",
        "<eos>",
        "[EOS]",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|end|>",
        "<|im_end|>",
        "<|ifm|im_end|>",
    ),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<turn|>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<end_of_utterance>"),
    f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>",
}
# The markers of infilling, for a file that does not give their ids. The last three roles end a text.
_INFILL = {
    role: (f"<|fim_{word}|>", f"<fim-{word}>", f"<fim_{word}>", f"<|code_{word}|>", f"<|{word}|>",
           f"<|plamo:fim_{word}|>", f"<{short}>", f"{_SPACE}<{short}>", f"<{_BAR}fim{_SPACE}{other}{_BAR}>")
    for role, word, short, other in (
        ("fim_pre", "prefix", "PRE", "begin"), ("fim_suf", "suffix", "SUF", "hole"),
        ("fim_mid", "middle", "MID", "end"),
    )
} | {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}  # fmt: skip
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")  # which a reader of gpt-oss needs
_FLINT_ENDS = ("<|user|>", "<|observation|>")
_HTML_SIGNS = ("<|tool_response>", '<rfl:parameter name="')  # where one is a token, </s> is an HTML tag
_TEXTS = {*END_TEXTS, *_HARMONY, *_FLINT_ENDS, *_HTML_SIGNS, *(t for ts in _INFILL.values() for t in ts)}


class TokenType(IntEnum):
    """GGUF's numbers. The `gguf` package has them too, but is slow to import."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class SpecialTokens:
    """Among the first `size` tokens. What is damaged counts as absent: a model loads without a tokenizer."""

    def __init__(self, metadata: Mapping[str, Any], size: int) -> None:
        self._metadata, self._size = metadata, size
        tokens, model = metadata.get(f"{PREFIX}tokens"), str(metadata.get(f"{PREFIX}model"))
        tokens = tokens[:size] if isinstance(tokens, list) else []
        self._found = {text: at for at, text in enumerate(tokens) if type(text) is str and text in _TEXTS}
        self.defaults = {role: at for role, at in _DEFAULTS.get(model, {}).items() if at < len(tokens)}
        self.types: dict[int, TokenType] = {}  # which take the place of the file's
        ends = self._ends_by_text()
        self.roles = self._roles(model)
        listed = metadata.get(f"{PREFIX}{ALL_ENDS}")
        listed = list(map(self._checked, listed)) if isinstance(listed, np.ndarray) else []
        ends = [self.roles.get("eos"), self._stated("eot"), self._stated("eom"), *listed, *ends]
        exceptions = self._exceptions()
        self.types |= exceptions
        self.ends = [at for at in dict.fromkeys(ends) if at is not None and at not in exceptions]

    def _checked(self, number: Any) -> int | None:
        return int(number) if isinstance(number, int | np.integer) and 0 <= number < self._size else None

    def _stated(self, key: str) -> int | None:
        return self._checked(self._metadata.get(f"{PREFIX}{key}_token_id"))

    def _roles(self, model: str) -> dict[str, int]:
        stated = {role: at for role, key in ROLES.items() if (at := self._stated(key)) is not None}
        if model != "gpt2":
            return self.defaults | stated
        # BPE's default is Falcon's end token, and in most other vocabularies a comma.
        return {role: at for role, at in self.defaults.items() if at in self.types} | stated

    def _ends_by_text(self) -> list[int | None]:
        found, is_flint = self._found, str(self._metadata.get(f"{PREFIX}pre")) == "flint"
        ends = [at for text, at in found.items() if text in END_TEXTS or (is_flint and text in _FLINT_ENDS)]
        infill = {role: self._stated(role) for role in _INFILL}
        for role, texts in _INFILL.items():
            if infill[role] is None and (some := [found[text] for text in texts if text in found]):
                infill[role], self.types[some[0]] = some[0], TokenType.CONTROL
        self.types |= dict.fromkeys(ends, TokenType.CONTROL)
        self.types |= {found[text]: TokenType.USER_DEFINED for text in _HARMONY if text in found}
        return [*ends, infill["fim_pad"], infill["fim_rep"], infill["fim_sep"]]

    def _exceptions(self) -> dict[int, TokenType]:
        """Tokens that look like ends and are none, with their types."""
        found, exceptions = self._found, {}
        has_calls = found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}
        if has_calls and "<|end|>" in found:  # as in gpt-oss, where it parts the messages of one answer
            exceptions[found["<|end|>"]] = TokenType.USER_DEFINED
        if found.keys() & _HTML_SIGNS and "</s>" in found:
            exceptions[found["</s>"]] = TokenType.NORMAL
        return exceptions


def special_ids(metadata: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """As a transformers config takes them."""
    special = SpecialTokens(metadata, vocabulary)
    return {
        "bos_token_id": special.roles.get("bos"),
        "eos_token_id": special.ends if len(special.ends) > 1 else next(iter(special.ends), None),
        "pad_token_id": special.roles.get("pad"),
    }

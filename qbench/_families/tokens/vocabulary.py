"""A file's `tokenizer.*` keys, checked, and with llama.cpp's defaults for those that it leaves out."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from qbench._families.tokens.named_templates import TEMPLATES
from qbench._families.tokens.pipeline import Pipeline
from qbench._families.tokens.pre_tokenizers import ALWAYS_BOS, PRE_TOKENIZERS, PreTokenizer
from qbench._families.tokens.special import PREFIX, SpecialTokens, TokenType

TEMPLATE = "tokenizer.chat_template"
_MODELS = ("llama", "gpt2", "gemma4", "bert", "t5")
_PHI_3 = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI_3_KEEPS_BLANKS = ("<unk>", "<s>", "<|endoftext|>")


def fitting_name(name: str, added: Mapping[str, bool]) -> str:
    """A general.name by which llama.cpp treats blanks rightly. `added` says which tokens drop them."""
    if 2 * sum(added.values()) > len(added) and added.keys() >= {*_PHI_3_KEEPS_BLANKS}:
        return name if _PHI_3.search(name) else f"{name} (Phi-3)".lstrip()
    return _PHI_3.sub(r"\1 \2", name)


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], *, pipeline: Pipeline | None = None) -> None:
        """`pipeline` takes the place of the file's."""
        self._metadata = metadata
        self.model, self.architecture = self.text("model"), str(metadata.get("general.architecture"))
        if self.model not in _MODELS:
            raise ValueError(f"{PREFIX}model is {self.model!r:.40}, and qbench knows {', '.join(_MODELS)}")
        self.tokens = _usable(self.texts("tokens"))
        self.pipeline = pipeline or Pipeline.read(metadata, len(self.tokens))
        self.types = self.numbers("token_type", TokenType.NORMAL).astype(np.int64)
        special = SpecialTokens(metadata, len(self.tokens))
        self.types[list(special.types)] = list(special.types.values())
        self.roles = special.roles
        self._pre_name = "gemma4" if self.model == "gemma4" else self.text("pre")
        self.has_known_pre_tokenizer = self.model != "gpt2" or self._pre_name in PRE_TOKENIZERS
        self.pre = self._pre_tokenizer() if self.model in ("gpt2", "gemma4") else PreTokenizer(())
        self.first, self.last = self._frame(special.defaults | special.roles)
        self.chat_template = self._chat_template()

    def flag(self, key: str, default: bool) -> bool:
        value = self._metadata.get(PREFIX + key, default)
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{PREFIX}{key} must be true or false, not {value!r:.40}")
        return bool(value)

    def text(self, key: str) -> str:
        if not isinstance(value := self._metadata.get(PREFIX + key, ""), str):
            raise ValueError(f"{PREFIX}{key} must be text, not {value!r:.40}")
        return value

    def texts(self, key: str) -> list[str]:
        values = self._metadata.get(PREFIX + key)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values[:1]):
            raise ValueError(f"{PREFIX}{key} {'is missing' if values is None else 'must be a list of texts'}")
        return values

    def numbers(self, key: str, default: float) -> np.ndarray:
        """One for each token."""
        values = self._metadata.get(PREFIX + key, np.full(len(self.tokens), default))
        if not isinstance(values, np.ndarray) or len(values) < len(self.tokens):
            raise ValueError(f"{PREFIX}{key} must hold a number for each of the {len(self.tokens):,} tokens")
        return values[: len(self.tokens)]

    def data(self, key: str) -> bytes:
        if not isinstance(values := self._metadata.get(PREFIX + key, np.empty(0)), np.ndarray):
            raise ValueError(f"{PREFIX}{key} must hold bytes, not {values!r:.40}")
        return values.tobytes()

    def merges(self) -> list[str]:
        is_optional = self._pre_name == "kimi-k2" and f"{PREFIX}merges" not in self._metadata
        return [] if is_optional else self.texts("merges")

    def of_types(self, *types: TokenType) -> list[int]:
        return np.flatnonzero(np.isin(self.types, types)).tolist()

    def named_roles(self) -> dict[str, int]:
        """As transformers and chat templates name them. The end token pads if no other does."""
        roles = {"pad": self.roles["eos"]} if "eos" in self.roles else {}
        roles |= self.roles | ({"cls": self.roles["bos"]} if self.model == "bert" else {})
        named = {f"{role}_token": at for role, at in roles.items()} | self.pipeline.named
        return {name: at for name, at in named.items() if at is not None}

    @property
    def is_for_encoder(self) -> bool:
        return self.model in ("bert", "t5") or self.architecture in ("bert", "gemma-embedding")

    @property
    def has_token_types(self) -> bool:
        """A RoBERTa with WordPiece has no row for a second type."""
        return self.model == "bert" and not np.array_equal(
            self._metadata.get(f"{PREFIX}token_type_count", 2), 1
        )

    def max_length(self) -> int | None:
        """The tokens that a text is truncated to."""
        context = self._metadata.get(f"{self.architecture}.context_length", 0)
        is_stated = isinstance(context, int | np.integer) and context > 0
        return self.pipeline.max_length or (int(context) if is_stated else None)

    def strips(self, token: str) -> dict[str, bool]:
        """Whether a special token takes the blanks beside it. llama.cpp tells by the model's names."""
        name = str(self._metadata.get("general.name"))
        if self._pre_name in ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert") or (
            self.architecture in ("nomic-bert-moe", "jina-bert-v3")
        ):
            return {"lstrip": token == "<mask>"}
        if _PHI_3.search(name):
            return {"rstrip": token not in _PHI_3_KEEPS_BLANKS}
        return {"lstrip": token == "[MASK]" and "modern-bert" in name.lower()}

    def _chat_template(self) -> str | dict[str, str] | None:
        """As transformers holds it: one text, or several by name."""
        named = {
            key.removeprefix(TEMPLATE)[1:] or "default": template
            for key, template in self._metadata.items()
            if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
        }
        if not all(isinstance(template, str) for template in named.values()):
            raise ValueError(f"{TEMPLATE} must be text")
        named = {name: TEMPLATES.get(template, template) for name, template in named.items()}
        return named if named.keys() - {"default"} else named.get("default")

    def _pre_tokenizer(self) -> PreTokenizer:
        if not self.has_known_pre_tokenizer and "pre_tokenizer" not in self.pipeline.stages:
            if self._pre_name:
                raise ValueError(
                    f"its pre-tokenizer ({PREFIX}pre) is {self._pre_name!r:.40}, which qbench lacks. "
                    "Convert the model's checkpoint with qbench quantize, which keeps its own"
                )
            warnings.warn(
                f"the pre-tokenizer ({PREFIX}pre) is missing. Text is cut into words as by llama.cpp's "
                "'default', so its tokens may not be those that the model was trained on",
                stacklevel=4,
            )
        return PRE_TOKENIZERS.get(self._pre_name, PRE_TOKENIZERS["default"])

    def _frame(self, ids: dict[str, int]) -> tuple[int | None, int | None]:
        """The tokens that go before and after a text."""
        if self.model == "bert":
            roles = ["bos", "sep"]
        else:
            adds_bos = self.flag("add_bos_token", self.model == "llama" or self.pre.adds_bos)
            adds_eos = self.flag("add_eos_token", self.model == "t5")
            roles = ["bos" * (adds_bos or self._pre_name in ALWAYS_BOS), "eos" * adds_eos]
        if missing := [role for role in roles if role and role not in ids]:
            raise ValueError(f"each text is to get a {missing[0].upper()} token, but none is named")
        return ids.get(roles[0]), ids.get(roles[1])


def _usable(tokens: list[str]) -> list[str]:
    """With a name for each token that is empty, or no UTF-8, which no text could give."""
    if not tokens:
        raise ValueError(f"{PREFIX}tokens is empty")
    if not all(tokens) or not _is_utf8("".join(tokens)):
        tokens = [text if text and _is_utf8(text) else f"[EMPTY_{at}]" for at, text in enumerate(tokens)]
    if len(set(tokens)) < len(tokens):
        raise ValueError(f"the token {Counter(tokens).most_common(1)[0][0]!r:.40} appears more than once")
    return tokens


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

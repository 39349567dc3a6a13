"""What llama.cpp knows about vocabularies, and a GGUF file does not say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# GGUF does not store how text is cut into words, only llama.cpp's name for each way of doing so.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
}
# By tokenizer.ggml.pre: what llama.cpp knows about a vocabulary, and neither the file nor transformers does.
LLAMA_3 = ("llama3", "llama-v3", "llama-bpe")
SINGLE_DIGITS = ("smollm", "starcoder", "refact", "codeshell")
# Chat models end a turn with one of these, and a file seldom lists them all.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>")
_CONTROL = 3  # in tokenizer.ggml.token_type


def special_ids(metadata: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """As a transformers config takes them."""

    def token(kind: str) -> int | None:
        number = metadata.get(f"tokenizer.ggml.{kind}_token_id")
        return int(number) if isinstance(number, int | np.integer) and 0 <= number < vocabulary else None

    ends = [token(kind) for kind in ("eos", "eot", "eom")]
    tokens, kinds = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if isinstance(tokens, list) and isinstance(kinds, np.ndarray):
        controls = np.flatnonzero(kinds[: min(len(tokens), vocabulary)] == _CONTROL).tolist()
        ends += [at for at in controls if isinstance(tokens[at], str) and tokens[at] in _END_TOKENS]
    found = [number for number in dict.fromkeys(ends) if number is not None]
    return {
        "bos_token_id": token("bos"),
        "eos_token_id": found if len(found) > 1 else next(iter(found), None),
        "pad_token_id": token("padding"),
    }

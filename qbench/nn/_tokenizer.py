"""load_tokenizer: the tokenizer that transformers builds from a GGUF file's vocabulary."""

from __future__ import annotations

import os
import re
from typing import Any

from qbench._families import tokens
from qbench._hub import gguf_path
from qbench.gguf import open_gguf


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer in a GGUF file, with its chat template.

    `AutoTokenizer` reads these files too, but takes many times as long.
    """
    path = gguf_path(path)
    with open_gguf(path) as file:
        metadata = file.metadata
    if "tokenizer.ggml.tokens" not in metadata:
        raise ValueError(f"{path} holds no tokenizer")
    first_split = re.sub(r"(?i)-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", path.name)
    first = path.with_name(first_split) if path.with_name(first_split).exists() else path
    from qbench.nn._file_tokenizer import TokenizersBackend  # which imports transformers

    try:
        # By its whole path, or a file of the same name in the working folder would be taken.
        tokenizer = TokenizersBackend(
            gguf_file=str(first.absolute()),
            name_or_path=str(first.absolute().parent),
            clean_up_tokenization_spaces=False,
        )
    except Exception as error:  # the tokenizers library raises Exception itself
        raise ValueError(f"transformers cannot build the tokenizer in {path}: {error!r}") from error

    family = str(metadata.get("tokenizer.ggml.pre"))
    if family in tokens.LLAMA_3:
        tokenizer.backend_tokenizer.model.ignore_merges = True
        tokenizer.add_bos_token = bool(metadata.get("tokenizer.ggml.add_bos_token", True))
    elif family in tokens.SINGLE_DIGITS:
        from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

        steps = [Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = Sequence(steps)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "left"  # as generation needs
    return tokenizer

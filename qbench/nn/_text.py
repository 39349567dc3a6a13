"""The text that goes into `generate` and comes out of it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import torch


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def encode_prompt(tokenizer: Any, prompt: str, *, chat: bool) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if chat:
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template; leave out --chat")
        turn = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, which can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from None
    if not (ids := tokenizer.encode(prompt, add_special_tokens=not chat)):
        raise ValueError("the prompt is empty")
    # Some templates leave the BOS to the tokenizer, as llama.cpp lets them.
    bos = [tokenizer.bos_token_id]
    return bos + ids if tokenizer.encode("")[:1] == bos != ids[:1] else ids


class Stream:
    """A streamer for `model.generate`, which writes text as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any, write: Callable[[str], object]) -> None:
        self._tokenizer, self._write = tokenizer, write
        self.times: list[float] = []  # the prompt's, and then each new token's
        # Tokens are decoded after the last ones written: alone, one may lose its leading space.
        self._written: list[int] = []
        self._pending: list[int] = []

    def put(self, ids: torch.Tensor) -> None:
        tokens = ids.flatten().tolist()
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            # Not from the middle of a character: decoders give up on all the bytes of such a run.
            tails = (tokens[start:] for start in range(-4, -8, -1))
            self._written = next(
                (ids for ids in tails if self._tokenizer.decode(ids)[:1] != "\ufffd"), tokens
            )
            return
        self._pending += tokens
        text = self._new_text()
        if text and not text.endswith("\ufffd"):  # or a character's other bytes are still to come
            self._write(text)
            self._written, self._pending = self._pending, []

    def end(self) -> None:
        self._write(self._new_text())

    def _new_text(self) -> str:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._written, self._written + self._pending)
        )
        return after[len(before) :]

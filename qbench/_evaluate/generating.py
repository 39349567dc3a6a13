"""A model that writes through transformers' `generate`: a checkpoint, one on a GPU, or a sharded one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from qbench._backends import checked_device
from qbench._evaluate.models import context_length, open_model
from qbench._evaluate.scoring import check_finite
from qbench._families.tokens.codec import TextStream
from qbench.nn import shard


class TransformersWriter:
    """With `is_sharded`, every rank of torchrun makes one, and calls it in the same way."""

    def __init__(self, source: str, precision: str, device: str, *, is_sharded: bool) -> None:
        if is_sharded and device == "cuda":
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        self._model, self._tokenizer = open_model(
            source, precision, device, dtype=_dtype_on(device), to_shard=is_sharded
        )
        self.context, self._is_sharded = context_length(self._model), is_sharded
        if is_sharded:
            if torch.device(device).type == "cuda":
                torch.cuda.set_device(device)
            shard(self._model).to(device)  # in this order, so that no GPU has to hold the whole model
        with torch.inference_mode():  # this repacks the weights, which is part of loading
            self._model(torch.zeros((1, 1), dtype=torch.long, device=self._model.device))

    def encode(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        if (
            max(ids := encode_prompt(self._tokenizer, prompt))
            >= self._model.config.get_text_config().vocab_size
        ):
            raise ValueError(f"the prompt has the token {max(ids)}, which the model's embedding lacks")
        return ids

    @torch.inference_mode()
    def write(
        self,
        ids: list[int],
        put: Callable[[str], None],
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
    ) -> tuple[int, int]:
        """Gives `put` the text as it comes. Returns the numbers of new tokens and of cached ones."""
        torch.manual_seed(torch.seed() if seed is None else seed)
        decode = functools.partial(
            self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        inputs = torch.tensor([ids], device=self._model.device)
        sampling = {"temperature": max(temperature, 1e-6), "top_p": top_p, "top_k": 0} if temperature else {}
        text = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_tokens,
            do_sample=bool(sampling),
            streamer=_Streamer(TextStream(decode, self._tokenizer.convert_ids_to_tokens, ids), put),
            logits_processor=[lambda _, logits: check_finite(logits)],
            **sampling,
        )
        return text.shape[1] - len(ids), 0

    def close(self) -> None:
        if self._is_sharded:
            dist.destroy_process_group()


def _dtype_on(device: str) -> torch.dtype:
    """Never float16, whose range the activations of Gemma and others exceed."""
    target = torch.device(checked_device(device))
    has_bfloat16 = target.type == "cuda" and torch.cuda.get_device_capability(target) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def encode_prompt(tokenizer: Any, prompt: Any) -> list[int]:
    if is_chat := not isinstance(prompt, str):
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template")
        try:
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, which can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from None
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if not (ids := tokenizer.encode(prompt, add_special_tokens=not is_chat)):
        raise ValueError("the prompt is empty")
    # Some templates leave the BOS to the tokenizer, as llama.cpp lets them.
    bos = [tokenizer.bos_token_id]
    return bos + ids if tokenizer.encode("")[:1] == bos != ids[:1] else ids


class _Streamer:
    def __init__(self, stream: TextStream, put: Callable[[str], None]) -> None:
        self._stream, self._put = stream, put

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes first, as a matrix
            self._put(self._stream.add(int(ids)))

    def end(self) -> None:
        self._put(self._stream.finish())

"""Opening a model for a command, and the text that goes into `generate` and comes out of it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from qbench._backends import checked_device
from qbench._errors import import_for_models, listed_tensors
from qbench._hub import expanded, fetch_if_gguf
from qbench.nn._load import load_gguf
from qbench.nn._tokenizer import load_tokenizer
from qbench_kernels.codegen.threads import set_num_threads


def use_threads(count: int | None) -> None:
    if count is not None:
        set_num_threads(count)
        torch.set_num_threads(count)


def gguf_behind(source: str) -> Path | None:
    """None for what can only be a checkpoint."""
    path = expanded(fetch_if_gguf(source))
    return path if path.is_file() or path.suffix.lower() == ".gguf" else None


def open_model(source: str, precision: str, device: str, *, stay_on_cpu: bool = False) -> tuple[Any, Any]:
    """A model and its tokenizer: packed from a GGUF file, or in floats from a Hugging Face name or folder.

    With `stay_on_cpu` it only has the dtype for `device`, and the caller moves it.
    """
    transformers, target = import_for_models("transformers"), torch.device(checked_device(device))
    dtype = torch.float32 if target.type == "cpu" else torch.float16
    target = torch.device("cpu") if stay_on_cpu else target
    if path := gguf_behind(source):
        model = load_gguf(path, precision=precision, device=target, dtype=dtype)
        if not model.can_generate():
            raise ValueError(f"{source} is an embedding model, which predicts no tokens")
        return model, load_tokenizer(path)
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # safetensors and the Hub's client raise classes of their own
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is no GGUF file, and no Hugging Face model that loads: {reason}"
        ) from None
    if missing := sorted(report["missing_keys"]):  # which transformers fills with random numbers
        raise ValueError(f"{source} lacks {listed_tensors(missing)}")
    return model.to(target), tokenizer


def read_text(path: Path) -> str:
    """With any line ends, so that a text scores the same wherever it was saved."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None


def context_length(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", math.inf)


def check_finite(logits: torch.Tensor) -> torch.Tensor:
    """Minus infinity may rule out some tokens, but not all."""
    if not logits.amax(-1).isfinite().all():
        raise ValueError("the model's logits are NaN or infinite; its weights or its metadata are damaged")
    return logits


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

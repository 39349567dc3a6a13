"""What `qbench generate` and `qbench perplexity` do with a model."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qbench.nn._load import _checked_device, _listed, import_transformers, load_gguf
from qbench.nn._tokenizer import load_tokenizer
from qbench_kernels.codegen.threads import set_num_threads

SHORTEST_CHUNK = 4  # whose second half has a token to predict
_SCORED_AT_ONCE = 32  # tokens, since each has a whole vocabulary of float64


def use_threads(count: int | None) -> None:
    if count is not None:
        set_num_threads(count)
        torch.set_num_threads(count)


def open_model(source: str, precision: str, device: str, *, stay_on_cpu: bool = False) -> tuple[Any, Any]:
    """A model and its tokenizer: packed from a GGUF file, or in floats from a Hugging Face name or folder.

    With `stay_on_cpu` it only has the dtype for `device`, and the caller moves it.
    """
    try:
        transformers = import_transformers()
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from None
    target = _checked_device(device)
    dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    path, target = Path(source), torch.device("cpu") if stay_on_cpu else target
    if path.is_file() or path.suffix.lower() == ".gguf":
        if not path.exists():
            raise ValueError(f"there is no file {source}")
        return load_gguf(path, precision=precision, device=target, dtype=dtype), load_tokenizer(path)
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
        raise ValueError(f"{source} lacks {_listed(missing)}")
    return model.to(target), tokenizer


def context_length(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", math.inf)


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
    return ids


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
            self._written = tokens[-4:]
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


@dataclass
class Scores:
    """A value for each scored token. The last three are there only with a base model."""

    losses: torch.Tensor
    base_losses: torch.Tensor | None = None
    divergences: torch.Tensor | None = None
    agreements: torch.Tensor | None = None


def chunks_of(tokenizer: Any, text: str, context: int, most: int | None) -> torch.Tensor:
    """The text as rows of `context` tokens, cut as llama.cpp cuts it. A shorter text is one shorter row."""
    ids = tokenizer.encode(text, split_special_tokens=True, verbose=False)
    if len(ids) < SHORTEST_CHUNK:
        raise ValueError(f"the text has {len(ids)} tokens, and at least {SHORTEST_CHUNK} are needed")
    length = min(context, len(ids))
    chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)[:most]
    if ids[0] == tokenizer.bos_token_id:
        chunks[:, 0] = ids[0]
    return chunks


@torch.inference_mode()
def score(model: Any, base: Any, chunks: torch.Tensor, progress: Callable[[int], object]) -> Scores:
    """Score the second half of each chunk, so that every token has half a chunk of context or more."""
    first = chunks.shape[1] // 2
    results: list[torch.Tensor] = []
    for index, chunk in enumerate(chunks):
        progress(index)
        targets = chunk[first + 1 :, None].to(model.device)
        logits = [
            each(chunk[None, :-1].to(each.device), logits_to_keep=len(targets), use_cache=False)
            .logits[0, -len(targets) :]
            .split(_SCORED_AT_ONCE)
            for each in (model, base)
            if each is not None
        ]
        results += map(_compare, targets.split(_SCORED_AT_ONCE), *logits)
    return Scores(*torch.cat(results, 1))


def _compare(targets: torch.Tensor, logits: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    if base is not None:  # a converter may pad the vocabulary
        shared = min(logits.shape[1], base.shape[1])
        logits, base = logits[:, :shared], base[:, :shared]
    ours = logits.double().log_softmax(-1)
    values = [-ours.gather(1, targets)[:, 0]]
    if base is not None:
        theirs = base.double().log_softmax(-1)
        divergences = (theirs.exp() * (theirs - ours)).sum(-1)
        values += [-theirs.gather(1, targets)[:, 0], divergences, ours.argmax(-1) == theirs.argmax(-1)]
    return torch.stack(values).cpu()

"""Opening the model that a command names: a GGUF file, or a Hugging Face checkpoint."""

from __future__ import annotations

import sys
from typing import Any

import torch

from qbench._backends import checked_device
from qbench._errors import import_for_models, listed_tensors
from qbench._hub import gguf_behind
from qbench.nn import load_gguf, load_tokenizer
from qbench_kernels.codegen.threads import set_num_threads


def use_threads(count: int | None) -> None:
    if count is not None:
        set_num_threads(count)
        torch.set_num_threads(count)


def open_model(
    source: str, precision: str, device: str, *, dtype: torch.dtype = torch.float32, to_shard: bool = False
) -> tuple[Any, Any]:
    """A model and its tokenizer: packed from a GGUF file, or in floats from a Hugging Face name or folder.

    With `to_shard` it stays on the CPU, and the caller shards and moves it.
    """
    transformers, target = import_for_models("transformers"), torch.device(checked_device(device))
    target = torch.device("cpu") if to_shard else target
    if path := gguf_behind(source):
        model = load_gguf(path, precision=precision, device=target, dtype=dtype, fuse=not to_shard)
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


def context_length(model: Any) -> int:
    return getattr(model.config, "max_position_embeddings", sys.maxsize)

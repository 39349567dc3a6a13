"""Opening the model that a command names: a GGUF file, or a Hugging Face checkpoint."""

from __future__ import annotations

import sys
from typing import Any

import torch

from qbench._backends import checked_device
from qbench._errors import import_for_models, listed_tensors
from qbench._families.rope import longest_text
from qbench._hub import gguf_behind
from qbench._quantizer.folder import ModelFolder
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
        loader, with_tokenizer = _loader_of(source)
        model, report = loader.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(with_tokenizer, trust_remote_code=False)
    except Exception as error:  # safetensors and the Hub's client raise classes of their own
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is no GGUF file, and no Hugging Face model that loads: {reason}"
        ) from None
    if missing := sorted(report["missing_keys"]):  # which transformers fills with random numbers
        raise ValueError(f"{source} lacks {listed_tensors(missing)}")
    return model.to(target), tokenizer


def _loader_of(source: str) -> tuple[Any, str]:
    """The class that loads a checkpoint, and the place of its tokenizer, which may be an adapter's base."""
    transformers, base, with_tokenizer = import_for_models("transformers"), source, source
    if transformers.utils.find_adapter_config_file(source):
        if not transformers.utils.is_peft_available():  # transformers would load the base alone
            raise ValueError("it has an adapter, so install peft, or merge it with qbench quantize")
        folder = ModelFolder(source)
        base, with_tokenizer = str(folder.base_path), str(folder.path)
    config = type(transformers.AutoConfig.from_pretrained(base, trust_remote_code=False))
    if config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "text_config" not in config.sub_configs:
        return transformers.AutoModelForCausalLM, with_tokenizer
    return transformers.AutoModelForMultimodalLM, with_tokenizer


def context_length(model: Any) -> int:
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", sys.maxsize)
    return longest_text(vars(config) | {"max_position_embeddings": stated})

"""A tiny packed model of each kind that the native step takes, and the same one in plain transformers."""

import copy
import functools
import warnings

import torch
import transformers
from torch import nn

from qbench.nn import quantize_module
from qbench.nn._native import generate

VOCABULARY, WINDOW, SHORT_CONTEXT = 96, 7, 24
SLIDING, FULL = "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_GEMMA = {"layer_types": [SLIDING, FULL], "sliding_window": WINDOW, "final_logit_softcapping": 2.0}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def _long_rope(long_factor):
    return {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0, 1.5, 2.0, 2.5] * 2,
        "long_factor": long_factor * 2,
        "original_max_position_embeddings": SHORT_CONTEXT,
    }


# A model type, and perhaps after a comma what is special about it.
CONFIGS = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma3_text": _GEMMA,
    "gemma4_text, shared layers": _GEMMA
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_text, experts": _GEMMA
    | {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": _LOCAL_EXPERTS | {"sliding_window": WINDOW, "swiglu_limit": 1.0},
    "phi3": {
        "original_max_position_embeddings": SHORT_CONTEXT,
        "rope_parameters": _long_rope([2.0, 4.0, 6.0, 8.0]),
    },
    "llama, static LongRoPE": {"rope_parameters": _long_rope([1.0, 1.5, 2.0, 2.5])},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        }
    },
    "mistral": {"sliding_window": WINDOW},
    "lfm2": _LFM | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _LOCAL_EXPERTS,
    "smollm3": {"no_rope_layers": [1, 0]},
}


def packed_model(name, precision="float", **settings):
    config = transformers.AutoConfig.for_model(
        name.partition(",")[0], **copy.deepcopy(_COMMON | CONFIGS[name] | settings)
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        is_factor = any(word in key for word in ("norm", "scale", "scalar"))
        tensor.normal_(1.0 if is_factor else -2.0 if "A_log" in key else 0.0, 0.2, generator=random)
    with warnings.catch_warnings(action="ignore"):  # about the layers that stay in float
        return quantize_module(model, "q8_0", precision=precision)


def native(model, precision="float") -> nn.Module:
    generate.attach(model := copy.deepcopy(model), precision)
    return model


@functools.cache
def pair(name):
    """On the native step, and in transformers."""
    return native(plain := packed_model(name)), plain

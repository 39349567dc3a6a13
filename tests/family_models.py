"""A tiny random model of each family. Its weights depend on their names alone, so results can be stored."""

import functools
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import qbench
from qbench import _families

WITH_MADE_UP = [*_families.__path__, str(Path(__file__).parent / "families" / "more")]
VOCABULARY = 288
IDS = torch.from_numpy(np.random.RandomState(0).randint(0, 256, (1, 24)))
PROMPT = 19  # past every window and original context; the other tokens come one by one

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_TWO_OF_FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
_QWEN_3_5 = {
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_GEMMA = {"head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 4.0}
_GEMMA_4 = {**_GEMMA, "global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY}
_LFM2 = {"layer_types": ["conv", _FULL, "conv"], "num_hidden_layers": 3}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}


def _longrope(original, share):
    pairs = int(8 * share)
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": share}
    rope |= {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(2, 9, pairs).tolist(),
    }
    return {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": original,
        "rope_parameters": rope | {"original_max_position_embeddings": original},
    }


# By name: the model type, its settings, and options for llama.cpp's converter.
MODELS = {
    "llama": ("llama", {"attention_bias": True}, {"fuse_qkv": True}),
    "mixtral": ("mixtral", _TWO_OF_FOUR, {}),
    "qwen3_moe": ("qwen3_moe", {**_QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True}, {}),
    "qwen3_5": ("qwen3_5_text", {**_QWEN_3_5, "linear_num_value_heads": 6}, {}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**_QWEN_3_5, **_QWEN_EXPERTS, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 64},
        {"fuse_gate_up_exps": True},
    ),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
                _FULL: {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
            },
        },
        {},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "num_hidden_layers": 4,
            "layer_types": [_SLIDING, _FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
        },
        {},
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA_4,
            "layer_types": [_SLIDING, _FULL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        {},
    ),
    # llama.cpp rounds the ends of YaRN's ramp even where the model does not.
    "gpt_oss": (
        "gpt_oss",
        {**_TWO_OF_FOUR, "head_dim": 32, "sliding_window": 8, "rope_parameters": _YARN | {"truncate": True}},
        {},
    ),
    # llama.cpp picks the factors by the size of its context, which is 256 here, and transformers by position.
    "phi3_long": ("phi3", _longrope(16, 1.0), {}),
    "phi3_short": ("phi3", {**_longrope(256, 0.75), "tie_word_embeddings": True}, {}),
    "mistral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": _YARN
            | {"beta_fast": 2.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"llama_4_scaling_beta": 0.3},
        },
        {},
    ),
    "lfm2": ("lfm2", {**_LFM2, "block_multiple_of": 96}, {}),
    "lfm2_moe": ("lfm2_moe", {**_LFM2, **_QWEN_EXPERTS, "num_dense_layers": 1}, {}),
    "granite": ("granite", _GRANITE, {}),
    "granite_moe": ("granitemoe", {**_GRANITE, **_TWO_OF_FOUR}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {}),
    "bert": ("bert", {"num_key_value_heads": 4}, {}),
}
DECODERS = [name for name in MODELS if name != "bert"]
# For a slow test that hardly depends on the family: make test runs one of each kind.
ONE_OF_EACH = [
    pytest.param(
        name, marks=[pytest.mark.thorough] * (name not in ("llama", "gemma3", "qwen3_5", "gpt_oss", "bert"))
    )
    for name in MODELS
]


def random_model(model_type, kind=None, **settings):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(_SIZES | settings)))
    usual = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    model = (kind or usual).from_config(config)
    tensors = dict(model.named_parameters())
    tensors |= {key: b for key, b in model.named_buffers() if key.endswith(("layer_scalar", "expert_bias"))}
    for key, tensor in tensors.items():
        noise = np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.12, tensor.shape)
        is_factor = "scal" in key or ("norm" in key.lower() and key.endswith("weight") and tensor.any())
        tensor.detach().copy_(torch.from_numpy(noise * (4 if "conv1d" in key else 1) + bool(is_factor)))
    return model.eval().requires_grad_(False)


def family_model(name, **changes):
    model_type, settings, _ = MODELS[name]
    return random_model(model_type, **settings | changes)


def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "ab"]
    letters += [f"<unused{n}>" for n in range(VOCABULARY - len(letters))]
    backend = Tokenizer(models.BPE({text: n for n, text in enumerate(letters)}, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def save_checkpoint(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if model.config.model_type == "bert":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
        (folder / "modules.json").write_text('[{"path": "1_Pooling", "type": "models.Pooling"}]')
    return folder


def edit(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: v for key, v in config.items() if v != "absent"}))


def contents(path):
    file = qbench.open_gguf(path)
    # transformers picks a tokenizer's class, and with it the pipeline, by the model type.
    apart = ("general.name", "tokenizer.qbench.pipeline")
    metadata = {key: value for key, value in file.metadata.items() if key not in apart}
    return metadata, {key: np.array(tensor) for key, tensor in file.tensors.items()}


def in_larger_model(model_type, text):
    """A model that also takes images, around a text model with these settings."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 32, "patch_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    text = {
        key: value
        for key, value in text.config.to_dict().items()
        if key != "model_type" or "_vl" not in model_type
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text | {"initializer_range": 0.1}, vision_config=tower, pad_token_id=0
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@torch.no_grad()
def outputs(model, *, cached=True):
    """The logits of each token, or an embedder's vector."""
    if model.config.model_type == "bert":
        found = model(IDS)
        return found.pooler_output if model.pooler is None else found.last_hidden_state.mean(1)
    if not cached:
        return model(IDS, use_cache=False).logits[0]
    steps = [model(IDS[:, :PROMPT], use_cache=True)]
    name = "cache" if "cache" in steps[0] else "past_key_values"
    steps += [model(token[:, None], **{name: steps[0][name]}) for token in IDS.T[PROMPT:]]
    return torch.cat([step.logits[0] for step in steps])


def sample(values):
    """The few of `outputs` that are stored."""
    values = np.asarray(values)
    return values[0, ::2] if len(values) == 1 else values[[3, PROMPT - 1, PROMPT, -1], ::24].reshape(-1)


def checksum(values):
    """It changes with the order of the values, and hardly with their rounding."""
    flat = np.log1p(np.abs(values := np.asarray(values, np.float64).reshape(-1))) * np.sign(values)
    return float(flat @ np.cos(np.arange(len(flat)) ** 2))


@functools.cache
def recorded(name):
    """What tests/families/record.py has stored."""
    return json.loads((Path(__file__).parent / "families" / "llama_cpp.json").read_text())[name]


def as_llama_cpp_writes(name, ours, path, format=None):
    """Our converter's tensors, which must have the checksums of llama.cpp's, under its names and metadata."""
    fused = {"attn_qkv": "attn_q attn_k attn_v", "attn_qkv_gate": "attn_qkv attn_gate"}
    fused |= {"ssm_beta_alpha": "ssm_beta ssm_alpha", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}
    own, tensors = dict(qbench.open_gguf(ours).tensors), {}
    for key, (*shape, wanted) in recorded(name)["tensors"].items():
        if (values := own.pop(key, None)) is None:
            stem = key.split(".")[2]
            members = [own.pop(key.replace(stem, member)) for member in fused[stem].split()]
            values = np.concatenate(members, -2 if len(shape) > 1 else 0)
        assert abs(checksum(values) - wanted) < 2e-3, key
        tensors[key] = values.reshape(shape)
        if (
            format
            and len(shape) > 1
            and shape[-1] % 32 == 0
            and not re.search("bias|_inp|position|types", key)
        ):
            tensors[key] = qbench.quantize(tensors[key], format)
    assert not own
    qbench.save_gguf(path, tensors, recorded(name)["metadata"])
    return path

"""Tiny random models: a GGUF file that the gguf package wrote, and a float model with the same weights."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import qbench

WIDTH, HIDDEN, VOCABULARY, HEADS, KV_HEADS, EXPERTS = 128, 96, 262, 4, 2, 4
IDS = torch.tensor([[5, 261, 17, 0, 99, 130, 131, 7]])
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"mlp.experts.{role}": f"ffn_{role}_exps" for role in ("gate", "up", "down")},
}
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}
MIXTURES = {
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def float_model(model_type, **options):
    config = transformers.AutoConfig.for_model(
        model_type,
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": 2,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": WIDTH // HEADS,
            "max_position_embeddings": 64,
            "rms_norm_eps": 2**-10,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            "tie_word_embeddings": False,
            "bos_token_id": 259,
            "eos_token_id": 261,
            **MIXTURES.get(model_type, {}),
            **options,
        },
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name), 0.1, generator=random)
    return model


def tensors_of(model):
    """Views of the model's parameters, by GGUF name."""
    for name, parameter in model.named_parameters():
        parts = {name: parameter}
        if name.endswith("experts.gate_up_proj"):
            stem = name.removesuffix("gate_up_proj")
            parts = dict(zip((f"{stem}gate.weight", f"{stem}up.weight"), parameter.chunk(2, 1), strict=True))
        elif name.endswith("experts.down_proj"):
            parts = {name.replace("_proj", ".weight"): parameter}
        for key, values in parts.items():
            layer, module, suffix = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)", key).groups()
            yield f"{f'blk.{layer}.' if layer else ''}{NAMES[module]}.{suffix}", values


def write(path, model, kind="Q4_0", *, scaled=False, extra=None, metadata=None):
    """Save `model`, and leave it with the weights that the file holds."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, config)
    _add_vocabulary(writer)
    for key, value in (metadata or {}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{architecture}.{key}", value)
    for name, values in tensors_of(model):
        stored = kind(name) if callable(kind) else kind
        stored = gguf.GGMLQuantizationType["F32" if values.ndim == 1 or "gate_inp" in name else stored]
        scales = np.float32(1)
        if scaled and values.ndim > 1 and name.startswith("blk") and "gate_inp" not in name:
            scales = np.linspace(1e-5, 3e-5, values.shape[:-2].numel(), dtype=np.float32)
            writer.add_tensor(name.replace("weight", "scale"), scales)
            scales = scales.reshape(*values.shape[:-2], 1, 1)
        raw = gguf.quantize(np.ascontiguousarray(values.numpy() / scales), stored)
        values.copy_(torch.from_numpy(gguf.dequantize(raw, stored) * scales))
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            raw = raw.reshape(-1, 2, config.head_dim // 2, *raw.shape[1:]).swapaxes(1, 2).reshape(raw.shape)
        writer.add_tensor(name, raw, raw_dtype=stored)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type in MIXTURES:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", HIDDEN))


def _add_vocabulary(writer):
    """Token n is the byte n, up to 255."""
    unprintable = [*range(33), *range(127, 161), 173]
    letters = [chr(256 + unprintable.index(n) if n in unprintable else n) for n in range(256)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*letters, "th", "the", "12", "<|im_start|>", "<|endoftext|>", "<|im_end|>"])
    writer.add_token_types([1] * 259 + [3] * 3)
    writer.add_token_merges(["t h", "th e", "1 2"])
    writer.add_bos_token_id(259)
    writer.add_eos_token_id(261)
    writer.add_chat_template(TEMPLATE)


def nmse(found, exact):
    return float((found.detach().double() - exact).square().sum() / exact.double().square().sum())


def rewritten(source, target, changes):
    """With some tensors and metadata values replaced, or for None, left out."""
    with qbench.open_gguf(source) as file:
        tensors, metadata = dict(file.tensors), file.metadata
    for key, value in changes.items():
        holder = tensors if key.endswith((".weight", "scale")) and "llama." not in key else metadata
        holder.pop(key) if value is None else holder.update({key: value})
    qbench.save_gguf(target, tensors, metadata)
    return target


def two_ranks(script, argument):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    done = subprocess.run(
        [sys.executable, *launcher.split(), script, argument],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr

"""Checkpoints in the forms in which they are published."""

import json

import numpy as np
import pytest
import torch
import transformers
from family_models import family_model, outputs, save_checkpoint
from oracle import nmse
from safetensors.torch import load_file, save_file

import qbench
from qbench.gguf import _writer
from qbench.nn import load_gguf, load_tokenizer


def edit(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: v for key, v in config.items() if v != "absent"}))


def contents(path):
    file = qbench.open_gguf(path)
    metadata = {key: value for key, value in file.metadata.items() if key != "general.name"}
    return metadata, {key: np.array(tensor) for key, tensor in file.tensors.items()}


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix", "tower"),
    [
        ("qwen3_5", "qwen3_5", "model.language_model.", "model.visual.blocks.0.attn.qkv.weight"),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", "mtp.fc.weight"),
        ("gemma3", "gemma3", "language_model.model.", "vision_tower.vision_model.post_layernorm.weight"),
        (
            "gemma4",
            "gemma4",
            "model.language_model.",
            "model.language_model.layers.3.self_attn.k_proj.weight",
        ),
        ("gemma4_moe", "gemma4", "model.language_model.", "model.embed_audio.embedding_projection.weight"),
        ("mistral3", "mistral3", "language_model.model.", "multi_modal_projector.norm.weight"),
    ],
)
def test_the_text_model_of_a_larger_one(family, convert, tmp_path, monkeypatch, name, wrapper, prefix, tower):
    model, path = family(name)
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 64 * 27)  # chunks that cut through heads and experts
    folder = save_checkpoint(model, tmp_path)
    (folder / "config.json").write_text(
        json.dumps({"model_type": wrapper, "text_config": model.config.to_dict()})
    )
    # As the model holds them, with the experts of a layer in one tensor.
    tensors = {key.replace("model.", prefix, 1): each.clone() for key, each in model.state_dict().items()}
    save_file(tensors | {tower: torch.ones(2, 2)}, folder / "model.safetensors")
    np.testing.assert_equal(contents(convert(folder)), contents(path))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "gemma3",
            {
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_theta": 500,
                "rope_local_base_freq": 100,
            }
            | dict.fromkeys(
                ("rope_parameters", "layer_types", "rms_norm_eps", "tie_word_embeddings"), "absent"
            ),
        ),
        (
            "gemma4_moe",
            {"per_layer_config": "absent", "global_head_dim": 64, "num_global_key_value_heads": 1},
        ),
        (
            "lfm2",
            {"layer_types": "absent", "full_attn_idxs": [1], "block_ff_dim": 96, "intermediate_size": 1},
        ),
        ("qwen3_moe", {"num_local_experts": "absent", "num_experts": 4}),
    ],
)
def test_older_configs_give_the_same_file(family, convert, tmp_path, name, changes):
    model, path = family(name)
    edit(save_checkpoint(model, tmp_path), **changes)
    np.testing.assert_equal(contents(convert(tmp_path)), contents(path))


def test_phi_3s_older_config_gives_the_same_file(family, convert, tmp_path):
    model, path = family("phi3_long")
    factors = {key: model.config.rope_parameters[key] for key in ("short_factor", "long_factor")}
    changes = {"rope_parameters": "absent", "rope_theta": 500.0, "rope_scaling": {"type": "su", **factors}}
    edit(save_checkpoint(model, tmp_path), **changes)
    np.testing.assert_equal(contents(convert(tmp_path)), contents(path))


def test_gpt_oss_keeps_its_mxfp4_experts(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 64 * 27)
    exact, random = family_model("gpt_oss"), torch.Generator().manual_seed(0)
    tensors = load_file(save_checkpoint(exact, tmp_path) / "model.safetensors")
    numbers = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, cols, rows = tensors.pop(key).shape
        codes = torch.randint(16, (count, rows, cols // 32, 32), generator=random)
        scales = torch.randint(120, 124, codes.shape[:-1], generator=random)
        exact.get_parameter(key).copy_((numbers[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT)
        tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{key}_scales"] = scales.to(torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    edit(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = load_gguf(convert(tmp_path, "--tensor-type=_exps=mxfp4"), precision="float")
    assert model.model.layers[0].mlp.experts.up.weight.format == "mxfp4"
    assert nmse(outputs(model).numpy(), outputs(exact, cached=False).numpy()) < 1e-10


def test_routers_and_convolutions_of_a_bfloat16_checkpoint_become_float32(convert, tmp_path):
    """llama.cpp's operators take them in no other type."""
    tensors = qbench.open_gguf(
        convert(save_checkpoint(family_model("lfm2_moe").bfloat16(), tmp_path), "--format=q8_0")
    ).tensors
    assert {tensors[f"blk.2.{stem}.weight"].dtype.name for stem in ("shortconv.conv", "ffn_gate_inp")} == {
        "float32"
    }


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar of 32, not 7"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"layer_types": ["full_attention"]}, "each of 6 layers"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit = 7.0"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("mixtral", {"num_local_experts": 3}, "has the shape (4, 64)"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_what_gguf_cannot_express_is_named(family, convert, tmp_path, name, changes, message):
    edit(save_checkpoint(family(name)[0], tmp_path), **changes)
    with pytest.raises(ValueError) as refusal:
        convert(tmp_path)
    assert message in " ".join(str(refusal.value).split())


def test_minilm_embeds_as_in_transformers(convert):
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A cat sat.", "Quantized matmuls, naïvely explained!"],
    )
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    path, mask = convert(name, "--format=q8_0"), inputs.attention_mask[..., None]
    with torch.no_grad():
        wanted = (transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state * mask).sum(
            1
        ) / mask.sum(1)
        found = load_gguf(path)(
            **load_tokenizer(path)(texts, padding=True, return_tensors="pt")
        ).pooler_output
    assert nmse(found.numpy(), wanted.numpy()) < 2e-3

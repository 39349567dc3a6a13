"""Checkpoints in the forms in which they are published."""

import json

import numpy as np
import pytest
import torch
import transformers
from family_models import (
    IDS,
    byte_tokenizer,
    contents,
    edit,
    family_model,
    in_larger_model,
    outputs,
    random_model,
    save_checkpoint,
)
from gguf_samples import run
from oracle import nmse
from safetensors.torch import load_file, save_file

import qbench
from qbench.gguf import _writer
from qbench.nn import load_gguf, load_tokenizer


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


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt_oss", {"rope_parameters": "absent"}),
        ("mistral3", {"max_position_embeddings": "absent", "sliding_window": "absent"}),
        ("mixtral", {"sliding_window": "absent"}),
        ("phi3_long", {"original_max_position_embeddings": "absent"}),
    ],
)
def test_a_setting_that_is_left_out_is_what_transformers_makes_it(family, convert, tmp_path, name, changes):
    edit(save_checkpoint(family(name)[0], tmp_path), **changes)
    found = contents(convert(tmp_path))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    np.testing.assert_equal(found, contents(convert(tmp_path)))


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


def assert_gives(path, exact):
    found = outputs(load_gguf(path, precision="float", fuse=False)).numpy()
    assert nmse(found, outputs(exact, cached=False).numpy()) < 1e-10


_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}}


@pytest.mark.parametrize(
    ("wrapper", "model_type", "settings"),
    [
        ("smolvlm", "llama", {}),
        ("llava_next", "mistral", {"sliding_window": 8}),
        ("qwen2_5_vl", "qwen2", _SECTIONS),
        ("qwen3_vl", "qwen3", _SECTIONS | {"head_dim": 16}),
    ],
)
def test_a_model_that_also_takes_images(convert, tmp_path, wrapper, model_type, settings):
    exact = in_larger_model(wrapper, random_model(model_type, **settings))
    assert_gives(convert(save_checkpoint(exact, tmp_path)), exact)


_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE_4 |= {"shared_intermediate_size": 160, "position_embedding_type": "rope", "mamba_n_heads": 4}


def test_granite_4_without_mamba(convert, tmp_path):
    exact = random_model("granitemoehybrid", **_GRANITE_4, residual_multiplier=0.3, logits_scaling=4)
    assert_gives(convert(save_checkpoint(exact, tmp_path)), exact)
    for changes, message in [
        ({"position_embedding_type": "nope"}, "position_embedding_type"),
        ({"num_local_experts": 4}, "experts"),
        ({"layer_types": ["mamba", "attention"]}, "Mamba layers"),
    ]:
        edit(tmp_path, **changes)
        with pytest.raises(ValueError, match=message):
            convert(tmp_path)


@pytest.mark.parametrize("kinds", ["sliding full sliding", "full full", "sliding"])
def test_a_mistral_keeps_which_layers_slide(convert, tmp_path, kinds):
    kinds = [f"{kind}_attention" for kind in kinds.split()]
    exact = random_model(
        "ministral", layer_types=kinds, num_hidden_layers=len(kinds), sliding_window=8, head_dim=16
    )
    edit(save_checkpoint(exact, tmp_path), model_type="mistral")
    assert_gives(convert(tmp_path), exact)


@pytest.mark.parametrize(("stated", "wanted"), [("absent", 4096), (None, None)])
def test_mistrals_window_is_off_only_if_the_config_says_so(convert, tmp_path, stated, wanted):
    edit(save_checkpoint(random_model("mistral"), tmp_path), sliding_window=stated)
    assert transformers.AutoConfig.from_pretrained(tmp_path).sliding_window == wanted
    assert qbench.open_gguf(convert(tmp_path)).metadata.get("llama.attention.sliding_window") == wanted


@pytest.mark.parametrize(
    ("model_type", "settings", "slides"),
    [
        ("qwen3", {"max_window_layers": 2}, False),
        ("qwen3", {"max_window_layers": 1}, True),
        ("qwen2", {"max_window_layers": 0, "layer_types": ["full_attention"] * 2}, False),
        ("qwen2", {"max_window_layers": 0, "sliding_window": 256}, False),  # as long as the context
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "norm_topk_prob": True}, True),
        ("smollm3", {}, False),
        ("smollm3", {"num_hidden_layers": 4}, True),
    ],
)
def test_a_window_is_refused_only_if_it_hides_a_token(convert, tmp_path, model_type, settings, slides):
    exact = random_model(model_type, **{"use_sliding_window": True, "sliding_window": 8} | settings)
    edit(save_checkpoint(exact, tmp_path), layer_types=settings.get("layer_types", "absent"))
    if slides:
        with pytest.raises(ValueError, match="no sliding window"):
            convert(tmp_path)
    else:
        assert_gives(convert(tmp_path), exact)


def with_steps(folder, pooling, *more):
    kinds = ("Transformer", "Pooling", *more)
    steps = [
        {"path": kind.lower() * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "pooling").mkdir(exist_ok=True)
    (folder / "pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 64} | pooling))
    return folder


@pytest.mark.parametrize(
    ("name", "pooling", "key", "number"),
    [
        ("llama", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "llama", 3),
        ("gemma3", {"pooling_mode": "mean"}, "gemma3", 1),
        ("lfm2", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "lfm2", 2),
    ],
)
def test_a_decoder_that_embeds_keeps_its_pooling(family, convert, tmp_path, name, pooling, key, number):
    folder = with_steps(save_checkpoint((exact := family(name)[0]).model, tmp_path), pooling, "Normalize")
    path = convert(folder)
    assert qbench.open_gguf(path).metadata[f"{key}.pooling_type"] == number
    model = load_gguf(path, precision="float", fuse=False)
    assert model.config.pooling == (None, "mean", "cls", "lasttoken")[number]
    torch.testing.assert_close(model.model(IDS)[0], exact.model(IDS)[0], atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "1_Pooling" / "config.json").read_text())
    assert saved["pooling_mode"] == model.config.pooling and model.config.normalize_embeddings


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_step_that_no_file_holds_is_refused(family, convert, tmp_path, name):
    save_checkpoint(family(name)[0], tmp_path)
    for pooling, more, message in [
        ({"pooling_mode": "mean"}, ["Dense"], "'Dense'"),
        ({"pooling_mode": "mean"}, ["LayerNorm"], "'LayerNorm'"),
        ({"pooling_mode": "weightedmean"}, [], "'weightedmean'"),
        ({"pooling_mode": ["cls", "mean"]}, [], "'cls and mean'"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(with_steps(tmp_path, pooling, *more))


@pytest.mark.parametrize(
    ("mode", "format", "more"), [("cls", "f32", ["Normalize"]), ("lasttoken", "f16", [])]
)
@torch.no_grad()
def test_an_embedder_in_floats_is_saved_with_its_pooling(family, convert, tmp_path, mode, format, more):
    from sentence_transformers import SentenceTransformer

    folder = with_steps(save_checkpoint(family("bert")[0], tmp_path / "model"), {"pooling_mode": mode}, *more)
    model = load_gguf(convert(folder, f"--format={format}"))
    wanted = model(IDS).pooler_output
    for saved in (tmp_path / "once", tmp_path / "twice"):
        model.save_pretrained(saved)
        model = transformers.AutoModel.from_pretrained(saved)
        assert torch.equal(model(IDS).pooler_output, wanted)
    byte_tokenizer().save_pretrained(saved)
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    torch.testing.assert_close(
        SentenceTransformer(str(saved), device="cpu")(inputs)["sentence_embedding"],
        wanted / (wanted.norm() if more else 1),
    )
    torch.testing.assert_close(load_gguf(convert(saved))(IDS).pooler_output, wanted)


def test_a_checkpoint_with_images_is_a_base_for_as_long_as_yarn_allows(convert, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 16}
    text = random_model("llama", max_position_embeddings=16, rope_parameters=yarn)
    folder = save_checkpoint(in_larger_model("llava", text), tmp_path)
    (tmp_path / "text.txt").write_text("the quick brown fox " * 2)
    line = ["perplexity", convert(folder), "--base", folder, "--text", tmp_path / "text.txt", "--no-save"]
    status, printed, error = run(*line, "--context=32")
    assert not status and "100.0" in printed, error + printed
    assert "context of 32" in run(*line, "--context=33")[2]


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

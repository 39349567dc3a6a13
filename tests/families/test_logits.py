"""Each family has the same logits in transformers, llama.cpp and here, past its window and with a cache."""

import numpy as np
import pytest
import torch
import transformers
from family_models import (
    IDS,
    MODELS,
    PROMPT,
    as_llama_cpp_writes,
    family_model,
    outputs,
    random_model,
    recorded,
    sample,
    save_checkpoint,
)
from llama_cpp_runner import run_in_llama_cpp
from oracle import nmse
from tiny_models import rewritten

import qbench
from qbench.nn import QLinear, load_gguf

LLAMA_CPP_BOUND = 1e-5  # its GELU is a table of float16


def loaded(path, **options):
    return load_gguf(path, precision="float", fuse=False, **options)


def assert_same(model, exact, bound=1e-10):
    assert nmse(outputs(model).double().numpy(), outputs(exact, cached=False).numpy()) < bound


@pytest.mark.parametrize("name", MODELS)
def test_either_converters_file_gives_the_stored_logits_of_llama_cpp(family, name, tmp_path):
    exact, ours = family(name)
    for path in (ours, as_llama_cpp_writes(name, ours, tmp_path / "theirs.gguf")):
        model = loaded(path)
        assert type(model) is type(exact)
        assert_same(model, exact)
        assert nmse(sample(outputs(model)), np.array(recorded(name)["outputs"])) < LLAMA_CPP_BOUND


@pytest.mark.parametrize("name", MODELS)
def test_our_metadata_is_that_of_llama_cpps_converter(family, name):
    ours, theirs = qbench.open_gguf(family(name)[1]).metadata, recorded(name)["metadata"]
    shared = ours.keys() & theirs.keys() - {
        "qwen35.full_attention_interval",
        "qwen35moe.full_attention_interval",
    }
    assert len(shared) > 7
    for key in shared:
        assert np.asarray(ours[key]).tolist() == pytest.approx(theirs[key]), key


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_runs_our_converters_file(family, name):
    pytest.importorskip("llama_cpp")
    exact, path = family(name)
    found = run_in_llama_cpp(path, IDS[0].tolist(), PROMPT, pooled=name == "bert")
    assert nmse(found, outputs(exact, cached=False).numpy()) < LLAMA_CPP_BOUND


def expanded(path, target):
    tensors = qbench.open_gguf(path).tensors
    packed = {key: each.dequantize() for key, each in tensors.items() if isinstance(each, qbench.QTensor)}
    return rewritten(path, target, packed)


@pytest.mark.parametrize("name", MODELS)
def test_quantized_files_stay_packed(family, name, tmp_path):
    path = as_llama_cpp_writes(name, family(name)[1], tmp_path / "packed.gguf", "q4_0")
    model = loaded(path)
    floats = [each for each in model.state_dict().values() if each.is_floating_point() and each.ndim > 1]
    assert max(each.numel() for each in floats or [IDS]) <= (256 * 64 if name == "bert" else 2048)
    assert_same(model, exact := loaded(expanded(path, tmp_path / "floats.gguf")))
    assert_same(loaded(path, dtype=torch.bfloat16), exact, 0.1)


def test_k_quants_whose_blocks_span_value_heads(convert, tmp_path):
    folder = save_checkpoint(family_model("qwen3_5", linear_num_value_heads=8), tmp_path)
    model = loaded(path := convert(folder, "--format=q4_k_m"))
    layer = model.model.layers[0].linear_attn.out_proj
    assert isinstance(layer, QLinear) and layer.weight.format == "q4_k"
    assert_same(model, loaded(expanded(path, tmp_path / "floats.gguf")))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 8, "head_dim": 16}),
        ("phi3", {"sliding_window": 8}),
        (
            "gpt_oss",
            {"head_dim": 32, "num_local_experts": 4, "sliding_window": 8},
        ),  # whose YaRN does not round
        ("gemma4_unified_text", {"head_dim": 32, "global_head_dim": 64, "sliding_window": 8}),
        (
            "gemma3_text",
            {"head_dim": 256, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
        ),
    ],
)
def test_further_models_give_the_logits_of_transformers(convert, tmp_path, model_type, settings):
    exact = random_model(model_type, **settings)
    assert_same(loaded(convert(save_checkpoint(exact, tmp_path))), exact)


@pytest.mark.parametrize("scaling", [{}, {"factor": 2.0, "attn_factor": 1.25}])
def test_the_config_alone_has_all_of_rope(family, tmp_path, scaling):
    exact, path = family("llama")
    divisors = np.linspace(1, 3, 8, dtype=np.float32)
    changes = {"rope_freqs.weight": divisors} | {f"llama.rope.scaling.{k}": v for k, v in scaling.items()}
    config = loaded(rewritten(path, tmp_path / "m.gguf", changes)).config
    rotary = type(exact.model.rotary_emb)(transformers.LlamaConfig(**config.to_dict()))
    angles = 200 * exact.model.rotary_emb.inv_freq / torch.from_numpy(divisors) / scaling.get("factor", 1)
    cos, _ = rotary(angles, torch.tensor([[200]]))
    torch.testing.assert_close(cos[0, 0, :8], angles.cos() * scaling.get("attn_factor", 1), atol=1e-4, rtol=0)


def test_llama_3s_divisors_become_its_usual_settings(convert, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    exact = random_model("llama", rope_parameters=rope, max_position_embeddings=131072)
    assert loaded(convert(save_checkpoint(exact, tmp_path))).config.rope_parameters == rope


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"llama.attn_logit_softcapping": 50.0}, "cannot apply 'llama.attn_logit_softcapping'"),
        ("llama", {"llama.attention.scale": 0.5}, "llama.attention.scale"),
        ("gpt_oss", {"gpt-oss.rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor"),
        ("llama", {"llama.attention.causal": False}, "llama.attention.causal"),
        ("llama", {"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ("llama", {"llama.attention.head_count_kv": [1, 2]}, "head_count_kv must be an integer"),
        ("llama", {"blk.0.attn_qkv.weight": np.ones((128, 64), np.float32)}, "has both"),
        ("llama", {"rope_freqs.weight": np.zeros(8, np.float32)}, "positive numbers"),
        ("mixtral", {"llama.expert_weights_scale": 2.5}, "expert_weights_scale"),
        ("qwen3_moe", {"qwen3moe.expert_gating_func": 2}, "expert_gating_func"),
        ("qwen3_5", {"qwen35.ssm.inner_size": 64}, "ssm.inner_size"),
        ("qwen3_5", {"qwen35.attention.recurrent_layers": [True]}, "each of the 3 layers"),
        ("gemma3", {"gemma3.rope.local.freq_base": 100.0}, "rope.local.freq_base"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 3}, "share keys and values"),
        ("gemma4", {"rope_freqs.weight": np.full(32, 2, np.float32)}, "must be ones"),
        ("phi3_long", {"rope_factors_long.weight": None}, "lacks the tensor 'rope_factors_long.weight'"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding_window"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned"),
        ("bert", {"bert.pooling_type": 5}, "pooling_type"),
    ],
)
def test_what_would_change_the_arithmetic_is_named(family, tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        loaded(rewritten(family(name)[1], tmp_path / "m.gguf", changes))


def test_keys_that_change_nothing_are_passed_over(family, tmp_path):
    exact, path = family("mixtral")
    idle = {"expert_weights_scale": 1.0, "attention.causal": True, "attention.clamp_kqv": 0.0, "mood": "fine"}
    idle |= {"norm_top_k_prob": True, "attention.scale": 0.25, "embedding_length_out": 64}
    idle |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_ext_factor": -1.0}
    with pytest.warns(UserWarning, match="unknown metadata key 'llama.mood'") as seen:
        model = loaded(rewritten(path, tmp_path / "m.gguf", {f"llama.{k}": v for k, v in idle.items()}))
    assert len(seen) == 1
    assert_same(model, exact)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "gemma3",
            {"gemma3.vision.embedding_length": 1152, "gemma3.vision.attention.layer_norm_epsilon": 1e-6},
        ),
        ("gemma4", {"gemma4.audio.block_count": 12, "gemma4.mm.tokens_per_image": 64}),
        ("mistral3", {"mistral3.rope.scaling.yarn_attn_factor": 0.7}),  # which llama.cpp does not read
    ],
)
def test_keys_that_llama_cpp_passes_over(family, tmp_path, name, keys):
    exact, path = family(name)
    assert_same(loaded(rewritten(path, tmp_path / "m.gguf", keys)), exact)


def test_tokens_that_the_file_suppresses_are_not_generated(family, tmp_path):
    exact, path = family("gemma4")
    best, second = exact(IDS).logits[0, -1].topk(2).indices.tolist()
    model = loaded(rewritten(path, tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [best, 10**6]}))
    assert model.generate(IDS, max_new_tokens=1)[0, -1] == second


def test_a_table_of_one_row_that_ggml_has_made_a_vector(convert, tmp_path):
    path = convert(save_checkpoint(exact := family_model("bert", type_vocab_size=1), tmp_path))
    row = qbench.open_gguf(path).tensors["token_types.weight"][0]
    assert_same(loaded(rewritten(path, tmp_path / "m.gguf", {"token_types.weight": row})), exact)


def test_layers_that_draft_tokens_are_left_out(family, tmp_path):
    exact, path = family("qwen3_5")
    changes = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    changes |= {"qwen35.attention.recurrent_layers": [True, False, True, False]}
    changes |= {"blk.3.nextn.enorm.weight": np.ones(64, np.float32)}
    assert_same(loaded(rewritten(path, tmp_path / "m.gguf", changes)), exact)


@pytest.mark.parametrize(("number", "rows"), [(1, slice(1, 4)), (2, slice(1, 2)), (3, slice(3, 4))])
def test_an_embedder_pools_the_tokens_that_its_mask_shows(family, tmp_path, number, rows):
    model = loaded(rewritten(family("bert")[1], tmp_path / "m.gguf", {"bert.pooling_type": number}))
    ids, mask = IDS[:, :5], torch.tensor([[0, 1, 1, 1, 0]])
    found = model(ids, attention_mask=mask)
    torch.testing.assert_close(found.pooler_output, found.last_hidden_state[:, rows].mean(1))
    assert torch.equal(model(ids, mask, return_dict=False)[1], found.pooler_output)

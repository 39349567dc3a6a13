import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from oracle import decode, random_payload
from tiny_models import IDS, float_model, nmse, rewritten, write

import qbench
from qbench._heap import without_collections
from qbench.nn import QEmbedding, QLinear, load_gguf, load_tokenizer, quantize_module


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = float_model("llama", tie_word_embeddings=True)
    return write(tmp_path_factory.mktemp("llama") / "llama.gguf", model), model


def assert_same_logits(model, exact, bound=1e-10):
    with torch.no_grad():
        assert nmse(model(IDS).logits, exact(IDS).logits) < bound


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 64}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_logits_match_the_float_model(tmp_path, model_type, options, scaled):
    exact = float_model(model_type, **options)
    model = load_gguf(write(tmp_path / "m.gguf", exact, scaled=scaled), precision="float")
    assert type(model) is type(exact) and not model.training
    assert sum(p.numel() for p in model.parameters()) < 4000
    assert_same_logits(model, exact)
    assert_same_logits(pickle.loads(pickle.dumps(model)), exact)
    assert_same_logits(model.half(), exact, 1e-2)


def test_int8_is_close_and_generation_agrees(llama):
    path, exact = llama
    assert_same_logits(load_gguf(path), exact, 3e-3)
    model = load_gguf(path, precision="float")
    assert isinstance(model.model.embed_tokens, QEmbedding)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [261, 260]
    model.tie_weights()
    assert torch.equal(model.generate(IDS, max_new_tokens=6), exact.generate(IDS, max_new_tokens=6))


def test_a_loaded_model_compiles_whole_and_has_gradients(llama):
    path, exact = llama
    model, exact = load_gguf(path, precision="float"), copy.deepcopy(exact).requires_grad_()
    for each in (model, exact):
        each(IDS, labels=IDS).loss.backward()
    found, wanted = (each.model.layers[0].input_layernorm.weight.grad for each in (model, exact))
    assert nmse(found, wanted) < 1e-9
    assert_same_logits(torch.compile(model, fullgraph=True, backend="eager"), exact)


def test_a_mixture_of_experts_compiles_whole(tmp_path):
    exact = float_model("qwen3_moe", num_hidden_layers=1)
    model = load_gguf(write(tmp_path / "m.gguf", exact, scaled=True), precision="float")
    assert_same_logits(torch.compile(model, fullgraph=True, backend="eager"), exact)


def test_nvfp4_weights_take_their_scale(llama, tmp_path):
    exact, raw = copy.deepcopy(llama[1]), random_payload("nvfp4", 96, 128)
    weights = decode(raw, "nvfp4")
    scale = np.float32([0.1 / weights.std()])
    exact.model.layers[0].mlp.up_proj.weight.copy_(torch.from_numpy(weights * scale))
    packed = qbench.QTensor.from_bytes(raw, "nvfp4", weights.shape)
    changes = {"blk.0.ffn_up.weight": packed, "blk.0.ffn_up.scale": scale}
    assert_same_logits(load_gguf(rewritten(llama[0], tmp_path / "m.gguf", changes), precision="float"), exact)


def test_a_state_dict_carries_scales_and_experts(tmp_path):
    exact = float_model("mixtral")
    model = load_gguf(write(tmp_path / "a.gguf", exact, scaled=True), precision="float")
    other = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    other.model.rotary_emb, other.model.layers[0].self_attn.q_proj.scale = model.model.rotary_emb, 0.0
    other.load_state_dict(model.state_dict())
    assert_same_logits(other, exact)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("model_type", ["qwen2", "mixtral"])
def test_float_tensors_keep_their_size(tmp_path, kind, model_type):
    exact = float_model(model_type, tie_word_embeddings=True)
    path = write(tmp_path / "m.gguf", exact, lambda name: "Q4_0" if "ffn_up" in name else kind)
    model = load_gguf(path, precision="float")
    assert model.dtype is torch.float32 and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.element_size() == (4 if kind == "F32" else 2)
    assert_same_logits(model, exact)
    assert_same_logits(load_gguf(path, dtype=torch.bfloat16), exact, 0.05)
    quantize_module(model, "q8_0", precision="float")
    assert isinstance(model.lm_head, QLinear) and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.embed_tokens(IDS).dtype is torch.float32


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_rope_scaling_is_applied(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 16}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    exact = float_model("llama", rope_parameters=rope)
    if kind == "llama3":
        divisors = 500 ** -(torch.arange(16) / 16) / exact.model.rotary_emb.inv_freq
        path = write(tmp_path / "m.gguf", exact, extra={"rope_freqs.weight": divisors.numpy()})
    else:
        scaling = {"type": kind, "factor": 4.0, "original_context_length": 16}
        path = write(
            tmp_path / "m.gguf", exact, metadata={f"rope.scaling.{k}": v for k, v in scaling.items()}
        )
    assert_same_logits(load_gguf(path, precision="float"), exact)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor 'blk.1.ffn_up.weight'"),
        ({"token_embd.weight": None}, "token_embd.weight"),
        ({"blk.0.odd.weight": np.ones(3, np.float32)}, "no use for the tensor 'blk.0.odd.weight'"),
        ({"token_embd.scale": np.ones(1, np.float32)}, "no use for the tensor 'token_embd.scale'"),
        ({"blk.0.attn_q.scale": np.ones(2, np.float32)}, r"attn_q.scale' has the shape \(2,\)"),
        ({"output_norm.weight": np.ones(128, np.int32)}, "holds int32"),
        ({"llama.feed_forward_length": 64}, r"ffn_gate.weight' has the shape \(96, 128\)"),
        ({"llama.block_count": 1}, "no use for the tensors 'blk.1.* and 4 more"),
        ({"llama.block_count": 10**6}, "block_count"),
        ({"llama.context_length": None}, "lacks llama.context_length"),
        ({"llama.attention.head_count": "four"}, "head_count must be an integer"),
        ({"llama.attention.head_count": 6}, "transformers refuses|shape"),
        ({"llama.attention.head_count_kv": 3}, "divisor"),
        ({"llama.rope.dimension_count": 8}, "head size"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"general.architecture": "mamba"}, "'mamba' model, and qbench runs .*llama"),
        ({"general.architecture": None}, "names no architecture"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused(llama, tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"bad.gguf: .*({message})"):
        load_gguf(rewritten(llama[0], tmp_path / "bad.gguf", changes))


def test_activation_scales_are_named_and_left(llama, tmp_path):
    path = rewritten(llama[0], tmp_path / "m.gguf", {"blk.0.attn_q.input_scale": np.full(1, 9, np.float32)})
    with pytest.warns(UserWarning, match=r"blk\.0\.attn_q\.input_scale"):
        assert_same_logits(load_gguf(path, precision="float"), llama[1])


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"device": "abacus"}, {"dtype": torch.int8}])
def test_wrong_options_are_refused(llama, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        load_gguf(llama[0], **options)


def test_the_tokenizer_comes_from_the_file(llama, tmp_path):
    tokenizer = load_tokenizer(llama[0])
    assert tokenizer.encode("the 12<|im_end|>") == [257, 32, 49, 50, 261]
    assert tokenizer.decode(tokenizer.encode("né , x")) == "né , x"
    assert tokenizer(["a", "ab"], padding=True).input_ids == [[261, 97], [97, 98]]
    llama_3 = rewritten(llama[0], tmp_path / "m.gguf", {"tokenizer.ggml.pre": "llama-bpe"})
    assert load_tokenizer(llama_3).encode("12") == [259, 258]
    for key, message in {"tokens": "holds no tokenizer", "model": "cannot build"}.items():
        with pytest.raises(ValueError, match=message):
            load_tokenizer(rewritten(llama[0], tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": None}))


def test_a_deleted_model_makes_room_for_the_next(tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf", float_model("llama"))
    with without_collections():
        old = weakref.ref(load_gguf(path))
        load_gguf(path)
        assert old() is not None  # there is memory to spare
        monkeypatch.setattr("qbench._memory.available_memory", lambda: path.stat().st_size)
        load_gguf(path)
        assert old() is None

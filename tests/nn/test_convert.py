import copy

import pytest
import torch
import transformers
from tiny_models import IDS, float_model, nmse, tensors_of
from torch import nn

from qbench._families.mixes import Chooser, find_mix, is_quantizable
from qbench.nn import QEmbedding, QLinear, quantize_module


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_gpt2_is_swapped_whole_and_stays_tied():
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    exact, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    model = copy.deepcopy(exact)
    assert quantize_module(model, "Q4_0", precision="float") is model
    assert isinstance(model.transformer.wte, QEmbedding)
    assert model.lm_head.weight is model.transformer.wte.weight
    for name, layer in model.named_modules():
        if isinstance(layer, QLinear | QEmbedding):
            weight = torch.from_numpy(layer.weight.dequantize())
            exact.get_submodule(name).weight.data = weight.T if ".c_" in name else weight
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    assert nmse(model(ids).logits, exact(ids).logits.detach()) < 1e-10
    assert torch.equal(model.generate(ids, max_new_tokens=2), exact.generate(ids, max_new_tokens=2))


def test_fallbacks_are_reported_by_layer():
    model = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 20), nn.Linear(20, 4), nn.Linear(32, 4))
    with pytest.warns(UserWarning, match=r"q5_0, as 96 .*: 1\n.*left in float, as 20 .*: 2$"):
        quantize_module(model, "q4_k", skip="3")
    assert [getattr(layer.weight, "format", None) for layer in model] == ["q4_k", "q5_0", None, None]


def test_a_layer_used_twice_stays_one_layer_with_its_hooks():
    layer, seen = nn.Linear(32, 32), []
    layer.register_forward_hook(lambda module, x, y: seen.append(type(module)))
    model = quantize_module(nn.Sequential(layer, layer), "q4_0")
    model(torch.ones(32))
    assert model[0] is model[1] and seen == [QLinear, QLinear]
    assert isinstance(quantize_module(nn.Linear(32, 4), "q4_0"), QLinear)


def test_layers_whose_weights_are_read_elsewhere_stay_float():
    exact, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(1, 8, 32)
    with pytest.warns(UserWarning, match="MultiheadAttention.*self_attn.out_proj"):
        model = quantize_module(copy.deepcopy(exact), "q4_0", precision="float")
    with torch.no_grad():
        assert isinstance(model.linear1, QLinear) and 0 < nmse(model(x), exact(x)) < 1e-2
    tied = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    tied[1].weight = tied[0].weight
    with pytest.warns(UserWarning, match="tied.*0, 1"):
        assert quantize_module(tied, "q4_0", skip=["0"])[1].weight is tied[0].weight


def test_a_model_built_on_the_meta_device_is_filled_by_loading():
    source, x = quantize_module(nn.Sequential(nn.Linear(64, 8)), "q4_0"), torch.randn(64)
    with torch.device("meta"):
        model = quantize_module(nn.Sequential(nn.Linear(64, 8)), "q4_0")
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [("q9", {}, "q9"), ("q4_0", {"skip": "head"}, "matches no"), ("q4_0", {}, "cannot quantize 1")],
)
def test_after_a_mistake_the_model_is_as_it_was(format, options, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=message):
        quantize_module(model, format, **options)
    assert type(model[0]) is nn.Linear


TINY = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
BLOCK = {**TINY, "num_attention_heads": 2, "intermediate_size": 64}
HALVES = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}


@pytest.mark.filterwarnings("ignore:some layers are not")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MambaForCausalLM", TINY | {"time_step_rank": 32}),  # multiplies by a weight itself
        ("T5ForConditionalGeneration", TINY | {"d_ff": 64}),  # asks for its dtype; three layers are tied
        ("BartForConditionalGeneration", TINY | HALVES | {"scale_embedding": True}),
        ("WhisperModel", TINY | HALVES | {"max_source_positions": 4}),  # adds a whole table
        ("BertForMaskedLM", BLOCK),  # has a tied bias
        ("ViTModel", BLOCK | {"image_size": 32}),
        ("FalconForCausalLM", BLOCK),
        ("OlmoForCausalLM", BLOCK),  # is left with no parameter
    ],
)
def test_other_architectures_compute_with_the_packed_values(name, settings, tmp_path):
    kind, ids = getattr(transformers, name), torch.arange(3, 9)[None]
    exact = kind(kind.config_class(**settings)).eval()
    model = quantize_module(copy.deepcopy(exact), "q8_0", precision="float")
    packed = {key: each for key, each in model.named_modules() if isinstance(each, QLinear | QEmbedding)}
    for key, layer in packed.items():
        exact.get_submodule(key).weight.data = torch.from_numpy(layer.weight.dequantize())
    inputs = {
        "input_ids": ids,
        "input_features": torch.randn(1, 80, 8),
        "pixel_values": torch.randn(1, 3, 32, 32),
    }
    given = {exact.main_input_name: inputs[exact.main_input_name]}
    given |= {"decoder_input_ids": ids} if getattr(exact.config, "is_encoder_decoder", False) else {}
    assert len(packed) > 4 and nmse(model(**given)[0], exact(**given)[0].detach()) < 1e-10
    model.save_pretrained(tmp_path)
    assert torch.equal(kind.from_pretrained(tmp_path)(**given)[0], model(**given)[0])


@pytest.mark.parametrize("gate", ["usual", "own"])
@pytest.mark.parametrize("hidden", [96, 40])
def test_experts_are_packed_and_what_stays_float_is_named(gate, hidden, monkeypatch):
    exact = float_model("mixtral", intermediate_size=hidden, experts_implementation="batched_mm")
    if gate == "own":
        experts = type(exact.model.layers[0].mlp.experts)
        monkeypatch.setattr(experts, "_apply_gate", lambda self, x: x[:, :hidden].tanh() * x[:, hidden:])
    odd = r"[\s\S]*left in float, as 40 .*0.mlp.experts.down_proj" * (hidden == 40)
    with pytest.warns(UserWarning, match=f"no packed layer takes it: model.layers.0.mlp.gate,{odd}"):
        model = quantize_module(copy.deepcopy(exact), "q8_0", precision="float")
    assert model.model.layers[1].mlp.experts.up.weight.format == "q8_0"
    assert sum(each.numel() for each in model.parameters()) < 2000
    assert 0 < nmse(model(IDS).logits, exact(IDS).logits) < 1e-3


@pytest.mark.filterwarnings("ignore:some layers are not")
@pytest.mark.parametrize(
    ("model_type", "mix"), [("llama", "q4_k_m"), ("mixtral", "Q3_K_M"), ("llama", "iq3_xs")]
)
def test_a_mix_gives_each_layer_the_format_that_it_has_in_a_file(model_type, mix):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 8}
    config = float_model(model_type, num_hidden_layers=1).config
    config.update(sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = [name for name, values in tensors_of(model) if is_quantizable(name, values.shape)]
    chooser = Chooser(find_mix(mix), {}, names, False)
    layers = [each for each in quantize_module(model, mix).modules() if hasattr(each, "_handle")]
    assert [layer.weight.format for layer in layers] == [chooser.type_for(name, 256) for name in names]
    assert len({layer.weight.format for layer in layers}) > 1

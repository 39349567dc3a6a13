import copy

import pytest
import torch
import transformers
from tiny_models import nmse
from torch import nn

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

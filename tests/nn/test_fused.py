import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from tiny_models import IDS, float_model, nmse, write
from torch import nn

import qbench
from qbench.nn import QLinear, _fused, load_gguf


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    exact = float_model("qwen3", attention_bias=True)
    return write(tmp_path_factory.mktemp("qwen3") / "m.gguf", exact), exact


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_padded_batches_and_long_prompts_match_without_calling_a_module(file, monkeypatch):
    model, exact = load_gguf(file[0], precision="float"), file[1]
    model(IDS)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "__call__", None)
    monkeypatch.setattr(_fused, "_MOST_TOKENS", 8)
    mask = (torch.arange(8) >= torch.tensor([[3], [0]])).long()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    calls = [(IDS, mask[:1]), (IDS, mask[1:]), (torch.cat([IDS, IDS.flip(1)]), mask)]
    found = [model.generate(ids, attention_mask=mask, **options).logits for ids, mask in calls]
    monkeypatch.undo()
    for logits, (ids, mask) in zip(found, calls, strict=True):
        wanted = exact.generate(ids, attention_mask=mask, **options).logits
        assert nmse(torch.stack(logits), torch.stack(wanted)) < 1e-10


OTHER = qbench.QTensor.from_bytes(bytes([1, 40] * 9 * 4 * 96), "q4_0", (96, 128))
CHANGES = {
    "data": lambda layer: layer.input_layernorm.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.self_attn.o_proj.bias, "data", torch.ones(128)),
    "parameter": lambda layer: setattr(layer.self_attn.q_norm, "weight", nn.Parameter(torch.zeros(32))),
    "weights": lambda layer: setattr(layer.mlp.up_proj, "weight", OTHER),
    "layer": lambda layer: setattr(layer.mlp, "gate_proj", QLinear(OTHER, precision="float")),
    "adapter": lambda layer: setattr(layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())),
    "block": lambda layer: setattr(layer, "mlp", nn.Identity()),
    "hook": lambda layer: layer.self_attn.register_forward_hook(lambda _, x, y: (-y[0], y[1])),
    "pre-hook": lambda layer: layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "patch": lambda layer: setattr(layer.self_attn, "forward", lambda hidden_states, **_: (hidden_states, 0)),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Softsign()),
    "strides": lambda layer: layer.input_layernorm.weight.as_strided_((128,), (0,)),
    "attribute": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(file, change):
    model, plain = (load_gguf(file[0], precision="float", fuse=fuse) for fuse in (True, False))
    before = model(IDS).logits
    for each in (model, plain):
        CHANGES[change](each.model.layers[1])
    assert nmse(model(IDS).logits, plain(IDS).logits) < 1e-10 < nmse(model(IDS).logits, before)


@pytest.mark.parametrize("name", ["", "self_attn", "mlp"])
def test_a_patch_to_a_class_takes_effect(file, name, monkeypatch):
    model, exact = load_gguf(file[0], precision="float"), file[1]
    before = model(IDS).logits
    kind = type(exact.model.layers[0].get_submodule(name))
    original = kind.forward

    @functools.wraps(original)
    def negated(*args, **kwargs):
        y = original(*args, **kwargs)
        return (-y[0], y[1]) if isinstance(y, tuple) else -y

    monkeypatch.setattr(kind, "forward", negated)
    assert nmse(model(IDS).logits, exact(IDS).logits) < 1e-10 < nmse(model(IDS).logits, before)


def test_a_used_model_is_copied_inspected_and_freed_like_any_other(file):
    model, exact = load_gguf(file[0], precision="float"), copy.deepcopy(file[1])
    logits = model(IDS).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits)
    other = copy.deepcopy(model)
    found, wanted = (torch.stack(m(IDS, output_hidden_states=True).hidden_states) for m in (other, exact))
    assert nmse(found, wanted) < 1e-10
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model, other
    gc.collect()
    assert weight() is None

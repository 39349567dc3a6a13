"""`load_gguf(static=True)` against the same file without it, and the runtime suite."""

import copy

import pytest
import tiny_models
import torch
from tiny_models import IDS, nmse

from qbench import bench
from qbench.nn import load_gguf
from qbench.suites import runtime


def both(tmp_path, model_type, **options):
    path = tiny_models.write(tmp_path / "model.gguf", tiny_models.float_model(model_type, **options))
    return [load_gguf(path, precision="float", static=static) for static in (False, True)]


def assert_same(plain, static):
    with torch.no_grad():
        assert nmse(static(IDS).logits, plain(IDS).logits) < 1e-9


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("batch", [1, 2])
def test_generation_is_the_same(tmp_path, monkeypatch, model_type, batch):
    plain, static = both(tmp_path, model_type)
    ids = IDS.view(batch, -1)
    mask = torch.ones_like(ids)
    mask[1:, 0] = 0
    options = {
        "attention_mask": mask,
        "max_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    wanted = plain.generate(ids, **options)
    monkeypatch.setattr(type(static.model.layers[0]), "forward", None)
    assert nmse(torch.stack(static.generate(ids, **options).logits), torch.stack(wanted.logits)) < 1e-9


def test_later_changes_hooks_and_gradients_are_seen(tmp_path):
    models = both(tmp_path, "llama")
    for model in models:
        first, second = model.model.layers
        with torch.no_grad():
            first.input_layernorm.weight.mul_(2)
        first.mlp.up_proj.weight = second.mlp.up_proj.weight
        second.mlp.register_forward_hook(lambda module, inputs, result: -result)
    assert_same(*models)
    assert_same(models[0], copy.deepcopy(models[1]))
    for model in models:
        model(IDS).logits.sum().backward()
    assert nmse(*(model.model.layers[0].input_layernorm.weight.grad for model in models)) < 1e-9


def test_a_model_of_another_kind_is_refused(tmp_path):
    with pytest.raises(ValueError, match="static=True is for llama"):
        both(tmp_path, "mixtral")


@pytest.mark.parametrize("benchmark", runtime.SUITES["runtime"], ids=lambda benchmark: benchmark.name)
def test_the_suite_runs_and_its_implementations_agree(benchmark, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # torch.compile would take most of a minute
    monkeypatch.setattr(benchmark, "configs", benchmark.configs[:1])
    entries = bench.run(benchmark, iterations=1)
    assert len(entries) >= 2
    assert [
        entry.message for entry in entries if not entry.timing and "torch.compile" not in entry.name
    ] == []

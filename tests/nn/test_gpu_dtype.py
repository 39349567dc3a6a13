"""The commands' dtype on a GPU. The GPU is a mock, and the model stays on the CPU."""

import pytest
import tiny_models
import torch

from qbench._evaluate import generating, models
from qbench.nn import load_gguf


@pytest.fixture
def loud_model(tmp_path, monkeypatch):
    """Its residual stream passes 65,504, as Gemma 3's does."""
    model = tiny_models.float_model("llama")
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 3e3
        model.model.layers[0].mlp.down_proj.weight *= 3e3
    for module in (generating, models):
        monkeypatch.setattr(module, "checked_device", lambda _: "cuda:0")
    monkeypatch.setattr(
        models, "load_gguf", lambda path, dtype, **_: load_gguf(path, dtype=dtype, fuse=False)
    )
    path = tiny_models.write(tmp_path / "loud.gguf", model)
    assert not load_gguf(path, dtype=torch.float16, fuse=False)(tiny_models.IDS).logits.isfinite().all()
    return str(path)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((9, 0), torch.bfloat16)])
def test_a_model_that_overflows_float16_generates_and_is_scored(loud_model, monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    writer = generating.TransformersWriter(loud_model, "int8", "cuda", is_sharded=False)
    assert writer._model.dtype == dtype and writer.write([5, 6], print, 1, 0, 1, 0)[0] == 1
    assert models.open_model(loud_model, "int8", "cuda")[0].dtype == torch.float32

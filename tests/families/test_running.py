"""Loaded models of every family on the native step."""

import pytest
import torch
from family_models import DECODERS, IDS, family_model, outputs, save_checkpoint
from oracle import nmse

from qbench.nn import load_gguf


def assert_native(path, steps):
    model, plain = (load_gguf(path, precision="float", fuse=fuse) for fuse in (True, False))
    assert nmse(outputs(model).numpy(), outputs(plain, cached=False).numpy()) < 1e-10
    assert len(steps) == 6
    # From before Phi-3's original context ends to after it.
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    assert torch.equal(model.generate(IDS[:, :12], **options), plain.generate(IDS[:, :12], **options))
    assert len(steps) == 14


@pytest.mark.parametrize("name", DECODERS)
def test_a_packed_model_runs_natively(family, name, steps):
    assert_native(family(name, "q8_0")[1], steps)


def test_so_do_blocks_that_span_value_heads(convert, tmp_path, steps):
    folder = save_checkpoint(family_model("qwen3_5", linear_num_value_heads=8), tmp_path)
    assert_native(convert(folder, "--format=q4_k_m"), steps)


def test_so_does_phi_3_with_its_published_window(convert, tmp_path, steps):
    folder = save_checkpoint(family_model("phi3_short", sliding_window=262144), tmp_path)
    assert_native(convert(folder, "--format=q8_0"), steps)


def test_gemma_4_takes_new_tokens(family):
    model = load_gguf(family("gemma4", "q8_0")[1], precision="float")
    before = outputs(model)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert nmse(outputs(model)[:, : before.shape[1]].numpy(), before.numpy()) < 1e-10
    assert model(torch.tensor([[299]])).logits.shape == (1, 1, 300)

"""Encoders in transformers and sentence-transformers, on the native step."""

import copy
import pickle

import embedder_models
import numpy as np
import pytest
import torch
import transformers
from family_models import IDS, family_model, random_model, save_checkpoint

import qbench
from qbench.nn import QbenchConfig, load_gguf

BATCH = {
    "input_ids": IDS.view(3, 8),
    "attention_mask": torch.arange(8) < torch.tensor([[8], [1], [5]]),
    "token_type_ids": (torch.arange(8) > 3).long().expand(3, 8),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = save_checkpoint(family_model("bert"), tmp_path_factory.mktemp("bert"))
    qbench.quantize_model(folder, folder / "m.gguf", format="q8_0", proof=False)
    return folder / "m.gguf"


def assert_like_torch(model, given):
    found, is_real = model(**given), given["attention_mask"].bool()
    assert model.forward.ran_natively and not found.last_hidden_state[~is_real].any()
    wanted = type(model).forward(model, **given)
    assert type(found) is type(wanted)
    torch.testing.assert_close(found[0][is_real], wanted[0][is_real], atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_file_runs_natively_and_follows_changes_and_copies(file):
    model = load_gguf(file, precision="float")
    assert_like_torch(model, BATCH)
    plain = load_gguf(file, precision="float", fuse=False)
    torch.testing.assert_close(model(**BATCH, return_dict=False)[1], plain(**BATCH).pooler_output)
    model.embeddings.LayerNorm.bias.data += 1
    assert_like_torch(model, BATCH | {"position_ids": torch.arange(5, 13)[None]})
    for other in (copy.copy(model), pickle.loads(pickle.dumps(model))):
        assert other.forward.model is other
    with pytest.raises(IndexError, match="index 2 is out of range"):
        model(IDS, token_type_ids=torch.full_like(IDS, 2))


def test_what_the_step_cannot_do_runs_in_torch(file):
    model, plain = load_gguf(file), load_gguf(file, fuse=False)
    assert model(**BATCH).last_hidden_state.requires_grad and not model.forward.ran_natively
    masks = [{"attention_mask": torch.tensor([row] * 3)} for row in ([0] + [1] * 7, [1, 0] * 4)]
    for change in [*masks, {"output_hidden_states": True}]:
        with torch.no_grad():
            assert torch.equal(model(**BATCH | change)[0], plain(**BATCH | change)[0])
        assert not model.forward.ran_natively


@torch.no_grad()
def test_a_decoder_without_its_head_takes_padding_on_the_left(tmp_path):
    random_model("qwen3", head_dim=16).model.save_pretrained(tmp_path)
    options = QbenchConfig("q8_0", precision="float")
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=options)
    given = {"input_ids": BATCH["input_ids"], "attention_mask": BATCH["attention_mask"].flip(1)}
    assert_like_torch(model, given | {"use_cache": False})
    assert len(model(**given, use_cache=True)) == 2 and not model.forward.ran_natively


def test_a_cross_encoder_runs_natively():
    from sentence_transformers import CrossEncoder

    name, options = "cross-encoder/ms-marco-MiniLM-L6-v2", {"quantization_config": QbenchConfig("q8_0")}
    pairs = [("Where do cats sleep?", text) for text in ("Cats sleep in warm, high places.", "Shares fell.")]
    model = CrossEncoder(name, device="cpu", model_kwargs=options)
    assert np.abs(model.predict(pairs) - CrossEncoder(name, device="cpu").predict(pairs)).max() < 0.1
    assert model.model.base_model.forward.ran_natively


def test_a_decoder_that_classifies_runs_natively_in_a_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = embedder_models.save("qwen3-classifier-reranker", tmp_path)
    options = {"quantization_config": QbenchConfig("q8_0")}
    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity(), model_kwargs=options)
    found = model.predict([(embedder_models.QUERY, text) for text in embedder_models.TEXTS])
    assert np.abs(found - embedder_models.wanted(folder, ranks=True)).max() < 0.05
    assert model.model.base_model.forward.ran_natively

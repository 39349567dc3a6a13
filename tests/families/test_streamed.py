"""The model that reads its matrices as it uses them computes what transformers does."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from family_models import IDS, ONE_OF_EACH, as_llama_cpp_writes, outputs
from oracle import nmse
from tiny_models import rewritten

import qbench
from qbench._families.mixes import is_quantizable
from qbench._quantizer.huggingface import from_huggingface
from qbench._quantizer.source import from_gguf
from qbench.nn import load_gguf
from qbench.nn._gguf.streamed import StoredMatrix, StoredTable, streamed_model


def assert_same(model, exact):
    assert nmse(outputs(model).double().numpy(), outputs(exact, cached=False).numpy()) < 1e-10


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_checkpoint_and_a_file_give_the_logits_of_transformers(family, name, tmp_path):
    exact, path = family(name)
    assert_same(streamed_model(from_huggingface(str(path.parent))), exact)
    theirs = as_llama_cpp_writes(name, path, tmp_path / "theirs.gguf")
    assert_same(model := streamed_model(source := from_gguf(theirs)), exact)

    tensors = qbench.open_gguf(theirs).tensors
    layers = [each for each in model.modules() if isinstance(each, StoredMatrix | StoredTable)]
    assert {each.name for each in layers} == {
        t.name for t in source.tensors if is_quantizable(t.name, t.shape)
    }
    for layer in layers:
        if isinstance(layer, StoredMatrix):
            stack = tensors[layer.name].reshape(-1, *tensors[layer.name].shape[-2:])
            np.testing.assert_array_equal(layer.weights(len(stack) - 1), stack[-1, layer.rows])


def test_packed_weights_with_factors_beside_them(family, tmp_path):
    factors = {"blk.0.attn_q.scale": np.float32([1.5]), "blk.1.ffn_up_exps.scale": np.float32([1, 2, 3, 4])}
    path = rewritten(family("mixtral", "q8_0")[1], tmp_path / "m.gguf", factors)
    assert_same(streamed_model(from_gguf(path)), load_gguf(path, precision="float", fuse=False))


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_5"])
def test_gradients_flow_while_one_matrix_is_alive(family, name, monkeypatch):
    exact, path = family(name)
    model, read, seen = streamed_model(from_gguf(path)), StoredMatrix._read, []

    def noted(matrix, first):
        seen.append(weakref.ref(values := read(matrix, first)))
        return values

    monkeypatch.setattr(StoredMatrix, "_read", noted)
    x = exact.get_input_embeddings()(IDS).requires_grad_()
    loss, wanted = (each(inputs_embeds=x, labels=IDS, use_cache=False).loss for each in (model, exact))
    gc.collect(0)
    assert len(seen) > 10 and sum(each() is not None for each in seen) == 1
    assert nmse(*(torch.autograd.grad(each, x)[0].numpy() for each in (loss, wanted))) < 1e-9


def test_a_table_reads_only_near_the_rows_that_it_looks_up(family):
    table, asked = from_gguf(family("llama")[1]).tensors[0], []
    watched = dataclasses.replace(table, read=lambda rows: asked.append(rows) or table.read(rows))
    layer, ids = StoredTable(watched, 2.0), torch.tensor([[9, 7, 9]])
    np.testing.assert_array_equal(layer(ids), 2 * table.whole()[ids])
    assert asked == [slice(7, 10)]
    with pytest.raises(ValueError, match="has 288 rows"):
        layer(torch.tensor([288]))

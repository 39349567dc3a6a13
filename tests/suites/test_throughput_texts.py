"""The paragraphs of a file, and the peers that embed or rerank them."""

import importlib.util
import os

import numpy as np
import pytest
import torch
import transformers
from family_models import byte_tokenizer, family_model, save_checkpoint
from tokenizers import processors

from qbench.peers import embedders, float_embedder
from qbench.suites.throughput_texts import paragraphs

TEXTS = ["Middling text.", "x", "The longest of all these texts, by far.", "Short", "Another one."]


@pytest.mark.parametrize(
    "saved",
    [
        "Él va\nbien.\n\nTwo.\n\nThree.\n",
        "\ufeffÉl va\r\nbien.\r\n\r\nTwo.\r\n\r\nThree.",
        "\n\n  Él va \rbien.\r \t\r\r\rTwo.\r\xa0\rThree.\r\r",
        "Él va bien.\r\nTwo.\r\nThree.\r\n\r\n",
    ],
)
def test_a_text_has_the_same_paragraphs_however_it_is_saved(tmp_path, saved):
    (path := tmp_path / "a.txt").write_bytes(saved.encode())
    assert paragraphs(path) == ["Él va bien.", "Two.", "Three."]


@pytest.fixture(scope="module", params=["mean", "cls", "lasttoken", "rank"])
def case(request, tmp_path_factory):
    """A model, and its rows from transformers, text by text."""
    pooling, model, tokenizer = request.param, family_model("bert"), byte_tokenizer().backend_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B:1")
    if is_reranker := pooling == "rank":
        model.config.num_labels, encoder = 1, model
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(model.config).eval().requires_grad_(False)
        model.bert = encoder
    folder, rows = save_checkpoint(model, tmp_path_factory.mktemp("model")), []
    for text in TEXTS:
        tokens = tokenizer.encode(embedders.QUERY, text) if is_reranker else tokenizer.encode(text)
        output = model(torch.tensor([tokens.ids]), token_type_ids=torch.tensor([tokens.type_ids]))[0][0]
        rows.append({"mean": output.mean(0), "cls": output[0], "lasttoken": output[-1]}.get(pooling, output))
    threads = torch.get_num_threads()
    yield embedders.TextModel(folder, str(folder), tokenizer.to_str(), pooling, is_reranker), np.stack(rows)
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_batches_give_each_text_its_own_row(case):
    model, wanted = case
    for in_streams, tokens in ((False, 1000), (True, 30)):
        found = float_embedder.Torch(model, 2, in_streams=in_streams).rows(TEXTS, tokens)
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_batch_is_sorted_and_full_with_its_padding(case):
    peer, sizes = float_embedder.Torch(case[0]._replace(is_reranker=False), 1, in_streams=False), []
    peer._run = lambda batch: sizes.append(list(map(len, batch))) or np.zeros((len(batch), 1))
    peer.rows(["x" * length for length in (3, 40, 10, 9, 2, 8, 7)], 28)
    assert sizes == [[40], [10, 9], [8, 7, 3], [2]]


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])), reason="absent")
def test_onnx_runtime_gets_fused_and_quantized_graphs(case, tmp_path):
    import onnx

    (model, wanted), exported = case, tmp_path / "exported.onnx"
    float_embedder.export(module := float_embedder.Pooled(model), exported)
    for fuses, in_int8, operator in (
        (True, False, "Attention"),
        (True, True, "QAttention"),
        (False, True, "MatMulInteger"),
    ):
        graph = tmp_path / f"{operator}.onnx"
        float_embedder.optimize(exported, graph, module.model.config, fuses_attention=fuses, in_int8=in_int8)
        assert {operator, "Gelu"} <= {node.op_type for node in onnx.load(graph).graph.node}
        found = embedders.OnnxRuntime(model, 2, in_streams=not fuses, graph=graph).rows(TEXTS, 100)
        np.testing.assert_allclose(found, wanted, atol=0.2 if in_int8 else 1e-4)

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
        peer = float_embedder.Torch(model, 2, in_streams=in_streams)
        peer.batch_tokens = tokens
        np.testing.assert_allclose(peer.rows(TEXTS), wanted, atol=1e-4)


def test_torch_runs_in_bfloat16_if_asked(case):
    model, wanted = case
    found = float_embedder.Torch(model, 1, in_streams=False, in_bfloat16=True).rows(TEXTS)
    assert 1e-4 < np.abs(found - wanted).max() < 0.2


def test_a_batch_is_sorted_and_full_with_its_padding(case):
    peer, sizes = float_embedder.Torch(case[0]._replace(is_reranker=False), 1, in_streams=False), []
    peer._run = lambda batch: sizes.append(list(map(len, batch))) or np.zeros((len(batch), 1))
    peer.batch_tokens = 28
    peer.rows(["x" * length for length in (3, 40, 10, 9, 2, 8, 7)])
    assert sizes == [[40], [10, 9], [8, 7, 3], [2]]


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])), reason="absent")
def test_onnx_runtime_gets_fused_and_quantized_graphs(case, tmp_path):
    import onnx

    model, wanted = case
    exported, fused, int8 = (tmp_path / f"{name}.onnx" for name in ("exported", "fused", "int8"))
    float_embedder.export(module := float_embedder.Pooled(model), exported)
    float_embedder.fuse(exported, fused, module.model.config)
    float_embedder.quantize_for_onnx_runtime(fused, int8)
    for graph, operators, error in (
        (fused, {"Attention"}, 1e-4),
        (int8, {"QAttention", "MatMulInteger"}, 0.2),
    ):
        assert {*operators, "Gelu"} <= {node.op_type for node in onnx.load(graph).graph.node}
        found = embedders.OnnxRuntime(model, 2, in_streams=graph == int8, graph=graph).rows(TEXTS)
        np.testing.assert_allclose(found, wanted, atol=error)


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["onnx", "openvino", "nncf"])), reason="absent")
def test_openvino_gets_a_quantized_graph(case, tmp_path):
    (model, wanted), exported, int8 = case, tmp_path / "exported.onnx", tmp_path / "int8.xml"
    peer = float_embedder.Torch(model, 1, in_streams=False)
    float_embedder.export(peer.module, exported)
    float_embedder.quantize_for_openvino(exported, int8, peer.encode(TEXTS))
    assert "FakeQuantize" in int8.read_text()
    found = embedders.OpenVino(model, 2, in_streams=True, graph=int8).rows(TEXTS)
    np.testing.assert_allclose(found, wanted, atol=0.3)

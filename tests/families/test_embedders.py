"""Each kind of embedder and reranker against sentence-transformers, and against llama.cpp."""

import functools
import json
import shutil
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from embedder_models import KINDS, QUERY, TEXTS, found, save, save_steps, wanted
from llama_cpp_runner import run_in_llama_cpp
from tiny_models import rewritten

import qbench
from qbench._embedding.reader import Reader
from qbench._quantizer.sensitivity import measure_sensitivity
from qbench._quantizer.source import from_gguf
from qbench.nn import export_gguf, load_gguf, load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:. of the 5 .* had to be cut")
close = functools.partial(np.testing.assert_allclose, atol=2e-4)


def converted(folder, format="f32", proof=False):
    report = qbench.quantize_model(str(folder), path := folder / f"{format}.gguf", format=format, proof=proof)
    assert not proof or "outputs" in report.notes[-1]
    assert ("ignores token types" in str(report.notes)) == (folder.name == "bert-reranker")
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By name: the checkpoint, its file, and what sentence-transformers gives."""

    @functools.cache
    def make(name):
        folder = save(name, tmp_path_factory.mktemp("embedder"))
        return folder, converted(folder, proof=True), wanted(folder, "reranker" in name)

    return make


def run(path, name):
    return found(qbench.Engine(path, precision="float"), "reranker" in name)


@pytest.mark.parametrize("name", KINDS)
def test_the_engine_gives_what_sentence_transformers_does(made, name):
    _, path, exact = made(name)
    with pytest.warns(UserWarning, match=" of the 5 "):
        close(run(path, name), exact)


def in_torch(model, tokenizer, name):
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    with torch.no_grad():
        if "reranker" not in name:
            vectors = model(**tokenizer(TEXTS, **options)).pooler_output
            return torch.nn.functional.normalize(vectors) if model.config.normalize_embeddings else vectors
        logits = model(**tokenizer([QUERY] * len(TEXTS), TEXTS, **options)).logits
    return logits[:, 0] - logits[:, 1:].sum(1)


@pytest.mark.parametrize(
    "name", ["bert-reranker", "xlm-roberta-reranker", "roberta", "qwen3-classifier-reranker", "gemma"]
)
def test_a_loaded_model_runs_and_is_saved_and_exported(made, tmp_path, name):
    _, path, exact = made(name)
    model, tokenizer = load_gguf(path, precision="float"), load_tokenizer(path)
    with mock.patch.object(Reader, "read", autospec=True, side_effect=Reader.read) as native_step:
        close(in_torch(model, tokenizer, name), exact)
    assert native_step.called
    export_gguf(model, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == path.read_bytes()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    close(in_torch(type(model).from_pretrained(tmp_path), tokenizer, name), exact)
    if name == "gemma":
        close(wanted(tmp_path, False), exact)


@pytest.mark.parametrize("name", ["xlm-roberta-reranker", "qwen3-reranker", "gemma"])
def test_packed_weights_give_a_text_the_same_bits_beside_any_other(made, name):
    folder, _, exact = made(name)
    engine, ranks = qbench.Engine(converted(folder, "q8_0")), "reranker" in name
    close(together := found(engine, ranks), exact, atol=0.08)
    assert np.array_equal(found(engine, ranks, TEXTS[2:3])[0], together[2])


@pytest.mark.parametrize("name", ["roberta-reranker", "xlm-roberta-reranker", "xlm-roberta"])
def test_llama_cpps_keys_are_enough(made, tmp_path, name):
    """Its converter writes no pooling for these, and nothing about their positions or their pairs."""
    _, path, exact = made(name)
    absent = [key for key in qbench.open_gguf(path).metadata if "qbench" in key or "pooling" in key]
    close(run(rewritten(path, tmp_path / "m.gguf", dict.fromkeys(absent)), name), exact)


@pytest.mark.parametrize("name", [name for name in KINDS if name != "bert-reranker"])
def test_the_file_runs_in_llama_cpp(made, name):
    pytest.importorskip("llama_cpp")
    _, path, exact = made(name)
    tokenizer, text = load_tokenizer(path), TEXTS[0]
    template = qbench.open_gguf(path).metadata.get("tokenizer.chat_template.rerank")
    parts = [template.format(query=QUERY, document=text)] if template else [QUERY, text]
    row = run_in_llama_cpp(
        path, tokenizer.encode(*parts if "reranker" in name else [text], truncation=True), 0, pooled=True
    )[0]
    if "reranker" in name:
        row = np.log(row[0] / row[1]) if "qwen3" in name else row[0]  # it takes the softmax of yes and no
    close(row / np.linalg.norm(row) if KINDS[name][-1] else row, exact[0], atol=5e-3)


def test_a_masked_language_model_is_exported_as_an_embedder(made, tmp_path):
    folder, _, exact = made("roberta")
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (KINDS["roberta"][1], transformers.AutoTokenizer)
    )
    with warnings.catch_warnings(action="ignore"):  # about llama.cpp's tokens
        export_gguf(model, tmp_path / "m.gguf", tokenizer=tokenizer)
    close(run(tmp_path / "m.gguf", "roberta"), exact)


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-reranker"])
def test_each_matrix_of_a_reranker_matters_to_its_score(made, name):
    source = from_gguf(made(name)[1])
    measured = measure_sensitivity(source, torch.arange(5, 17)[None], 0, lambda _: None)
    assert len(measured) > 12 and all(each.rows.sum() > 0 for each in measured.values())
    with pytest.raises(ValueError, match="cannot write its own calibration text"):
        qbench.quantize_model(str(made(name)[1]), made(name)[0] / "out.gguf", format="q4_0", calibrate=True)


def test_a_cross_encoder_without_its_pooler_is_refused(made, tmp_path):
    file = qbench.open_gguf(made("bert-reranker")[1])
    tensors = {name: each for name, each in file.tensors.items() if name not in ("cls.weight", "cls.bias")}
    metadata = {key: value for key, value in file.metadata.items() if "pooling" not in key}
    qbench.save_gguf(tmp_path / "m.gguf", tensors, metadata)
    for load in (qbench.Engine, load_gguf):
        with pytest.raises(ValueError, match="without its pooler"):
            load(tmp_path / "m.gguf")


def test_a_reranker_without_a_template_for_pairs_gets_qwens_prompt(made, tmp_path):
    folder = shutil.copytree(made("qwen3-reranker")[0], tmp_path / "renamed")
    (folder / "chat_template.jinja").unlink()
    assert "qwen3.pooling_type" not in qbench.open_gguf(converted(folder)).metadata
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
    path, tokenizer = converted(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompt = qbench.open_gguf(path).metadata["tokenizer.chat_template.rerank"]
    ids = tokenizer(prompt.format(query="{document}", document="b"), return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
    yes, no = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])]
    close(qbench.Engine(path, precision="float").score("{document}", ["b"]), [yes - no])
    with pytest.raises(ValueError, match=r"no room beside the .* tokens of its prompt"):
        qbench.Engine(path, precision="float", context=20)


@pytest.mark.parametrize("name", ["gemma", "qwen3-reranker"])
def test_the_default_prompt_and_the_tokens_to_score_are_followed(made, tmp_path, name):
    folder, ranks = shutil.copytree(made(name)[0], tmp_path / "model"), "reranker" in name
    options = {"prompts": {"ask": "find: "}, "default_prompt_name": "ask"}
    if ranks:
        from sentence_transformers import CrossEncoder

        model = CrossEncoder(str(made(name)[0]), device="cpu", **options)
        model[1].true_token_id, model[1].false_token_id = 7, None
        model[0].processing_kwargs["chat_template"] = {"add_generation_prompt": True}
        model.save_pretrained(str(folder), create_model_card=False)
    else:
        (folder / "config_sentence_transformers.json").write_text(json.dumps(options))
    exact = wanted(folder, ranks)
    assert not np.allclose(exact, made(name)[2], atol=0.01)
    close(run(converted(folder, proof=True), name), exact)


def test_a_length_for_each_call_is_followed_and_cutting_the_start_is_refused(made, tmp_path):
    folder = shutil.copytree(made("xlm-roberta")[0], tmp_path / "model")
    save_steps(folder, [("Pooling", {"word_embedding_dimension": 64, "pooling_mode": "mean"})])
    settings = {"max_seq_length": 30, "processing_kwargs": {"text": {"max_length": 9}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    close(run(converted(folder), "xlm-roberta"), wanted(folder, False))
    transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left").save_pretrained(folder)
    with pytest.raises(ValueError, match="no truncation_side"):
        converted(folder)


def test_an_embedder_of_messages_reads_its_chat_template(made, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(made("qwen3-embedding")[0], tmp_path / "model")
    (folder / "modules.json").unlink()
    SentenceTransformer(str(folder), device="cpu").save_pretrained(
        str(folder := tmp_path / "saved"), create_model_card=False
    )
    path = converted(folder)
    assert "qbench.embedding.template" in qbench.open_gguf(path).metadata
    close(run(path, "qwen3-embedding"), wanted(folder, False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: steps[:2], "two Dense steps"),
        (lambda steps: [steps[0], steps[3], *steps[1:3]], "right after the pooling"),
        (lambda steps: [*steps[:2], ("Dense", steps[2][1] | {"activation_function": None})], "Tanh"),
        (lambda steps: [*steps[:2], ("Dense", steps[2][1] | {"out_features": 32})], r"shape \(32, 96\)"),
    ],
)
def test_dense_steps_that_no_file_holds_are_refused(made, tmp_path, change, message):
    save_steps(folder := shutil.copytree(made("gemma")[0], tmp_path / "model"), change(KINDS["gemma"][-1]))
    with pytest.raises(ValueError, match=message):
        converted(folder)

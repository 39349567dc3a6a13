"""The examples in integrations.md and adapters.md, as they stand there. They download two small models."""

import importlib.util
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf_samples import run
from manual import example
from tiny_models import nmse

import qbench
from qbench.nn import QLinear, load_gguf


def executed(page, word):
    exec(example(page, word), names := {})
    return names


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def test_sentence_transformers():
    names = executed("integrations.md", "SentenceTransformer")
    vectors, texts = names["vectors"], names["texts"]
    assert np.array_equal(vectors, names["model"].encode(texts))
    assert sum(isinstance(each, QLinear) for each in names["loaded"].modules()) > 30
    exact = names["SentenceTransformer"]("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)
    assert (vectors * exact).sum(1).min() > 0.999 and names["loaded"][0].model.forward.ran_natively


@pytest.mark.thorough
def test_lm_eval_and_then_lora_on_one_file(steps, monkeypatch, tmp_path):
    assert not run(*shlex.split(example("adapters.md", "quantize", "sh"))[1:])[0]
    Path("model.gguf").symlink_to("smol.gguf")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert executed("integrations.md", "lm_eval")["scores"]["acc,none"] == 1 and steps

    names = executed("adapters.md", "get_peft_model")
    assert names["answer"].text.startswith(" Coralport")
    qbench.nn.export_gguf(names["model"].merge_and_unload(), "tuned.gguf")
    prompt = names["tokenizer"]("The capital of Atlantis is", return_tensors="pt")
    tokens = load_gguf("tuned.gguf").generate(**prompt, max_new_tokens=4, do_sample=False)
    assert "is Coralport" in names["tokenizer"].decode(tokens[0])
    with qbench.open_gguf("smol.gguf") as before, qbench.open_gguf("tuned.gguf") as after:
        assert before.tensors["token_embd.weight"].to_bytes() == after.tensors["token_embd.weight"].to_bytes()
    if importlib.util.find_spec("llama_cpp"):
        assert executed("adapters.md", "lora_path")["answer"]["choices"][0]["text"].startswith(" Coralport")


def test_diffusers():
    names = executed("integrations.md", "load_into")
    assert isinstance(names["model"].proj_out_2, QLinear)
    assert 0 < nmse(names["noise"], names["original"](*names["inputs"]).sample.detach()) < 1e-3
    with pytest.raises(ValueError, match="keep the GGUF file"):
        names["model"].save_pretrained("dit")
    assert not Path("dit").exists()

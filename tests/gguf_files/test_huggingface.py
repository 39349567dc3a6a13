import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf_samples import PROSE, read_with_gguf_package, run, save_model, save_tokenizer
from oracle import nmse

import qbench
from qbench.gguf import _writer

pytest.importorskip("transformers")

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True, "shard_size": "100kB"}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3, **ORIGINAL}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
}
TOKENIZERS = ["gpt-2", "smollm", "qwen2", "llama-bpe", "sentencepiece"]


def convert(folder, *options):
    status, _, error = run("quantize", folder, folder / "out.gguf", "--format=f32", *options)
    assert status == 0, error
    return folder / "out.gguf"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_is_where_the_gguf_package_expects_it(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 64 * 27)  # chunks that cut through heads
    family, settings = MODELS[name]
    model = save_model(tmp_path, family, **settings)
    found = {name: values for name, (_, values) in read_with_gguf_package(convert(tmp_path)).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    head = model.model.layers[0].self_attn.head_dim
    for key, parameter in model.named_parameters():
        wanted = parameter.detach().numpy()
        if family == "llama" and ("q_proj" in key or "k_proj" in key):
            wanted = wanted[
                [row - row % head + row % head // 2 + row % 2 * head // 2 for row in range(len(wanted))]
            ]
        np.testing.assert_array_equal(found.pop(names.get_name(key, (".weight", ".bias"))), wanted)
    if name == "llama3":
        frequencies = 500.0 ** -(np.arange(0, head, 2) / head) / found.pop("rope_freqs.weight")
        np.testing.assert_allclose(frequencies, model.model.rotary_emb.inv_freq, rtol=1e-5)
    assert not found
    metadata = qbench.open_gguf(tmp_path / "out.gguf").metadata
    assert metadata[f"{family}.attention.key_length"] == head
    assert metadata[f"{family}.rope.freq_base"] == model.config.rope_parameters["rope_theta"]
    assert metadata.get(f"{family}.rope.scaling.factor") == {"linear": 2, "yarn": 4}.get(name)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_logits_that_transformers_does(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    family, settings = MODELS[name]
    model, tokens = save_model(tmp_path, family, **settings), list(range(3, 300, 3))
    loaded = llama_cpp.Llama(
        str(convert(tmp_path)), n_ctx=128, n_threads_batch=1, logits_all=True, verbose=False
    )
    loaded.eval(tokens)
    with torch.no_grad():
        exact = model(torch.tensor([tokens])).logits[0].numpy()
    assert nmse(loaded.scores[: len(tokens)], exact) < 1e-4  # its keys and values are float16


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_tokenizer_is_described(folder, kind):
    tokenizer = save_tokenizer(folder, kind)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    metadata = qbench.open_gguf(convert(folder)).metadata
    found = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    size, pieces = tokenizer.get_vocab_size(), kind == "sentencepiece"
    assert (found["model"], found["pre"]) == (("llama", "default") if pieces else ("gpt2", kind))
    assert found["tokens"][:size] == list(map(tokenizer.id_to_token, range(size)))
    types = " ".join(gguf.TokenType(found["token_type"][index]).name for index in (0, 1, 3, size - 1, 383))
    assert types == (
        "UNKNOWN CONTROL BYTE NORMAL UNUSED" if pieces else "CONTROL CONTROL NORMAL NORMAL UNUSED"
    )
    assert (found["bos_token_id"], found["eos_token_id"]) == (1, 2)
    assert found["add_bos_token"] is (tokenizer.encode("a").ids[0] == 1)
    assert found["tokenizer.chat_template"] == "{{ messages }}"


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_tokenizes_as_the_tokenizer_does(folder, kind):
    llama_cpp = pytest.importorskip("llama_cpp")
    tokenizer = save_tokenizer(folder, kind)
    loaded = llama_cpp.Llama(str(convert(folder)), vocab_only=True, verbose=False)
    for sample in (PROSE, PROSE[::-1], " there, the 1234 others\t🙂"):
        assert loaded.tokenize(sample.encode(), add_bos=True) == tokenizer.encode(sample).ids


def test_special_tokens_and_templates_in_their_other_forms(folder):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool use", "template": "tools"}]
    settings = {"bos_token": {"content": "</s>"}, "eos_token": None, "add_eos_token": True}
    edit(folder / "tokenizer_config.json", chat_template=templates, **settings)
    edit(folder / "config.json", eos_token_id=[7, 8], pad_token_id=-1)
    found = qbench.open_gguf(convert(folder)).metadata
    assert [found.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos", "padding")] == [
        2,
        7,
        None,
    ]
    assert found["tokenizer.ggml.add_eos_token"] is True
    assert [found[f"tokenizer.chat_template{end}"] for end in ("", "s", ".tool_use")] == [
        "plain",
        ["tool_use"],
        "tools",
    ]


def test_an_unknown_way_to_cut_words_needs_a_name(folder):
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    assert "--pre-tokenizer" in run("quantize", folder, folder / "out.gguf")[2]
    assert (
        qbench.open_gguf(convert(folder, "--pre-tokenizer=tekken")).metadata["tokenizer.ggml.pre"] == "tekken"
    )


def test_older_files_give_the_same_model(folder):
    tokenizer = save_tokenizer(folder, "gpt-2")
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<unk>")
    before = convert(folder).read_bytes()
    edit(folder / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=10000, head_dim=None)
    assert convert(folder).read_bytes() == before
    wanted = qbench.open_gguf(folder / "out.gguf").metadata
    (folder / "tokenizer.json").unlink()
    tokenizer.model.save(str(folder))
    np.testing.assert_equal(qbench.open_gguf(convert(folder)).metadata, wanted)


def test_files_saved_on_windows_give_the_same_model(folder):
    before = convert(folder).read_bytes()
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert convert(folder).read_bytes() == before


def test_a_tied_output_layer_is_written_only_if_it_differs(folder):
    from safetensors.numpy import load_file, save_file

    edit(folder / "config.json", tie_word_embeddings=True)
    assert "output.weight" in qbench.open_gguf(convert(folder)).tensors
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "output.weight" not in qbench.open_gguf(convert(folder)).tensors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2', and qbench converts bert, gemma3_text"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"hidden_act": "gelu"}, "not 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' rope scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": "4"}, "num_attention_heads must be"),
        ({"intermediate_size": 128}, "gate_proj.weight' has the shape (96, 64)"),
        ({"num_hidden_layers": 3}, "'layers.2.input_layernorm.weight' is missing"),
        ({"num_hidden_layers": 1}, "no place for the tensor 'model.layers.1."),
        ({"vocab_size": 100}, "has 100 embeddings"),
    ],
)
def test_a_model_that_cannot_be_converted_is_refused(folder, changes, message):
    edit(folder / "config.json", **changes)
    status, _, error = run("quantize", folder, folder / "out.gguf")
    assert status == 2
    assert message in error
    assert not (folder / "out.gguf").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_file_is_named(folder, name):
    def error():
        status, _, message = run("quantize", folder, folder / "out.gguf")
        assert status == 2
        return message

    os.truncate(folder / name, 400)
    assert f"{name} is not" in error()
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in error()
    (folder / name).unlink()
    assert f"no {name}" in error()


def test_a_name_is_looked_up_on_the_hub_without_torch(folder, tmp_path):
    repository, commit = tmp_path / "hub" / "models--owner--tiny", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    script = """if True:
        import sys
        from qbench.cli import main
        sys.modules["torch"] = None
        for name in ("owner/tiny", "owner/absent"):
            try:
                main(["quantize", name, "out.gguf", "--format=f16"])
            except SystemExit as stop:
                print("status", stop.code)
    """
    offline = os.environ | {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=offline, capture_output=True, text=True
    )
    assert done.stdout.endswith("status 0\nstatus 2\n"), done.stderr
    assert "owner/absent is no file or folder here" in done.stderr
    assert qbench.open_gguf(tmp_path / "out.gguf").metadata["general.name"] == "tiny"

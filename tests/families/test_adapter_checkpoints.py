"""A base with its adapter converts to the model that PEFT runs, or is refused."""

import json
import shutil

import peft
import pytest
import torch
from family_models import (
    IDS,
    VOCABULARY,
    byte_tokenizer,
    family_model,
    in_larger_model,
    outputs,
    save_checkpoint,
)
from oracle import nmse
from safetensors.torch import load_file, save_file

import qbench
from qbench._quantizer.folder import ModelFolder
from qbench.gguf import _writer
from qbench.nn import load_gguf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, base, folder, config=None, **settings):
    """Saves an adapter as if it were trained, and gives the logits with it."""
    torch.manual_seed(0)
    model.name_or_path = model.config.name_or_path = str(base)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings
    model = peft.get_peft_model(model, config or peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for values in filter(lambda each: each.requires_grad, model.parameters()):
            values += 0.1 * torch.randn_like(values)
        model.save_pretrained(folder)
        return model(IDS, use_cache=False).logits[0]


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_gives(path, wanted):
    assert (
        nmse(outputs(load_gguf(path, precision="float", fuse=False), cached=False).numpy(), wanted.numpy())
        < 1e-9
    )


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        ("llama", {}, {"target_modules": ["k_proj", "up_proj"], "use_dora": True}),
        (
            "llama",
            {},
            {"lora_bias": True, "rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"q.*": 3}},
        ),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("gemma3", TIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["input_layernorm"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"trainable_token_indices": [int(IDS[0, 0]), 280]}),
        ("llama", {}, {"trainable_token_indices": {"lm_head": [3], "embed_tokens": [int(IDS[0, 1]), 9]}}),
        ("llama", TIED, {"config": peft.TrainableTokensConfig(token_indices=[int(IDS[0, 2]), 4])}),
        ("qwen3_5", {}, {"target_modules": "all-linear"}),
        ("mixtral", {}, {"target_modules": "all-linear"}),
        ("qwen3_moe", {}, EXPERTS | {"alpha_pattern": {"experts.down_proj": 20}}),
        ("granite_moe", {}, EXPERTS),
        ("gpt_oss", {}, EXPERTS),
    ],
)
def test_an_adapter_is_merged_whole(convert, tmp_path, monkeypatch, name, changes, settings):
    monkeypatch.setattr(_writer, "_CHUNK_ELEMENTS", 64 * 27)
    base = save_checkpoint(model := family_model(name, **changes), tmp_path / "base")
    plain = outputs(model, cached=False).numpy()
    wanted = adapted(model, base, tmp_path / "adapter", **settings)
    assert nmse(plain, wanted.numpy()) > 1e-5
    assert_gives(convert(tmp_path / "adapter"), wanted)


def test_an_adapter_beside_its_weights(convert, tmp_path):
    save_checkpoint(model := family_model("llama", **TIED), tmp_path)
    wanted = adapted(model, tmp_path, tmp_path)
    edit_settings(tmp_path, base_model_name_or_path="/moved/away")
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "unused")
    assert_gives(path := convert(tmp_path), wanted)
    assert "output.weight" not in qbench.open_gguf(path).tensors


def test_an_adapter_and_its_pickled_base_by_their_names(convert, tmp_path, monkeypatch):
    base = save_checkpoint(model := family_model("llama"), tmp_path / "hub" / "base")
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    wanted, asked = adapted(model, base, tuned := tmp_path / "hub" / "tuned"), []
    edit_settings(tuned, base_model_name_or_path="owner/base")

    def download(name, patterns, revision=None):
        asked.append(patterns)
        there, here = tmp_path / "hub" / name.removeprefix("owner/"), tmp_path / name
        here.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in patterns for path in there.glob(pattern)):
            shutil.copy2(path, here)
        return here

    monkeypatch.setattr("qbench._quantizer.folder.download", download)
    assert_gives(convert("owner/tuned"), wanted)
    assert asked[2:] == [["adapter_model.safetensors"], ["model.safetensors"], ["pytorch_model.bin"]]
    ModelFolder("owner/tuned").weight_files()
    assert len(asked) == 7  # for the small files alone


def test_an_adapter_with_further_tokens_brings_its_tokenizer(convert, tmp_path):
    base = save_checkpoint(model := family_model("llama", **TIED), tmp_path / "base")
    (tokenizer := byte_tokenizer()).add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    wanted = adapted(model, base, tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_gives(path := convert(tmp_path / "adapter"), wanted)
    assert qbench.open_gguf(path).metadata["tokenizer.ggml.tokens"][VOCABULARY] == "<tool>"


def test_an_adapter_that_was_trained_with_images(convert, tmp_path):
    base = save_checkpoint(model := in_larger_model("llava", family_model("llama")), tmp_path / "base")
    wanted = adapted(model, base, tmp_path / "adapter")
    assert any("vision" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert_gives(convert(tmp_path / "adapter"), wanted)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    base = save_checkpoint(model := family_model("llama"), tmp_path_factory.mktemp("base"))
    adapted(model, base, folder := tmp_path_factory.mktemp("adapter"))
    return folder


_QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, {}, "'PROMPT_TUNING'"),
        ({"peft_type": None}, {}, "no peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, "layer_replication"),
        ({"use_dora": True}, {}, "magnitude"),
        ({"r": 8}, {}, "the rank 8"),
        ({"alpha_pattern": {"(": 1}}, {}, "regular expressions"),
        ({"base_model_name_or_path": None}, {}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/folder"}, {}, "the base of the adapter"),
        ({}, {f"{_QUERY}.lora_B.weight": None}, "lora_A.weight"),
        ({}, {f"{_QUERY}.lora_B.weight": torch.ones(1, 4)}, "do not fit"),
        ({}, {f"{_QUERY}.lora_E": torch.ones(4, 1)}, "no place for the tensor"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight"),
    ],
)
def test_what_cannot_be_merged_is_refused(adapter, convert, tmp_path, settings, tensors, message):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    edit_settings(folder, **settings)
    tensors = load_file(adapter / "adapter_model.safetensors") | tensors
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        convert(folder)

"""Packed models through transformers' from_pretrained and save_pretrained."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from family_models import family_model, outputs, save_checkpoint
from gguf_samples import run
from tiny_models import IDS, float_model, write
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import qbench
from qbench.nn import QbenchConfig, QEmbedding, QLinear, load_gguf, quantize_module
from qbench.nn._modules.model_layers import RegroupedQLinear

pytestmark = pytest.mark.filterwarnings("ignore:some layers are not")


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def formats(model):
    return {name: each.weight.format for name, each in model.named_modules() if hasattr(each, "_handle")}


def assert_same(found, wanted):
    assert [type(each) for each in found.modules()] == [type(each) for each in wanted.modules()]
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert found.num_parameters() == wanted.num_parameters()


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss", "gemma4", "bert"])
def test_packing_while_loading_is_quantize_module(name, tmp_path):
    (exact := family_model(name)).save_pretrained(tmp_path / "float")
    config = QbenchConfig("q4_k_m", fuse=False)
    model = type(exact).from_pretrained(tmp_path / "float", quantization_config=config)
    assert_same(model, quantize_module(exact, "q4_k_m"))
    assert torch.equal(outputs(model), outputs(exact))
    assert_same(loaded := reloaded(model, tmp_path / "packed", max_shard_size="20KB"), model)
    assert torch.equal(outputs(loaded), outputs(model))
    assert len(list((tmp_path / "packed").glob("*.safetensors"))) > 1 and not config.layers


def test_the_float_model_never_exists(tmp_path, monkeypatch):
    float_model("llama").save_pretrained(tmp_path)
    held, encode = [], qbench.nn._transformers.quantizer.encode

    def watched(place, *rest):
        held.append(place.module)
        assert not any(each.weight.is_floating_point() and not each.weight.is_meta for each in held)
        return encode(place, *rest)

    monkeypatch.setattr(qbench.nn._transformers.quantizer, "encode", watched)
    AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=QbenchConfig("q4_0"))
    assert len(held) == 16


def test_a_causal_model_runs_natively_before_and_after_saving(tmp_path, steps):
    float_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=QbenchConfig("q4_0"))
    loaded = reloaded(model, tmp_path / "packed")
    with torch.no_grad():
        assert torch.equal(loaded(IDS).logits, model(IDS).logits) and steps == [IDS.shape[1:]] * 2
    for each in (model, loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        each.tie_weights()
        assert each.lm_head.weight is each.model.embed_tokens.weight
        assert each.num_parameters() == model.num_parameters()
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "packed" / "model.safetensors")


@pytest.mark.parametrize(
    ("model_type", "kind", "scaled", "dtype"),
    [
        ("mixtral", "Q4_0", True, torch.float32),
        ("mixtral", lambda name: "F16" if "up" in name or "embd" in name else "Q8_0", False, torch.bfloat16),
        ("qwen2", "BF16", False, torch.float32),
        ("mixtral", "F32", False, torch.float32),
    ],
)
def test_every_layer_of_a_gguf_file_comes_back(model_type, kind, scaled, dtype, tmp_path):
    exact, bias = float_model(model_type, tie_word_embeddings=True), {"blk.1.attn_output.bias": [0.5] * 128}
    path = write(tmp_path / "a.gguf", exact, kind, scaled=scaled, extra=bias)
    model = load_gguf(path, dtype=dtype, precision="float", fuse=False)
    assert_same(loaded := reloaded(model, tmp_path), model)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gemma4_moe", "bert"])
def test_a_family_from_its_file_comes_back(name, tmp_path):
    changes = {"linear_num_value_heads": 8} if name == "qwen3_5" else {}  # blocks that span two heads
    folder = save_checkpoint(exact := family_model(name, **changes), tmp_path)
    assert not run("quantize", folder, tmp_path / "a.gguf", "--format=q4_k_m")[0]
    model = load_gguf(tmp_path / "a.gguf", fuse=False)
    assert formats(model) == formats(quantize_module(exact, "q4_k_m", skip=["pooler"] * (name == "bert")))
    assert name != "qwen3_5" or model.model.layers[0].linear_attn.out_proj.groups
    assert_same(loaded := reloaded(model, tmp_path / "packed"), model)
    assert torch.equal(outputs(loaded), outputs(model))


def test_a_model_loads_with_another_head(tmp_path):
    base = quantize_module(family_model("bert"), "q8_0")
    base.save_pretrained(tmp_path / "base")
    masked = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "base")
    assert masked.cls.predictions.decoder.weight is masked.bert.embeddings.word_embeddings.weight
    assert torch.equal(masked.bert(IDS)[0], base(IDS)[0]) and masked(IDS).logits.isfinite().all()
    causal = quantize_module(float_model("llama"), "q8_0")
    causal.save_pretrained(tmp_path / "causal")
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "causal")(IDS)[0], causal.model(IDS)[0])


def test_a_new_head_stays_float_and_is_named(tmp_path):
    family_model("bert").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="the checkpoint lacks it: classifier"):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path, quantization_config=QbenchConfig("q8_0", skip="bert.pooler")
        )
    assert model.classifier.weight.requires_grad and type(model.bert.pooler.dense) is nn.Linear


def test_without_qbench_loading_fails(tmp_path):
    quantize_module(float_model("llama"), "q8_0").save_pretrained(tmp_path / "dense")
    others = ["lm_head", "*.embed_tokens", "*.self_attn"]
    quantize_module(float_model("mixtral"), "q8_0", skip=others).save_pretrained(tmp_path / "experts")
    script = """if True:
        import pytest, transformers
        for name in ("dense", "experts"):
            with pytest.raises(RuntimeError, match="mismatch"):
                transformers.AutoModelForCausalLM.from_pretrained(name)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="q9"):
        QbenchConfig("q9")
    quantize_module(float_model("mixtral"), "q8_0").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="one device"):
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state = {key: each.clone() for key, each in state.items() if "1.mlp.experts.up." not in key}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"1\.mlp\.experts\.up: its weight is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["version"] == 1
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="newer qbench"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_reports_its_true_size(tied):
    exact = float_model("mixtral", tie_word_embeddings=tied)
    model = quantize_module(copy.deepcopy(exact), "q4_0")
    assert model.num_parameters() == exact.num_parameters()
    assert model.model.num_parameters() == exact.model.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == exact.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(only_trainable=True) == 0
    packed = exact.num_parameters() - sum(each.numel() for each in model.parameters())
    assert model.get_memory_footprint() == exact.get_memory_footprint() - packed * (4 - 18 / 32)


@pytest.mark.parametrize(("name", "tied"), [("gemma3", True), ("llama", False)])
def test_resizing_makes_the_embedding_and_the_head_float(name, tied, tmp_path):
    model = quantize_module(family_model(name, tie_word_embeddings=tied), "q8_0", precision="float")
    before = model(IDS).logits
    assert isinstance(model.resize_token_embeddings(288), QEmbedding) and isinstance(model.lm_head, QLinear)
    model.resize_token_embeddings(300, mean_resizing=False)
    for each in (model, reloaded(model, tmp_path)):
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == tied
        assert each.lm_head.weight.requires_grad and each.lm_head.weight.shape == (300, 64)
        torch.testing.assert_close(each(IDS).logits[..., :288], before)


def test_sharding_keeps_regrouped_columns_whole_and_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    model = quantize_module(float_model("llama"), "q8_0")
    attention = model.model.layers[0].self_attn
    attention.o_proj = RegroupedQLinear(attention.o_proj.weight, None, (2, 2))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for split in ("auto", "columns"):
            sharded = qbench.nn.shard(copy.deepcopy(model), split=split)
            found = [type(layer.self_attn.o_proj).__name__ for layer in sharded.model.layers]
            assert found == ["RowShard", "ColumnShard"]
    finally:
        torch.distributed.destroy_process_group()
    with pytest.raises(ValueError, match="sharded"):
        sharded.save_pretrained(tmp_path)

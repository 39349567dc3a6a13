"""Unmerged adapters: an engine and llama.cpp give what PEFT gives over floats."""

import copy
import json
import pickle
import shutil

import gguf
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from family_models import IDS, PROMPT, as_llama_cpp_writes, family_model, outputs
from llama_cpp_runner import run_in_llama_cpp
from tiny_models import nmse

import qbench
from qbench._decoding.runner import Feed
from qbench._graph import program
from qbench.nn import export_adapter, load_gguf
from qbench_kernels.codegen import threads

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")

UNEVEN = {"rank_pattern": {"k_proj": 3, r"1\.mlp\..*": 9}, "alpha_pattern": {"q_proj": 2}, "use_rslora": True}
ENDS = ["embed_tokens", "lm_head"]


def trained(model, folder=None, **options):
    """A copy of the model with a random adapter."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 5, "lora_alpha": 7} | options)
    model = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for values in model.parameters():
        if values.requires_grad:
            values.data += 0.05 * torch.randn_like(values)
    if folder:
        model.save_pretrained(folder)
    return model


def logits_of(engine, ids=IDS[0]):
    runner = engine._runner
    return torch.from_numpy(runner.run([Feed(runner.cache.empty, ids.tolist(), len(ids))])[1])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": r".*(proj|embed_tokens|lm_head)", **UNEVEN}),
        ("phi3_short", {}),  # fused projections
        ("qwen3_5", {}),  # rows and columns in another order
        ("gemma4", {}),
    ],
)
def test_a_folder_and_a_file_give_what_peft_does(family, name, options, tmp_path):
    base, path = family(name)
    wanted = outputs(model := trained(base, tmp_path, **options), cached=False)
    assert nmse(outputs(base, cached=False), wanted) > 1e-2
    export_adapter(model, tmp_path / "a.gguf")
    for adapter in (tmp_path, tmp_path / "a.gguf"):
        assert nmse(logits_of(qbench.Engine(path, precision="float", adapter=adapter)), wanted) < 1e-8


def test_an_embedder_takes_one_too_and_pickles_with_it(family, tmp_path, monkeypatch):
    base, path = family("bert")
    model = trained(base, tmp_path, target_modules=["query", "output.dense", "word_embeddings"])
    monkeypatch.chdir(tmp_path.parent)
    data = pickle.dumps(qbench.Engine(path, precision="float", adapter=tmp_path.name))
    monkeypatch.chdir(tmp_path)
    engine = pickle.loads(data)
    found = torch.from_numpy(engine.embed(IDS.tolist(), normalize=False))
    assert nmse(found, outputs(model)) < 1e-8 < 1e-4 * nmse(outputs(base), outputs(model))


@pytest.mark.parametrize("options", [{}, {"ensure_weight_tying": True}])
def test_tied_ends_of_which_the_embedding_is_scaled(family, options, tmp_path):
    base, path = family("gemma3", "q8_0")
    model = trained(base, tmp_path, target_modules=ENDS, **options)
    wanted = outputs(model, cached=False)
    error = nmse(logits_of(qbench.Engine(path, precision="float", adapter=tmp_path)), wanted)
    assert error < 5e-3 < 0.1 * nmse(outputs(base, cached=False), wanted)
    with pytest.raises(ValueError, match="embedding and head are tied"):
        export_adapter(model, tmp_path / "a.gguf")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("name", "is_fused"), [("llama", False), ("llama", True), ("phi3_short", False), ("qwen3_5", False)]
)
def test_llama_cpp_applies_our_file(family, name, is_fused, tmp_path):
    pytest.importorskip("llama_cpp")
    path = family(name)[1]
    if is_fused:
        theirs = qbench.open_gguf(as_llama_cpp_writes(name, path, tmp_path / "theirs.gguf"))
        qbench.save_gguf(tmp_path / "m.gguf", theirs.tensors, qbench.open_gguf(path).metadata)
        path = tmp_path / "m.gguf"
    options = {"target_modules": r".*(proj|embed_tokens|lm_head)", **UNEVEN} if name == "llama" else {}
    export_adapter(model := trained(load_gguf(path, fuse=False), **options), tmp_path / "a.gguf")
    found = run_in_llama_cpp(path, IDS[0].tolist(), PROMPT, adapter=tmp_path / "a.gguf")
    assert nmse(torch.from_numpy(found), outputs(model, cached=False)) < 1e-5


@pytest.mark.parametrize("rslora", [False, True])
def test_a_file_as_llama_cpp_converts_it(family, rslora, tmp_path):
    """In float16, with alpha apart, and with the rows of q and k in pairs, here in one fused tensor."""
    base, path = family("llama")
    model = trained(base, target_modules=["q_proj", "k_proj", "v_proj"], use_rslora=rslora)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 7)
    writer.add_bool("adapter.lora.use_rslora", rslora)
    for n, layer in enumerate(model.get_base_model().model.layers):
        q, k, v = (getattr(layer.self_attn, f"{each}_proj") for each in "qkv")
        k.lora_A = v.lora_A = q.lora_A
        q_b, k_b, v_b = (each.lora_B.default.weight.detach().half() for each in (q, k, v))
        q_b, k_b = (b.reshape(-1, 2, 8, 5).swapaxes(1, 2).reshape(-1, 5) for b in (q_b, k_b))
        writer.add_tensor(f"blk.{n}.attn_qkv.weight.lora_a", q.lora_A.default.weight.detach().half().numpy())
        writer.add_tensor(f"blk.{n}.attn_qkv.weight.lora_b", torch.cat([q_b, k_b, v_b]).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = logits_of(qbench.Engine(path, precision="float", adapter=tmp_path / "a.gguf"))
    assert nmse(found, outputs(model, cached=False)) < 1e-5


def test_a_token_has_the_same_bits_in_any_step_and_in_a_peft_model(family, tmp_path, monkeypatch):
    path = family("llama", "q8_0")[1]
    model = trained(load_gguf(path), tmp_path, target_modules=r".*(proj|embed_tokens|lm_head)")
    monkeypatch.setattr(program, "_PARALLEL_WORK", 0)
    engine = qbench.Engine(path, adapter=tmp_path)
    texts, runner = np.random.default_rng(0).integers(256, size=(2, 130)), engine._runner
    wanted = [logits_of(engine, text) for text in texts]
    assert torch.equal(outputs(model), logits_of(engine))
    contexts, start = [runner.cache.empty] * 2, 0
    for number, length in enumerate([1, 1, 2, 1, 3, 7, 60, 1, 54]):
        monkeypatch.setattr(threads, "_count", 1 + number % 3)
        part, start = slice(start, start + length), start + length
        feeds = [Feed(*each, length) for each in zip(contexts, texts[:, part].tolist(), strict=True)]
        contexts, found = runner.run(feeds)
        assert found.tobytes() == torch.cat([each[part] for each in wanted]).numpy().tobytes()


def test_an_adapter_adds_no_phase_and_its_graph_holds_none_of_its_values(family, tmp_path, monkeypatch):
    base, path = family("llama", "q8_0")
    model = trained(base, tmp_path / "first")
    engines = [qbench.Engine(path), qbench.Engine(path, adapter=tmp_path / "first")]
    plain, adapted = (each._runner.program.bind(1, 1, 1, 1).template.ends for each in engines)
    assert adapted == plain
    # Far outside float16's range, and in bfloat16.
    for name, values in model.named_parameters():
        values.data *= 1e-9 if "lora_A" in name else -1e9 if "lora_B" in name else 1
    wanted = outputs(model, cached=False)
    model.bfloat16().save_pretrained(tmp_path / "second")
    monkeypatch.setattr("qbench._capturing._capture_apart", None)
    error = nmse(logits_of(qbench.Engine(path, adapter=tmp_path / "second")), wanted)
    assert error < 5e-3 < 0.1 * nmse(logits_of(engines[1]), wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ({"bias": "all"}, "more than"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
    ],
)
def test_more_than_lora_is_refused_by_name(family, options, cause, tmp_path):
    base, path = family("llama")
    model = trained(base, tmp_path, **options)
    with pytest.raises(ValueError, match=cause):
        qbench.Engine(path, adapter=tmp_path)
    with pytest.raises(ValueError, match=cause):
        export_adapter(model, tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"intermediate_size": 64}, "another model: .*mlp"),
        ("llama", {"num_hidden_layers": 3}, "no such layer|no tensor 'blk.2"),
        ("phi3_short", {}, "another model|no such layer|for a 'phi3' model"),
    ],
)
def test_an_adapter_for_another_model_is_refused(family, name, changes, cause, tmp_path):
    export_adapter(trained(family_model(name, **changes), tmp_path), tmp_path / "a.gguf")
    for adapter in (tmp_path, tmp_path / "a.gguf"):
        with pytest.raises(ValueError, match=cause):
            qbench.Engine(family("llama")[1], adapter=adapter)


def test_bad_adapters_are_named(family, tmp_path):
    base, path = family("llama", "q8_0")
    trained(base, good := tmp_path / "good", target_modules=["up_proj", "lm_head"])
    config, tensors = json.loads((good / "adapter_config.json").read_text()), "adapter_model.safetensors"

    def refused(cause, change=lambda tensors: None, **settings):
        shutil.copytree(good, bad := tmp_path / "bad", dirs_exist_ok=True)
        (bad / "adapter_config.json").write_text(json.dumps(config | settings), "utf-8-sig")
        change(own := safetensors.torch.load_file(good / tensors))
        safetensors.torch.save_file(own, bad / tensors)
        with pytest.raises(ValueError, match=f"the adapter .*bad: .*{cause}"):
            qbench.Engine(path, adapter=bad)

    up = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight".format
    refused("not LORA", peft_type="IA3")
    refused("the rank 4, but the factors have 5", r=4)
    refused("not a number", lora_alpha="8")
    refused("regular expressions", alpha_pattern={"(": 1})
    refused("a_future_setting", a_future_setting=True)
    refused("lacks one of the two", lambda own: own.pop(up("A")))
    refused("targets model.layers.1.mlp.up_proj", lambda own: [own.pop(up(each)) for each in "AB"])
    refused("not finite", lambda own: own[up("B")].fill_(np.nan))
    refused(
        "own lm_head, whose row 200",
        lambda own: own["base_model.model.lm_head.base_layer.weight"][200].neg_(),
    )
    (good / tensors).write_bytes((good / tensors).read_bytes()[:-9])
    for adapter, cause in [
        (good, "cannot read"),
        (tmp_path, "no adapter_config"),
        (path, "not one of a LoRA"),
    ]:
        with pytest.raises(ValueError, match=cause):
            qbench.Engine(path, adapter=adapter)

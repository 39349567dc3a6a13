"""Faults are planted in the converters, and the proof has to name each. Sound conversions have to pass."""

import copy
import dataclasses
import functools
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from family_models import IDS, byte_tokenizer, edit, family_model, save_checkpoint
from gguf_samples import run
from safetensors.torch import load_file, save_file

import qbench
from qbench._families import checkpoint, configs, rope
from qbench._families.tokens.codec import Codec
from qbench._quantizer import huggingface, pipeline, prequantized
from qbench.gguf._lazy import LazyTensor
from qbench.nn import export_gguf, load_gguf, load_tokenizer
from qbench.nn._gguf.proof import by_layer, deferred

pytestmark = pytest.mark.filterwarnings("error:not checked")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
CHANGES = {  # sizes that no short text reaches
    "llama": {"max_position_embeddings": 131072, "rope_parameters": LLAMA_3},
    "gemma3": {"max_position_embeddings": 8192, "sliding_window": 1024},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def made(name):
        folder = save_checkpoint(
            family_model(name, **CHANGES.get(name, {})), tmp_path_factory.mktemp("proof")
        )
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "generation_config.json").write_text('{"eos_token_id": [257, 270]}')
        return folder

    return made


def after(owner, name, change):
    """A fault in what a function of the converters returns."""

    def plant(monkeypatch):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: change(own(*args, **options)))

    return plant


def changed_keys(found, ending, change):
    (key,) = (key for key in found if key.endswith(ending))
    return {name: value for name, value in (found | {key: change(found[key])}).items() if value is not None}


def setting(ending, change):
    return after(configs, "metadata", lambda found: changed_keys(found, ending, change))


def token_key(ending, change):
    return after(huggingface, "tokenizer_metadata", lambda found: changed_keys(found, ending, change))


def tensor(name, change):
    """`change` gets its floats and all the tensors, and gives None to drop it."""

    def changed(tensors):
        named = {each.name: each for each in tensors}
        values = change(named[name].whole().copy(), named)
        del named[name]
        return [*named.values(), *([] if values is None else [LazyTensor.of(name, np.float32(values))])]

    return after(checkpoint, "arranged_for_file", changed)


def swapped(one, other):
    names = {one: other, other: one}
    return after(
        checkpoint,
        "arranged_for_file",
        lambda found: [dataclasses.replace(each, name=names.get(each.name, each.name)) for each in found],
    )


def one_row_lost(values, _):
    values[201] = 0
    return values


def lower_cased(pipeline_text):
    return json.dumps(json.loads(pipeline_text) | {"normalizer": {"type": "Lowercase"}})


FAULTS = {
    "keys for values": (
        "llama",
        swapped("blk.1.attn_k.weight", "blk.1.attn_v.weight"),
        r"blk.1.attn_k\) in layer 1",
    ),
    "gate for up": (
        "qwen3_moe",
        swapped("blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"),
        "experts.* layer 0",
    ),
    "norms of two layers": (
        "lfm2",
        swapped("blk.0.ffn_norm.weight", "blk.2.ffn_norm.weight"),
        "blk.0.ffn_norm",
    ),
    "experts in another order": (
        "mixtral",
        tensor("blk.1.ffn_down_exps.weight", lambda w, _: w[[1, 0, 2, 3]]),
        "layer 1",
    ),
    "a transposed matrix": (
        "llama",
        tensor("blk.0.attn_output.weight", lambda w, _: w.T),
        "blk.0.attn_output",
    ),
    "a scale that is 2% off": (
        "llama",
        tensor("blk.1.ffn_down.weight", lambda w, _: w * 1.02),
        "blk.1.ffn_down",
    ),
    "a lost bias": ("llama", tensor("blk.1.attn_v.bias", lambda w, _: 0 * w), "blk.1.attn_v"),
    "a lost head": ("llama", tensor("output.weight", lambda w, _: None), "the logits"),
    "one row of the head": ("llama", tensor("output.weight", one_row_lost), "logits, first in column 201"),
    "one row of the embedding": ("llama", tensor("token_embd.weight", one_row_lost), "embeddings"),
    "a norm without its 1": ("gemma3", tensor("output_norm.weight", lambda w, _: w - 1), "the logits"),
    "lost sinks": ("gpt_oss", tensor("blk.1.attn_sinks.weight", lambda w, _: w - 30), "layer 1"),
    "a reversed convolution": (
        "qwen3_5",
        tensor("blk.2.ssm_conv1d.weight", lambda w, _: w[:, ::-1]),
        "layer 2",
    ),
    "a lost tensor": ("llama", tensor("blk.0.ffn_up.weight", lambda w, _: None), "does not load.*ffn_up"),
    "epsilon": ("llama", setting("rms_epsilon", lambda _: 1e-5), "epsilon of layers.0"),
    "a window that is one short": (
        "gemma3",
        setting("sliding_window", lambda n: n - 1),
        "1024, and the file 1023",
    ),
    "other sliding layers": (
        "gemma3",
        setting("window_pattern", lambda flags: flags[::-1]),
        "window of layer 0",
    ),
    "RoPE's base": ("llama", setting("freq_base", lambda base: 2 * base), "RoPE of layer 0"),
    "RoPE's local base": ("gemma3", setting("freq_base_swa", lambda _: 101.0), "RoPE of layer 0"),
    "lost RoPE scaling": ("gemma3", setting("scaling.factor", lambda _: None), "RoPE of layer 5"),
    "lost slow frequencies": ("llama", after(rope, "tables", lambda _: {}), "RoPE of layer 0"),
    "LongRoPE's turning point": ("phi3_long", setting("original_context_length", lambda n: 2 * n), "RoPE"),
    "context": ("llama", setting(".context_length", lambda _: 8192), "context length"),
    "a lost residual scale": ("granite", setting("residual_scale", lambda _: 1.0), "layer 0"),
    "a lost logit cap": ("gemma3", setting("logit_softcapping", lambda _: None), "the logits"),
    "fewer experts": ("mixtral", setting("expert_used_count", lambda _: 1), "layer 0"),
    "a start token": ("llama", token_key("add_bos_token", lambda _: True), "token ids"),
    "lower case": ("llama", token_key("pipeline", lower_cased), "token ids of 'Hello"),
    "a lost end token": ("llama", token_key("eot_token_id", lambda _: None), "source stops at 270"),
    "a stripped template": ("llama", token_key("chat_template", lambda text: text[:-1]), "chat template"),
    "another start of chats": ("llama", token_key("bos_token_id", lambda _: 260), "a chat"),
    "a writer that loses a scale": (
        "llama",
        after(pipeline.Step, "encoded", lambda raw: raw & 0xF7),
        "rows 0 to .*token_embd",
    ),
    "a writer that turns rows": ("llama", after(pipeline, "_convert", lambda rows: rows[::-1]), "rows 0 to"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_nothing_is_overwritten(saved, tmp_path, monkeypatch, fault):
    name, plant, place = FAULTS[fault]
    folder = saved(name)
    (out := tmp_path / "out.gguf").write_bytes(b"old")
    plant(monkeypatch)
    with pytest.raises(ValueError, match=f"differ from its source in .*{place}"):
        qbench.quantize_model(folder, out, format="q4_0")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("llama", "q2_k"),
        ("gemma3", "q3_k_m"),
        ("gemma4_moe", "iq4_nl"),
        ("qwen3_5", "f16"),
        ("gpt_oss", "mxfp4_moe"),
    ],
)
def test_rounding_is_no_fault(saved, tmp_path, name, format):
    status, printed, error = run("quantize", saved(name), tmp_path / "out.gguf", "--format", format)
    assert not status, error
    assert "source in: token ids, chat template, end tokens, context length, outputs." in printed


@pytest.mark.filterwarnings("ignore:llama.cpp")
@pytest.mark.parametrize(
    ("file", "settings", "wanted"),
    [
        ("chat_template.json", {"chat_template": TEMPLATE}, "<s>a</s>"),
        ("tokenizer_config.json", {"chat_template": TEMPLATE, "bos_token": None}, "a</s>"),
        (
            "tokenizer_config.json",
            {"chat_template": "{{ pad_token }}{{ turn_token }}", "turn_token": "<unused2>"},
            "<unused2>",
        ),
    ],
)
def test_a_chat_is_the_sources_wherever_its_template_and_tokens_are(tmp_path, file, settings, wanted):
    folder = save_checkpoint(family_model("llama"), tmp_path)
    stored = json.loads(path.read_text()) if (path := folder / file).exists() else {}
    path.write_text(json.dumps(stored | settings))
    edit(folder, return_dict=False)
    qbench.quantize_model(folder, out := tmp_path / "out.gguf", format="q8_0")
    export_gguf(load_gguf(out), again := tmp_path / "again.gguf", tokenizer=load_tokenizer(out), proof=False)
    chat = [{"role": "user", "content": "a"}]
    assert load_tokenizer(again).apply_chat_template(chat, tokenize=False) == wanted
    assert Codec(qbench.open_gguf(out).metadata).encode_chat(chat) == load_tokenizer(out).encode(wanted)


def test_a_lost_fp8_scale_is_named(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("qwen3_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full([size // 32 for size in tensors[key].shape], 1 / 64)
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    edit(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")
    doubled = lambda found: dataclasses.replace(found, read=lambda rows: 2 * found.read(rows))  # noqa: E731
    after(prequantized, "_scaled", doubled)(monkeypatch)
    with pytest.raises(ValueError, match=r"blk\.0\.attn_q"):
        qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")


def test_a_dropped_adapter_is_named(saved, tmp_path, monkeypatch):
    import peft

    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    settings = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, use_dora=True)
    peft.get_peft_model(family_model("llama"), settings).save_pretrained(folder)
    qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")
    monkeypatch.setattr(huggingface.adapter, "merged", lambda family, config, weights, *_: weights)
    with pytest.raises(ValueError, match=r"blk\.0\.ffn_up"):
        qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")


@pytest.mark.parametrize("is_for_experts", [False, True])
def test_an_adapter_with_more_tokens_or_for_experts_is_run(tmp_path, monkeypatch, is_for_experts):
    import peft

    base = save_checkpoint(model := family_model("qwen3_moe", tie_word_embeddings=True), tmp_path / "base")
    if not is_for_experts:
        model.resize_token_embeddings(320, mean_resizing=False)
    experts = {"target_parameters": ["mlp.experts.down_proj"]} if is_for_experts else {}
    model.name_or_path, folder = str(base), tmp_path / "adapter"
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **experts)
    peft.get_peft_model(model, settings).save_pretrained(folder, save_embedding_layers=not is_for_experts)
    assert "outputs" in qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0").notes[-1]
    method = "_add_to_experts" if is_for_experts else "add"
    monkeypatch.setattr(huggingface.adapter._Merge, method, lambda *_: None)
    with pytest.raises(ValueError, match=r"output of .*layer 0"):
        qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")


def test_a_gap_between_added_tokens_is_no_fault(tmp_path):
    folder = save_checkpoint(family_model("llama", vocab_size=320), tmp_path)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    added = {"added_tokens_decoder": {"300": {"content": "<|done|>", "special": True}}}
    path.write_text(json.dumps(settings | added | {"eos_token": "<|done|>"}))
    qbench.quantize_model(folder, out := tmp_path / "out.gguf", format="q8_0")
    assert load_tokenizer(out).encode("<|done|>") == [300]


def test_what_only_transformers_classes_assume_is_no_fault(tmp_path):
    """LlamaTokenizer rebuilds any tokenizer as BPE, and LlamaConfig ends at token 2 unless it is told."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = save_checkpoint(family_model("llama"), tmp_path)
    pieces = ["<unk>", "</s>", "a", "▁", "ll", *"Helo"]
    unigram = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    unigram.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}'
    )
    (folder / "generation_config.json").unlink()
    edit(folder, eos_token_id="absent")
    qbench.quantize_model(folder, out := tmp_path / "out.gguf", format="q8_0")
    assert load_tokenizer(out).encode("Hello") == unigram.encode("Hello").ids
    assert load_gguf(out).generation_config.eos_token_id == 1


def test_a_wrong_pooling_is_named(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("bert"), tmp_path / "model")
    steps = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling" / "config.json").write_text('{"embedding_dimension": 64, "pooling_mode": "cls"}')
    assert "pooling" in qbench.quantize_model(folder, tmp_path / "out.gguf").notes[-1]
    setting("pooling_type", lambda _: 1)(monkeypatch)
    with pytest.raises(ValueError, match="pooling: the source has cls, and the file mean"):
        qbench.quantize_model(folder, tmp_path / "out.gguf")


def test_no_code_of_a_checkpoint_runs_and_what_is_not_checked_is_said(saved, tmp_path):
    folder = shutil.copytree(saved("bert"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "modules.json").write_text('[{"name": "1", "path": "1_Pooling", "type": "own.Pooling"}]')
    edit(folder, auto_map=dict.fromkeys(("AutoConfig", "AutoModel"), "own.Model"))
    with pytest.warns(UserWarning, match="not checked: pooling, since its modules.json names code"):
        assert "outputs" in qbench.quantize_model(folder, tmp_path / "out.gguf").notes[-1]
    assert not (tmp_path / "ran").exists()


def test_without_transformers_it_converts_and_says_so(saved, tmp_path, monkeypatch):
    folder = saved("llama")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.warns(UserWarning, match="not checked: all else, since models need transformers"):
        qbench.quantize_model(folder, tmp_path / "out.gguf", format="q8_0")


def test_the_source_is_read_a_layer_and_a_chunk_at_a_time(saved, tmp_path, monkeypatch):
    reads, read = [], by_layer._File._rows
    monkeypatch.setattr(deferred, "_CHUNK_ELEMENTS", 4096)
    monkeypatch.setattr(by_layer._File, "_rows", lambda *given: reads.append(rows := read(*given)) or rows)
    qbench.quantize_model(saved("mixtral"), tmp_path / "out.gguf", format="q8_0")
    assert max(rows.numel() for rows in reads) == 96 * 64  # one projection of one expert


@pytest.mark.parametrize("fault", ["keys for values", "epsilon", "a window that is one short"])
def test_an_export_is_proved_too(tmp_path, monkeypatch, fault):
    name, plant, place = FAULTS[fault]
    model = family_model(name, **CHANGES[name]).bfloat16().train()
    config, before = copy.deepcopy(model.config.to_dict()), model(IDS).logits
    export_gguf(model, out := tmp_path / "out.gguf", tokenizer=byte_tokenizer(), format="q4_0")
    assert model.training and model.config.to_dict() == config and torch.equal(model(IDS).logits, before)
    sound = out.read_bytes()
    plant(monkeypatch)
    with pytest.raises(ValueError, match=place):
        export_gguf(model, out, tokenizer=byte_tokenizer())
    assert out.read_bytes() == sound
    export_gguf(model, out, tokenizer=byte_tokenizer(), proof=False)


def test_a_change_to_a_module_that_no_file_can_hold_is_refused(family, tmp_path):
    model = load_gguf(family("llama", "q8_0")[1])
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(ValueError, match=r"mlp\.act_fn in layer 1"):
        export_gguf(model, tmp_path / "out.gguf")

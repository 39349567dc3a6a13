import copy
import pickle

import gguf
import numpy as np
import pytest
import torch
from family_models import MODELS, as_llama_cpp_writes, byte_tokenizer, family_model, outputs, save_checkpoint
from oracle import nmse
from tiny_models import float_model, rewritten, write
from tokenizers import AddedToken

import qbench
from qbench.nn import QLinear, export_gguf, load_gguf, load_tokenizer, quantize_module


def tensors_in(path):
    found = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type.name, each.shape.tolist(), each.data.tobytes()) for each in found}


def assert_runs_like(path, model, bound=1e-10):
    found = outputs(load_gguf(path, precision="float", fuse=False))
    assert nmse(found.numpy(), outputs(model, cached=False).numpy()) < bound


@pytest.mark.parametrize("name", MODELS)
def test_an_untouched_model_gives_its_file_again(family, name, tmp_path):
    fused = as_llama_cpp_writes(name, family(name)[1], tmp_path / "fused.gguf", "q5_0")
    for path, dtype in ((family(name)[1], torch.float32), (fused, torch.bfloat16)):
        export_gguf(load_gguf(path, dtype=dtype), tmp_path / "again.gguf", proof=False)
        assert (tmp_path / "again.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
def test_so_does_one_that_has_run_and_been_pickled(tmp_path, kind):
    path = write(tmp_path / "m.gguf", float_model("mixtral"), kind, scaled=kind == "Q4_0")
    model, before = load_gguf(path), tensors_in(path)
    outputs(model)
    export_gguf(pickle.loads(pickle.dumps(model)), path)
    assert list(tensors_in(path).items()) == list(before.items())


def test_blocks_that_span_value_heads(convert, tmp_path):
    exact = family_model("qwen3_5", linear_num_value_heads=8)
    path = convert(save_checkpoint(exact, tmp_path), "--format=q4_k_m")
    export_gguf(load_gguf(path), again := tmp_path / "again.gguf")
    assert again.read_bytes() == path.read_bytes()
    with pytest.warns(UserWarning):
        quantize_module(exact, "q4_k", precision="float")
    export_gguf(exact, again, tokenizer=byte_tokenizer())
    assert tensors_in(again)["blk.0.ssm_out.weight"][0] == "Q8_0"
    assert_runs_like(again, exact, 1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_float_model_gives_what_the_converter_does(family, name, tmp_path):
    model, path = family(name)
    export_gguf(model, tmp_path / "m.gguf", tokenizer=byte_tokenizer())
    assert tensors_in(tmp_path / "m.gguf") == tensors_in(path)
    assert load_tokenizer(tmp_path / "m.gguf").get_vocab() == load_tokenizer(path).get_vocab()


@pytest.mark.filterwarnings("ignore:some layers")
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma4_moe", "qwen3_5_moe"])
def test_a_model_that_was_packed_in_memory(family, name, tmp_path):
    model = quantize_module(copy.deepcopy(family(name)[0]), "q8_0", precision="float")
    export_gguf(model, path := tmp_path / "m.gguf", tokenizer=byte_tokenizer())
    assert tensors_in(path)["blk.1.attn_q.weight"][0] == "Q8_0"
    assert_runs_like(path, model)


@pytest.mark.parametrize(("format", "kind", "bound"), [(None, "F32", 1e-10), ("q8_0", "Q8_0", 1e-3)])
def test_only_what_has_changed_is_written_anew(family, tmp_path, format, kind, bound):
    path = as_llama_cpp_writes("qwen3_5", family("qwen3_5")[1], tmp_path / "m.gguf", "q4_0")
    model = load_gguf(path, precision="float", fuse=False)
    torch.manual_seed(0)
    model.model.layers[0].linear_attn.in_proj_z = torch.nn.Linear(64, 192, bias=False)
    model.model.layers[2].linear_attn.A_log.data[1] += 1
    export_gguf(model, tmp_path / "new.gguf", format=format)
    assert_runs_like(tmp_path / "new.gguf", model, bound)
    old, new = tensors_in(path), tensors_in(tmp_path / "new.gguf")
    changed = {name: each[0] for name, each in new.items() if each != old.get(name)}
    assert changed == {"blk.0.attn_qkv.weight": "Q4_0", "blk.0.attn_gate.weight": kind, "blk.2.ssm_a": "F32"}


def test_a_format_applies_to_what_is_packed_anew_and_nothing_is_narrowed_without_one(tmp_path):
    path = write(tmp_path / "m.gguf", float_model("llama"), lambda name: "Q5_0" if "ffn" in name else "F16")
    model, old = load_gguf(path), tensors_in(path)
    model.model.layers[0].mlp.up_proj = QLinear(qbench.quantize(torch.ones(96, 128), "q8_0"))
    model.model.layers[0].self_attn.o_proj = torch.nn.Linear(128, 128, bias=False)
    names = [f"blk.0.{stem}.weight" for stem in ("ffn_gate", "ffn_up", "attn_output", "attn_v")]
    for format, kinds in {None: "Q5_0 Q8_0 F32 F16", "q4_0": "Q5_0 Q4_0 Q4_0 Q4_0"}.items():
        export_gguf(model, path, format=format)
        assert [tensors_in(path)[name][0] for name in names] == kinds.split()
        assert tensors_in(path)[names[0]] == old[names[0]]


@pytest.mark.parametrize(
    ("folder", "strips"), [("merged", True), ("Phi-3-mini", True), ("phi3-tuned", False)]
)
def test_blanks_after_special_tokens_do_not_depend_on_a_folders_name(convert, tmp_path, folder, strips):
    model, tokenizer = family_model("phi3_short", vocab_size=320), byte_tokenizer()
    markers = [AddedToken(f"<|{n}|>", rstrip=strips) for n in range(6)]
    tokenizer.add_tokens(["<unk>", "<|endoftext|>", *markers], special_tokens=True)
    tokenizer.save_pretrained(save_checkpoint(model, tmp_path / folder))
    export_gguf(model, tmp_path / "exported.gguf", tokenizer=tokenizer)
    wanted = tokenizer.encode("<|1|>\nab")
    assert len(wanted) == 3 - strips
    for path in (convert(tmp_path / folder), tmp_path / "exported.gguf"):
        assert load_tokenizer(path).encode("<|1|>\nab") == wanted


def test_spare_tensors_and_a_new_chat_template(family, tmp_path):
    spare = {"blk.3.attn_k.weight": qbench.quantize(np.ones((64, 64)), "q4_0")}
    path = rewritten(family("gemma4")[1], tmp_path / "m.gguf", spare)
    tokenizer = load_tokenizer(path)
    tokenizer.chat_template = "{{ messages }}"
    export_gguf(load_gguf(path), tmp_path / "new.gguf", tokenizer=tokenizer)
    assert tensors_in(tmp_path / "new.gguf") == tensors_in(path)
    assert load_tokenizer(tmp_path / "new.gguf").chat_template == "{{ messages }}"


def test_mistakes_are_named_and_leave_the_old_file(family, tmp_path):
    import peft

    exact, source = family("llama")
    (path := tmp_path / "m.gguf").write_bytes(b"old")
    extended, broken = load_gguf(source), load_gguf(source)
    extended.head = torch.nn.Linear(2, 2)
    broken.model.norm.weight.data[0] = torch.nan
    adapted = peft.get_peft_model(load_gguf(source), peft.LoraConfig(target_modules=["q_proj"]))
    for model, options, message in [
        (torch.nn.Linear(2, 2), {}, "must be a transformers model"),
        (exact, {}, "needs its tokenizer"),
        (extended, {"format": "q9"}, "q9"),
        (extended, {}, "no place for the tensor 'head.weight'"),
        (broken, {}, "output_norm.weight.*NaN"),
        (adapted, {}, "merge_and_unload"),
        (load_gguf(source).to("meta"), {}, "meta device"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            export_gguf(model, path, **options)
    assert path.read_bytes() == b"old"


def test_changes_to_the_config_are_written(family, tmp_path):
    model, path = load_gguf(family("llama")[1]), tmp_path / "m.gguf"
    scaled = {"rope_type": "llama3", "rope_theta": 900.0, "factor": 4.0, "low_freq_factor": 1.0}
    scaled |= {"high_freq_factor": 2.0, "original_max_position_embeddings": 16}
    model.config.max_position_embeddings, model.config.rope_parameters = 999, scaled
    export_gguf(model, path)
    assert_runs_like(path, family_model("llama", rope_parameters=scaled))
    model = load_gguf(path)
    assert model.config.max_position_embeddings == 999
    model.config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    export_gguf(model, path)
    assert_runs_like(path, family("llama")[0])
    (model := load_gguf(path)).config.hidden_act = "relu"
    with pytest.raises(ValueError, match="relu"):
        export_gguf(model, path)


def test_end_tokens_and_suppressed_ones_are_written(tmp_path):
    model, path = family_model("llama"), tmp_path / "m.gguf"
    model.generation_config.update(eos_token_id=[257, 260, 261, 262], suppress_tokens=[7])
    with pytest.warns(UserWarning, match="llama.cpp will not stop at '<unused3>'"):
        export_gguf(model, path, tokenizer=byte_tokenizer())
    settings = (model := load_gguf(path)).generation_config
    assert (settings.eos_token_id, settings.suppress_tokens) == ([257, 260, 261, 262], [7])
    settings.eos_token_id = [257, 265]
    export_gguf(model, path)
    assert load_gguf(path).generation_config.eos_token_id == [257, 265]

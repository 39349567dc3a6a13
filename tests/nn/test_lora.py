"""PEFT over packed layers, there and back."""

import copy
import functools
import pickle

import peft
import pytest
import torch
import transformers
from family_models import byte_tokenizer, family_model
from tiny_models import IDS, float_model, nmse, write
from torch import nn

import qbench
from qbench.nn import QLinear, export_gguf, load_gguf, quantize_module
from qbench.nn._modules.model_layers import RegroupedQLinear, ScaledQLinear
from qbench.nn._native import step

pytestmark = pytest.mark.filterwarnings("ignore:some layers are not", "ignore:.*tie_word_embeddings")


def adapted(model, size, **options):
    """With a random adapter, whose B has this standard deviation."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            nn.init.normal_(parameter, std=size)
    return model.eval()


def pair(folder, kind="Q4_0", model_type="llama", **options):
    """A packed model, and the float one with its weights."""
    exact = float_model(model_type, **options)
    return load_gguf(write(folder / "a.gguf", exact, kind), precision="float"), exact


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Q4_0", {}), ("F16", {}), ("Q4_0", {"use_dora": True}), ("Q4_0", {"target_modules": ["embed_tokens"]})],
)
def test_an_adapter_does_what_it_does_over_floats(kind, options, tmp_path):
    model, exact = (adapted(each, 0.1, **options) for each in pair(tmp_path, kind))
    exact.load_state_dict({key: each for key, each in model.state_dict().items() if "lora" in key}, False)
    assert model.get_nb_trainable_parameters() == exact.get_nb_trainable_parameters()
    for each in (model, exact):
        each(IDS, labels=IDS).loss.backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert nmse(parameter.grad, exact.get_parameter(name).grad) < 1e-8, name
    wanted = exact.generate(IDS, max_new_tokens=4)
    assert torch.equal(model.generate(IDS, max_new_tokens=4), wanted)
    assert nmse(logits(model.merge_and_unload()), logits(exact)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "size", "stored"),
    [
        ("Q4_0", 0.3, "q8_0"),
        ("Q4_0", 0.01, "torch.float16"),
        ("Q8_0", 1e-3, None),
        ("BF16", 1e-4, "torch.float32"),
    ],
)
@pytest.mark.parametrize("safe", [False, True])
def test_merging_keeps_what_was_learnt(kind, size, stored, safe, tmp_path, steps):
    model, _ = pair(tmp_path, kind)
    before, embedding = logits(model), model.model.embed_tokens.weight
    model = adapted(model, size)
    change = logits(model) - before
    merged = model.merge_and_unload(safe_merge=safe)
    steps.clear()
    assert nmse(logits(merged) - before, change) < 0.02 and steps == [IDS.shape[1:]]
    weight = merged.model.layers[0].mlp.up_proj.weight
    assert stored in (None, getattr(weight, "format", str(weight.dtype)))
    assert merged.model.embed_tokens.weight is embedding
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path / "merged")), logits(merged))


def test_unmerging_restores_the_very_weights_and_copies_are_apart(tmp_path):
    model = adapted(pair(tmp_path)[0], 0.1)
    layer, wanted = model.base_model.model.model.layers[0].mlp.up_proj, logits(model)
    weight = layer.weight
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert nmse(logits(other.merge_and_unload()), wanted) < 1e-3 and layer.weight is weight
    model.merge_adapter()
    assert layer.weight is not weight
    model.unmerge_adapter()
    assert layer.weight is weight and torch.equal(logits(model), wanted)


@pytest.mark.parametrize("kind", ["scaled", "regrouped"])
def test_merging_undoes_a_scale_or_an_order_of_columns(kind):
    w, x = qbench.quantize(torch.randn(8, 192), "q4_0"), torch.randn(3, 192)
    layer = ScaledQLinear(w, None, 0.3) if kind == "scaled" else RegroupedQLinear(w, None, (2, 3))
    layer.precision = "float"
    model = adapted(nn.Sequential(layer), 0.1, target_modules=["0"])
    wanted = model(x).detach()
    assert nmse(model.merge_and_unload()(x), wanted) < 1e-6


def test_merging_into_a_tied_head_leaves_the_embedding(tmp_path):
    model = adapted(pair(tmp_path, tie_word_embeddings=True)[0], 0.01, target_modules=["lm_head"])
    wanted, merged = logits(model), model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert nmse(logits(type(merged).from_pretrained(tmp_path / "merged")), wanted) < 1e-6


def test_a_merged_gpt2_is_saved_in_the_right_orientation(tmp_path):
    config = transformers.GPT2Config(vocab_size=262, n_embd=32, n_layer=1, n_head=2)
    model = quantize_module(transformers.GPT2LMHeadModel(config), "q4_0")
    merged = adapted(
        model, 1e-3, modules_to_save=["mlp"], target_modules=["c_attn", "attn.c_proj"]
    ).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path)), logits(merged))


def test_modules_to_save_are_trained(tmp_path):
    model = adapted(pair(tmp_path)[0], 0, modules_to_save=["lm_head"])
    model(IDS, labels=IDS).loss.backward()
    assert model.get_output_embeddings().modules_to_save["default"].weight.grad.any()
    assert isinstance(model.merge_and_unload().model.layers[0].mlp.up_proj, QLinear)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_all_linear_on_a_model_with_experts(name):
    model = adapted(quantize_module(family_model(name), "q8_0", precision="float"), 0.01)
    wanted = logits(model)
    assert nmse(logits(model.merge_and_unload()), wanted) < 1e-5


def test_trainer_learns_and_its_adapter_loads(tmp_path):
    path = write(tmp_path / "a.gguf", float_model("llama"))
    model = adapted(load_gguf(path), 0, task_type="CAUSAL_LM")
    model.gradient_checkpointing_enable()
    first = model(IDS, labels=IDS).loss.item()
    options = {"max_steps": 8, "learning_rate": 0.01, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}]).train()
    assert model.eval()(IDS, labels=IDS).loss < first / 2
    loaded = peft.PeftModel.from_pretrained(load_gguf(path), tmp_path / "checkpoint-8")
    assert torch.equal(logits(loaded), logits(model))
    for each in (loaded, model.merge_and_unload()):
        assert torch.equal(each.generate(input_ids=IDS[:, :3], max_new_tokens=2), IDS[:, :5])


def saved(model, folder, config):
    """The logits of a float model with an adapter whose every value has been trained."""
    model = peft.get_peft_model(model, config).eval()
    for values in model.parameters():
        if values.requires_grad:
            values.data += 0.05 * torch.randn_like(values)
    model.save_pretrained(folder)
    return logits(model)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[17, 99]),
        peft.TrainableTokensConfig(token_indices=[5, 0]),
        peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
        peft.LoraConfig(
            target_modules=["v_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
        ),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    ],
    ids=["tokens", "tokens alone", "tied factors", "tied copies", "both ends"],
)
def test_an_adapter_from_floats_reaches_both_tied_ends(kind, config, tmp_path):
    model, exact = pair(tmp_path, kind, tie_word_embeddings=True)
    wanted = saved(exact, tmp_path, copy.deepcopy(config))
    model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert nmse(logits(model), wanted) < 1e-8
    assert nmse(logits(pickle.loads(pickle.dumps(model))), wanted) < 1e-8


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_a_head_beside_an_adapter_must_be_the_models_own(tmp_path):
    path, config = write(tmp_path / "a.gguf", float_model("llama")), {"target_modules": ["lm_head"]}
    saved(float_model("llama"), tmp_path, peft.LoraConfig(**config))  # whose head was never rounded
    assert isinstance(peft.PeftModel.from_pretrained(load_gguf(path), tmp_path).lm_head.base_layer, QLinear)
    other = float_model("llama")
    other.lm_head.weight[260] = other.lm_head.weight.mean(0)  # as a new token is given
    saved(other, tmp_path, peft.LoraConfig(**config))
    with pytest.raises(ValueError, match="row 260 is not the model's"):
        peft.PeftModel.from_pretrained(load_gguf(path), tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_adapter_on_packed_experts_is_refused(tmp_path):
    path = write(tmp_path / "a.gguf", exact := float_model("qwen3_moe"))
    config = peft.LoraConfig(target_modules=["o_proj"], target_parameters=["experts.gate_up_proj"])
    saved(exact, tmp_path, copy.deepcopy(config))
    with pytest.raises(ValueError, match="packed experts take no adapter"):
        peft.PeftModel.from_pretrained(load_gguf(path), tmp_path)
    with pytest.raises(ValueError, match=r"no place for .*experts"):
        load_gguf(path).load_adapter(str(tmp_path))
    with pytest.raises(ValueError, match="target_parameters"):
        qbench.Engine(path, adapter=tmp_path)
    model = load_gguf(path)
    for each in (config, peft.LoraConfig(target_modules=["o_proj", "down_proj"])):
        with pytest.raises(ValueError, match="_proj is packed"):
            peft.get_peft_model(model, each)
        assert type(model.model.layers[0].self_attn.o_proj) is QLinear


def test_an_adapter_of_the_model_with_images_applies_to_its_text_model(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = family_model("gemma3", final_logit_softcapping=None)
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=tower | {"image_size": 32}, mm_tokens_per_image=4
    )
    larger = transformers.Gemma3ForConditionalGeneration(config)
    larger.model.language_model, larger.lm_head = text.model, text.lm_head
    export_gguf(text, path := tmp_path / "a.gguf", tokenizer=byte_tokenizer())
    options = {"alpha_pattern": {"language_model.layers.1.mlp.up_proj": 40}}
    wanted = saved(larger, tmp_path, peft.LoraConfig(target_modules=["q_proj", "up_proj"], **options))
    packed = quantize_module(family_model("gemma3", final_logit_softcapping=None), "q8_0", precision="float")
    for model, bound in ((packed, 5e-3), (load_gguf(path, precision="float"), 1e-8)):
        assert nmse(logits(peft.PeftModel.from_pretrained(model, tmp_path)), wanted) < bound
    engine = qbench.Engine(path, precision="float", adapter=tmp_path)
    (answer,) = engine.generate(IDS.tolist(), max_tokens=1, logprobs=True)
    assert answer.logprobs == pytest.approx([wanted[0, -1].log_softmax(0).max().item()], abs=1e-4)


@pytest.mark.filterwarnings("error:.*cannot take qbench's native step")
def test_one_native_step_follows_the_adapters(tmp_path, steps, monkeypatch):
    model, exact = (adapted(each, 0.1, task_type="CAUSAL_LM", lora_dropout=0.1) for each in pair(tmp_path))
    exact.load_state_dict({key: each for key, each in model.state_dict().items() if "lora" in key}, False)
    captures, capture = [], step.capture
    monkeypatch.setattr(step, "capture", lambda *given: captures.append(1) or capture(*given))

    def check(change=lambda model: None):
        for each in (model, exact):
            torch.manual_seed(1)
            change(each)
            each.eval()
        steps.clear()
        assert nmse(logits(model), logits(exact)) < 1e-8
        options = {"input_ids": IDS, "max_new_tokens": 3, "min_new_tokens": 3}
        assert torch.equal(model.generate(**options), exact.generate(**options))
        assert steps == [(8,), (8,), (1,), (1,)]

    def train(model):
        model.train()(IDS, labels=IDS).loss.backward()
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1).step()

    check()
    check(train)
    captures.clear()
    with model.disable_adapter(), exact.disable_adapter():
        check()
    check(lambda each: each.base_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight.data.neg_())
    check(lambda each: each.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3))
    other = peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False)
    check(lambda each: (each.add_adapter("other", copy.deepcopy(other)), each.set_adapter("other")))
    check(lambda each: each.set_adapter("default"))
    assert not captures
    check(lambda each: each.base_model.set_adapter(["default", "other"]))
    model.merge_adapter()
    with model.disable_adapter(), exact.disable_adapter():
        check()


def test_more_than_lora_leaves_the_native_step_while_it_is_on(tmp_path, steps):
    model = adapted(pair(tmp_path)[0], 0.1, use_dora=True)
    with pytest.warns(UserWarning, match="not plain LoRA, but a Dora"):
        logits(model)
    with model.disable_adapter():
        logits(model)
    assert steps == [(8,)]


@pytest.mark.parametrize(
    "config",
    [
        functools.partial(peft.PromptTuningConfig, prompt_tuning_init="SAMPLE_VOCAB"),
        functools.partial(peft.PromptEncoderConfig, encoder_hidden_size=8),
        peft.PrefixTuningConfig,
    ],
)
@pytest.mark.filterwarnings("ignore:.*native step", "ignore:Position ids")
def test_learned_prompts_do_what_they_do_over_floats(config, tmp_path):
    results = []
    for base in pair(tmp_path):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
        model(IDS, labels=IDS).loss.backward()
        gradient = model.prompt_encoder.default.embedding.weight.grad
        tokens = model.generate(input_ids=IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4)
        results.append((gradient, logits(pickle.loads(pickle.dumps(model))), tokens))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_what_torch_compile_returns_is_exported(tmp_path):
    model = pair(tmp_path)[0]
    for name, each in {"plain": model, "compiled": torch.compile(model, backend="eager")}.items():
        export_gguf(each, tmp_path / name, proof=False)
    assert (tmp_path / "compiled").read_bytes() == (tmp_path / "plain").read_bytes()
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    with pytest.raises(ValueError, match=r"model\.norm is wrapped by torch\.compile"):
        export_gguf(model, tmp_path / "part")

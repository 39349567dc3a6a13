"""The shapes that `--model` takes from a config, against the modules that transformers builds from it."""

import json
from collections import Counter

import embedder_models
import pytest
import torch
import transformers
from family_models import MODELS, family_model, in_larger_model, random_model

import qbench
from qbench import _families
from qbench.suites import gguf_matrices, models

# Routers, heads that score, and Gemma 4's projection of its tables stay in floats.
IN_FLOATS = (
    "gate",
    "router",
    "router.proj",
    "router.layer",
    "shared_expert_gate",
    "per_layer_model_projection",
)
IN_FLOATS += ("pooler.dense",)
OTHERS = {
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mistral": {},
    "ministral": {"head_dim": 16},
    "roberta": {},
    "xlm-roberta": {},
}


def multiplied(model):
    """How often a token meets a matrix of each shape."""
    found, config = Counter(), model.config
    for name, module in model.named_modules():
        if name.startswith(("classifier", "score")) or f".{name}".endswith(tuple(f".{n}" for n in IN_FLOATS)):
            continue
        if isinstance(module, torch.nn.Linear):
            found[tuple(module.weight.shape)] += 1
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d):
                used = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
                rows, cols = (weight.mT if config.model_type == "gpt_oss" else weight).shape[1:]
                is_gate_and_up = cols == config.hidden_size
                found[rows // (1 + is_gate_and_up), cols] += used * (1 + is_gate_and_up)
    return found


def counted(source):
    return {shape: len(names) for shape, names in models.projections(str(source)).items()}


@pytest.mark.parametrize("name", [*MODELS, *OTHERS])
def test_a_config_gives_the_models_matrices(name, tmp_path):
    kind = transformers.AutoModel if "roberta" in name else None
    model = family_model(name) if name in MODELS else random_model(name, kind, pad_token_id=1, **OTHERS[name])
    model.config.save_pretrained(tmp_path)
    assert counted(tmp_path) == counted(tmp_path / "config.json") == multiplied(model)


def test_that_covers_every_family():
    tested = {each[0] for each in MODELS.values()} | OTHERS.keys()
    tested |= {each[0] for each in embedder_models.KINDS.values()}
    assert {family.model_type for family in _families.known()} <= tested


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-classifier-reranker", "gemma"])
def test_a_reranker_or_an_embedder_has_no_output_layer(name, tmp_path):
    model_type, kind, settings, *_ = embedder_models.KINDS[name]
    model = random_model(model_type, kind, **settings)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    assert counted(tmp_path) == multiplied(model)


@pytest.mark.parametrize(("wrapper", "name"), [("llava", "llama"), ("gemma3", "gemma3")])
def test_of_a_model_that_takes_images_only_the_text_model_counts(wrapper, name, tmp_path):
    in_larger_model(wrapper, text := family_model(name)).config.save_pretrained(tmp_path)
    assert counted(tmp_path) == multiplied(text)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", {"model_type": "gpt2"}, "the model type is 'gpt2'"),
        ("config.json", {"model_type": "llama"}, "num_hidden_layers is missing"),
        ("model.gguf", "GGUF", "--gguf"),
    ],
)
def test_what_is_no_config_is_named(tmp_path, file, content, cause):
    (tmp_path / file).write_text(content if isinstance(content, str) else json.dumps(content))
    for source in (tmp_path, tmp_path / file):
        with pytest.raises(ValueError, match=cause):
            counted(source)


@pytest.mark.parametrize(("causal", "multiplies"), [(True, ["token_embd.weight"]), (False, [])])
def test_a_files_tables_are_timed_only_as_an_output_layer(tmp_path, causal, multiplies):
    matrix = qbench.QTensor.from_bytes(bytes(8 * 34), "q8_0", (8, 32))
    tensors = dict.fromkeys(
        ["token_embd.weight", "per_layer_token_embd.weight", "blk.0.attn_q.weight"], matrix
    )
    qbench.save_gguf(
        tmp_path / "m.gguf", tensors, {"general.architecture": "m", "m.attention.causal": causal}
    )
    (names,) = gguf_matrices.read(tmp_path / "m.gguf", (), ())[1].values()
    assert names == [*multiplies, "blk.0.attn_q.weight"]

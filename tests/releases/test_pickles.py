"""What pickles name: new ones only modules that stay, and old ones whatever they did."""

import copy
import functools
import gc
import inspect
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

from qbench.nn import QEmbedding, _pickles, load_gguf, load_tokenizer, quantize_module, shard
from qbench.nn._modules import model_layers

HERE = Path(__file__).parent
LATEST = HERE / "cf37eff"
LASTING = {"qbench.tensor", "qbench.nn.layers", "qbench.nn._pickles"}
# Every private name that a release could write. Not read from the table, which this checks.
WRITTEN = {
    "_collectives": "ColumnShard EmbeddingShard RowShard Split",
    "_file_tokenizer": "TokenizersBackend",
    "_forward": "NativeForward",
    "_fused": "new_layer",
    "_generate": "NativeGenerate new_model",
    "_hf_quantizer": "QbenchConfig QbenchQuantizer",
    "_model_layers": "ClampedExperts FloatExperts GatedExperts HalfEmbedding HalfLinear OwnGateExperts "
    "QExperts RegroupedQLinear ScaledEmbedding ScaledQLinear",
    "_model_methods": "Anchor get_memory_footprint num_parameters resize_token_embeddings",
    "_peft": "count_parameters merge unmerge",
    "_pooling": "pool",
}


def load(path):
    return torch.load(path, weights_only=False)


def our_modules_in(data):
    """GLOBAL has "module name". From protocol 4 on, the module is a string of its own."""
    texts = (text for _, text, _ in pickletools.genops(data) if isinstance(text, str))
    return {text.split()[0] for text in texts if text.startswith(("qbench.", "qbench_kernels"))}


def assert_names_only_lasting_modules(value, folder):
    torch.save(value, folder / "saved.pt")
    with zipfile.ZipFile(folder / "saved.pt") as archive:
        by_torch = archive.read("saved/data.pkl")
    for data in (by_torch, pickle.dumps(copy.deepcopy(value))):
        assert set() < our_modules_in(data) <= LASTING
    assert type(load(folder / "saved.pt")) is type(value)


def used(name):
    model = load_gguf(LATEST / f"{name}.gguf", precision="float")
    model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
    return model


def with_wrapped_methods():
    """As accelerate's hooks leave a model."""
    model = used("llama")
    model.forward, model.generate = functools.partial(model.forward), functools.partial(model.generate)
    return model


MAKERS = {
    "llama": lambda: used("llama"),
    "mixtral": lambda: used("mixtral"),
    "wrapped methods": with_wrapped_methods,
    "pretrained": lambda: AutoModelForCausalLM.from_pretrained(LATEST / "pretrained"),
    "adapter": lambda: peft.get_peft_model(used("llama"), peft.LoraConfig(target_modules=["q_proj"])),
    "tokenizer": lambda: load_tokenizer(LATEST / "resume/model.gguf"),
    "old embedder": lambda: load(LATEST / "embedder.pt"),
    "old adapter": lambda: load(LATEST / "adapted.pt"),
    "old llama": lambda: load(HERE / "f2f3701/llama.pt"),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_new_pickle_names_only_lasting_modules(name, tmp_path):
    assert_names_only_lasting_modules(MAKERS[name](), tmp_path)


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_so_does_a_sharded_model(split, tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_names_only_lasting_modules(shard(used("mixtral"), split=split), tmp_path)
    finally:
        dist.destroy_process_group()


def test_so_does_every_kind_of_layer():
    layers = [kind for _, kind in inspect.getmembers(model_layers, inspect.isclass)]
    assert our_modules_in(pickle.dumps(layers)) <= LASTING


def test_old_pickles_open_in_a_process_that_has_not_imported_qbench():
    script = """
import pickle, sys, torch
assert "qbench" not in sys.modules
names = pickle.load(sys.stdin.buffer)
for module, name in names:
    assert pickle.loads(f"cqbench.nn.{module}\\n{name}\\n.".encode()).__name__ == name
for path in sys.argv[1:]:
    torch.load(path, weights_only=False) if path.endswith(".pt") else pickle.load(open(path, "rb"))
"""
    names = [(module, name) for module, listed in WRITTEN.items() for name in listed.split()]
    files = [*HERE.glob("*/*.pt"), *HERE.glob("*/*.pickle")]
    subprocess.run([sys.executable, "-c", script, *files], input=pickle.dumps(names), check=True)


def test_a_name_from_a_newer_release_says_so():
    with pytest.raises(AttributeError, match="newer release"):
        _pickles.Unheard  # noqa: B018


def test_only_the_first_releases_pickles_look_for_their_model(monkeypatch):
    layers = quantize_module(nn.Sequential(nn.Embedding(4, 32)), "q8_0")
    monkeypatch.setattr(gc, "get_referrers", lambda *_: pytest.fail("it searches the heap"))
    load(LATEST / "llama.pt")
    pickle.loads(pickle.dumps([layers, QEmbedding(layers[0].weight)]))


def test_a_float_model_that_holds_an_old_one_stays_as_it_is():
    """Its unpickling is under way too when the old layers are read."""
    config = load(LATEST / "llama.pt").config
    outer = AutoModelForCausalLM.from_config(config)
    outer.extra = [Loads(HERE / "f2f3701/mixtral.pt")]
    copied = pickle.loads(pickle.dumps(outer))
    assert vars(copied).keys() == vars(outer).keys() and "forward" in vars(copied.extra[0])


class Loads:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return functools.partial(torch.load, weights_only=False), (self.path,)

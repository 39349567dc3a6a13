"""Run as a script, this is one rank's part of the test. Ranks are slow to start, so one pair checks all."""

import contextlib
import copy
import gc
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
from family_models import MODELS, WITH_MADE_UP, outputs
from tiny_models import IDS, float_model, nmse, two_ranks, write
from torch import nn

from qbench import _families
from qbench.cli import main
from qbench.nn import QLinear, load_gguf, quantize_module, shard

GENERATE = ["--prompt", "the", "--max-tokens", "4", "--precision", "float"]


def packed_bytes(model):
    weights = {layer.weight for layer in model.modules() if hasattr(layer, "_handle")}
    return sum(weight.nbytes for weight in weights)


def logits_and_gradient(model):
    result = model(IDS, labels=IDS)
    result.loss.backward()
    norms = [parameter.grad for name, parameter in model.named_parameters() if "norm" in name]
    return result.logits.detach(), torch.cat(norms)


def check_model(path, split):
    whole, model = (load_gguf(path, precision="float") for _ in range(2))
    old = weakref.ref(model.lm_head.weight)
    shard(model, split=split)
    gc.collect()
    dist.all_reduce(total := torch.tensor(packed_bytes(model)))
    assert old() is None and total == packed_bytes(whole) and packed_bytes(model) < 0.6 * total
    for found, exact in zip(logits_and_gradient(model), logits_and_gradient(whole), strict=True):
        assert nmse(found, exact) < 1e-9
    assert torch.equal(model.generate(IDS, max_new_tokens=3), whole.generate(IDS, max_new_tokens=3))
    return model


def check_sampling(path):
    """Each rank has its own seed, and gets the text that one process gives for the first rank's."""
    whole, model = (load_gguf(path, precision="float", fuse=False) for _ in range(2))
    model = pickle.loads(pickle.dumps(copy.deepcopy(shard(model))))

    def by_generate(model):
        return model.generate(IDS, max_new_tokens=6, do_sample=True, top_k=0)

    def by_hand(model):
        return torch.multinomial(model(IDS).logits[0].softmax(-1), 4)

    for sample in (by_generate, by_hand):
        torch.manual_seed(5)
        wanted = sample(whole)
        torch.manual_seed(5 + dist.get_rank())
        assert torch.equal(sample(model), wanted) and not torch.equal(sample(model), wanted)
    own = shard(quantize_module(nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 64)), "q8_0"))
    torch.manual_seed(dist.get_rank())
    dist.all_gather_object(drawn := [0, 0], own(torch.arange(8)).softmax(-1).multinomial(1).tolist())
    assert drawn[0] == drawn[1]


def check_plain_layers():
    torch.manual_seed(0)
    whole = quantize_module(nn.Sequential(nn.Linear(96, 32), nn.Linear(32, 1)), "q4_0")
    x = torch.randn(8, 96)
    assert torch.equal(shard(copy.deepcopy(whole), split="rows")(x), whole(x))
    model = shard(copy.deepcopy(whole), split="columns")
    assert model[0].share.in_features == (32, 64)[dist.get_rank()]
    cut = [oracle.rounded(part.numpy()) for part in x.split((32, 64), dim=1)]  # each rank rounds its own
    exact = torch.from_numpy(np.hstack(cut) @ oracle.weights_of(whole[0].weight).T).float() + whole[0].bias
    torch.testing.assert_close(model[0](x), exact)
    with pytest.raises(ValueError, match="sharded already"):
        shard(model)
    with pytest.raises(ValueError, match="ranks 0 and 1 differ"):
        shard(whole[dist.get_rank()])


def check_every_family(folder):
    for name in MODELS:
        whole, model = (load_gguf(folder / f"{name}.gguf", precision="float", fuse=False) for _ in range(2))
        assert nmse(outputs(shard(model)), outputs(whole)) < 1e-10, name


def check_made_up_family(path):
    whole, model = load_gguf(path, precision="float"), shard(load_gguf(path, precision="float"))
    block = model.model.layers[0]
    assert not (block.self_attn.v_proj.gathers or block.mlp.up_proj.gathers or block.mlp.down_proj.selects)
    assert nmse(model(IDS).logits, whole(IDS).logits.detach()) < 1e-10


def run_rank(folder):
    _families.__path__ = WITH_MADE_UP
    block = check_model(folder / "qwen3.gguf", "auto").model.layers[0]
    assert not block.self_attn.q_proj.gathers and not block.mlp.down_proj.selects
    check_model(folder / "qwen2.gguf", "columns")
    check_model(folder / "mixtral.gguf", "auto")
    check_sampling(folder / "qwen2.gguf")
    check_plain_layers()
    check_every_family(folder / "families")
    check_made_up_family(folder / "made-up.gguf")
    with (folder / f"{dist.get_rank()}.txt").open("w") as file, contextlib.redirect_stdout(file):
        main(["generate", str(folder / "qwen3.gguf"), *GENERATE])


def test_two_ranks_match_one_process(family, made_up, convert, tmp_path, capsys):
    (tmp_path / "families").mkdir()
    for name in MODELS:
        (tmp_path / "families" / f"{name}.gguf").symlink_to(family(name, "q8_0")[1])
    convert(made_up[1], "--format=q8_0").rename(tmp_path / "made-up.gguf")
    write(tmp_path / "qwen3.gguf", float_model("qwen3"), scaled=True)
    write(tmp_path / "qwen2.gguf", float_model("qwen2", tie_word_embeddings=True))
    write(tmp_path / "mixtral.gguf", float_model("mixtral"), scaled=True)
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["generate", str(tmp_path / "qwen3.gguf"), *GENERATE])
    two_ranks(__file__, tmp_path)
    texts = [(tmp_path / f"{rank}.txt").read_bytes().decode() for rank in range(2)]
    assert texts == [capsys.readouterr().out, ""]


def test_mistakes_are_named(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    layer = QLinear.empty(32, 4, "q4_0")
    with pytest.raises(ValueError, match="torchrun"):
        shard(layer)
    with pytest.raises(ValueError, match="split must be"):
        shard(layer, split="diagonal")
    with pytest.raises(ValueError, match="no packed layers"):
        shard(nn.Linear(32, 4))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))

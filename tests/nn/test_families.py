"""One new file is all that a family takes. Run as a script, this is one rank's part of the test."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import IDS, float_model, nmse, two_ranks, write

import qbench
from qbench import _families
from qbench.cli import main
from qbench.nn import load_gguf, load_tokenizer, shard

FOLDERS = [*_families.__path__, str(Path(__file__).with_name("families"))]


def run_rank(path):
    _families.__path__ = FOLDERS
    whole, model = load_gguf(path, precision="float"), shard(load_gguf(path, precision="float"))
    block = model.model.layers[0]
    assert not (block.self_attn.v_proj.gathers or block.mlp.up_proj.gathers or block.mlp.down_proj.selects)
    assert nmse(model(IDS).logits, whole(IDS).logits.detach()) < 1e-10


def test_a_made_up_family_converts_loads_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_families, "__path__", FOLDERS)
    monkeypatch.setattr(_families, "known", _families.known.__wrapped__)
    exact, folder = float_model("arcee"), tmp_path / "checkpoint"
    exact.save_pretrained(folder)
    load_tokenizer(write(tmp_path / "vocabulary.gguf", float_model("llama"))).save_pretrained(folder)
    for kind, bound in (("f32", 1e-10), ("q8_0", 1e-2)):
        with pytest.raises(SystemExit) as ended:
            main(["quantize", str(folder), str(tmp_path / f"{kind}.gguf"), "--format", kind])
        assert not ended.value.code
        with torch.no_grad():
            found = load_gguf(tmp_path / f"{kind}.gguf", precision="float")(IDS).logits
        assert nmse(found, exact(IDS).logits) < bound

    file, layer = qbench.open_gguf(tmp_path / "f32.gguf"), exact.model.layers[1]
    assert file.metadata["made-up.channel_length"] == 96
    assert np.array_equal(file.tensors["blk.1.mix_norm.weight"], layer.post_attention_layernorm.weight + 1)
    assert np.array_equal(file.tensors["blk.1.attn_v.weight"][4], layer.self_attn.v_proj.weight[0])
    two_ranks(__file__, tmp_path / "q8_0.gguf")


if __name__ == "__main__":
    run_rank(sys.argv[1])

"""One new file is all that a family takes. test_shard.py runs this one on two ranks."""

import numpy as np
import torch
from tiny_models import IDS, nmse

import qbench
from qbench.nn import load_gguf


def test_a_made_up_family_converts_and_loads(made_up, convert):
    exact, folder = made_up
    for kind, bound in (("q8_0", 1e-2), ("f32", 1e-10)):
        with torch.no_grad():
            found = load_gguf(path := convert(folder, f"--format={kind}"), precision="float")(IDS).logits
        assert nmse(found, exact(IDS).logits) < bound

    file, layer = qbench.open_gguf(path), exact.model.layers[1]
    assert file.metadata["made-up.channel_length"] == 96
    assert np.array_equal(file.tensors["blk.1.mix_norm.weight"], layer.post_attention_layernorm.weight + 1)
    assert np.array_equal(file.tensors["blk.1.attn_v.weight"][4], layer.self_attn.v_proj.weight[0])

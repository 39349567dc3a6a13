import pytest
import torch
import transformers
from torch import nn

import qbench
from qbench.nn._modules.model_layers import FloatExperts, QExperts
from qbench.nn._modules.stand_ins import embedding_like, experts_like

SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
}
EXPERTS = {
    "mixtral": "MixtralExperts",
    "qwen3_moe": "Qwen3MoeExperts",
    "qwen3_5_moe_text": "Qwen3_5MoeExperts",
    "gemma4_text": "Gemma4TextExperts",
    "lfm2_moe": "Lfm2MoeExperts",
    "granitemoe": "GraniteMoeExperts",
    "gpt_oss": "GptOssExperts",
}


def modeling(model_type):
    name = model_type.removesuffix("_text")
    return getattr(getattr(transformers.models, name), f"modeling_{name}")


def on_the_grid(*shape):
    return qbench.quantize(torch.randn(shape), "q8_0")


@pytest.mark.parametrize("model_type", EXPERTS)
def test_experts_compute_what_transformers_does(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, experts_implementation="eager")
    original = getattr(modeling(model_type), EXPERTS[model_type])(config)
    packed = [on_the_grid(4, 32, 64), on_the_grid(4, 32, 64), on_the_grid(4, 64, 32)]
    gate, up, down = (torch.from_numpy(each.dequantize()) for each in packed)
    biases, state = None, {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    if model_type == "gpt_oss":
        biases = [torch.randn(4, rows) for rows in (32, 32, 64)]
        state = {
            "gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2).mT,
            "gate_up_proj_bias": torch.stack(biases[:2], 2).flatten(1),
            "down_proj": down.mT,
            "down_proj_bias": biases[2],
        }
    original.load_state_dict(state)
    first, second = (QExperts(each, None, precision="float") for each in packed[:2])
    ours = experts_like(original, first, second, FloatExperts(down), biases)
    given = torch.randn(5, 64), torch.rand(5, 4).topk(2).indices, torch.rand(5, 2)
    torch.testing.assert_close(ours(*given), original(*given), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", ["packed", "half", "parameter"])
def test_a_scaled_embedding_keeps_its_factor(kind):
    with torch.device("meta"):
        original = modeling("gemma3").Gemma3TextScaledWordEmbedding(40, 64, 0, embed_scale=8.5)
    packed, ids = on_the_grid(40, 64), torch.tensor([[3, 39, 0]])
    values = torch.from_numpy(packed.dequantize())
    values = values.half() if kind == "half" else values
    weight = {"packed": packed, "half": values, "parameter": nn.Parameter(values)}[kind]
    assert torch.equal(embedding_like(original, weight, torch.float32)(ids), values[ids].float() * 8.5)

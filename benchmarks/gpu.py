"""What `make gpu` times: the matmul in every format, and a model in Q4_0 beside the same in float16.

qbench run benchmarks/gpu.py
qbench run benchmarks/gpu.py -k generate --set model=FOLDER
"""

from __future__ import annotations

import copy
import importlib.util
from typing import Any

import torch

import qbench
from qbench import bench
from qbench.suites.qmatmul import SUITES

SHAPES = [(4096, 11008), (8192, 28672)]
# Llama 3 8B with a quarter of its layers, which leaves room for both models on a T4.
RANDOM_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PROMPT_TOKENS = 16

qmatmul = bench.benchmark(
    bench.product(shape=SHAPES, format=["q4_0", "q4_k"], batch=[1, 16, 512], device="cuda")
    + bench.product(shape=SHAPES, format=list(qbench.FORMATS), batch=1, device="cuda"),
    name="qmatmul",
)(SUITES["qmatmul"][0].function)


# With a static cache, transformers compiles the step and replays it as a CUDA graph.
@bench.benchmark(
    bench.product(model="random", cache=["dynamic", "static"], tokens=128, device="cuda"), samples=3
)
def generate(model: str, cache: str, tokens: int, device: str) -> dict[str, bench.Case]:
    if not importlib.util.find_spec("transformers"):
        raise bench.Skip("transformers is not installed")
    dense, prompt = float16_model(model, device), torch.arange(PROMPT_TOKENS, device=device)[None]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "cache_implementation": cache}

    def case(model: Any) -> bench.Case:
        @torch.no_grad()
        def direction_of_logits(_: object) -> torch.Tensor:
            return torch.nn.functional.normalize(model(prompt).logits.flatten().float(), dim=0)

        return bench.Case(
            lambda: model.generate(prompt, do_sample=False, pad_token_id=0, **options),
            output=direction_of_logits,
            tolerance=1,  # a cosine of 0.5: four bits stay far above it, and a fault gives about 0
            work={"tokens": tokens},
        )

    return {"float16": case(dense), "q4_0": case(qbench.nn.quantize_module(copy.deepcopy(dense), "q4_0"))}


def float16_model(source: str, device: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if source != "random":
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**RANDOM_LLAMA), dtype=torch.float16).eval()

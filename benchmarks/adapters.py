"""Tokens a second with and without a LoRA adapter on every linear layer.

qbench run benchmarks/adapters.py --set model=model.gguf --iters 5
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch

import qbench
from qbench import bench

LENGTHS = {"generate": (4, 48), "prompt": (512, 1)}  # of the prompt and of the answer


def with_random_adapter(path: str, rank: int) -> Any:
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights="gaussian")
    model = peft.get_peft_model(qbench.nn.load_gguf(path), config).eval()
    for name, values in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.01)
    return model


def cases(test: str, write: Callable[[Any, list[int], int], int], *both: Any) -> dict[str, bench.Case]:
    (prompt, answer), random = LENGTHS[test], np.random.default_rng(0)
    return {
        name: bench.Case(
            functools.partial(write, each, count=answer),
            prepare=lambda: random.integers(256, size=prompt).tolist(),  # a repeated one is not read again
            work={"tokens": max(prompt, answer)},
        )
        for name, each in zip(("no adapter", "adapter"), both, strict=True)
    }


CONFIGURATIONS = bench.product(test=list(LENGTHS), model="model.gguf", rank=16)


@bench.benchmark(CONFIGURATIONS)
def engine_adapter(test: str, model: str, rank: int) -> dict[str, bench.Case]:
    def write(engine: qbench.Engine, ids: list[int], count: int) -> int:
        return len(engine.generate([ids], max_tokens=count, ignore_eos=True)[0].tokens)

    with tempfile.TemporaryDirectory() as folder:
        with_random_adapter(model, rank).save_pretrained(folder)
        return cases(
            test, write, *(qbench.Engine(model, draft=None, adapter=each) for each in (None, folder))
        )


@bench.benchmark(CONFIGURATIONS)
def peft_adapter(test: str, model: str, rank: int) -> dict[str, bench.Case]:
    def write(model: Any, ids: list[int], count: int) -> int:
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(input_ids=torch.tensor([ids]), **options).numel()

    return cases(test, write, qbench.nn.load_gguf(model), with_random_adapter(model, rank))

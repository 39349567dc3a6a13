"""Tokens a second with and without an adapter on every linear layer.

python bench/adapters.py MODEL.gguf [--rank 16] [--peft]
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import peft
import torch

import qbench
import qbench.nn

NEW_TOKENS, LONG_PROMPT = 48, 512


def random_adapter(path, rank):
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights="gaussian")
    model = peft.get_peft_model(qbench.nn.load_gguf(path), config).eval()
    for name, values in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.01)
    return model


def engine_writer(engine):
    return lambda ids, count: engine.generate([ids.tolist()], max_tokens=count, ignore_eos=True)


def model_writer(model):
    return lambda ids, count: model.generate(
        input_ids=torch.from_numpy(ids)[None], min_new_tokens=count, max_new_tokens=count, do_sample=False
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peft", action="store_true", help="time a PEFT model's generate, not an engine")
    given, random = parser.parse_args(), np.random.default_rng(0)
    model = random_adapter(given.model, given.rank)
    if given.peft:
        writers = [model_writer(qbench.nn.load_gguf(given.model)), model_writer(model)]
    else:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            writers = [
                engine_writer(qbench.Engine(given.model, draft=None, adapter=each)) for each in (None, folder)
            ]
    for name, prompt, new, counted in (
        ("generating", 4, NEW_TOKENS, NEW_TOKENS),
        ("a long prompt", LONG_PROMPT, 1, LONG_PROMPT),
    ):
        rates = [[], []]
        for _ in range(1 + given.rounds):  # in turns, after one that warms up
            ids = random.integers(100, 1000, prompt)
            for write, own in zip(writers, rates, strict=True):
                start = time.perf_counter()
                write(ids, new)
                own.append(counted / (time.perf_counter() - start))
        plain, adapted = (statistics.median(own[1:]) for own in rates)
        print(f"{name}: {plain:.1f} without, {adapted:.1f} with, {adapted / plain:.2f} times as fast")


if __name__ == "__main__":
    main()

"""`qbench generate`."""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Annotated

import typer

from qbench._terminal import without_controls
from qbench.cli import options, output

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, as in org/repo:Q4_K_M, or a checkpoint to run in floats."
    ),
]
Precision = Annotated[str, typer.Option(metavar="int8|float", help="Whether activations are quantized.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: all cores.")]


def generate(
    source: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, by the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to add.")] = 128,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample within this much probability.")] = 0.95,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="For sampling.")] = None,
    precision: Precision = "int8",
    device: Device = "cpu",
    threads: Threads = None,
) -> None:
    """Stream a model's text, and report tokens per second. Under torchrun, the model is sharded."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be finite and not negative; got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1; got {top_p}")
    precision = options.parse_choices(precision, "--precision", ("int8", "float"))[0]
    import torch
    import torch.distributed as dist

    from qbench._evaluate.models import context_length, open_model, use_threads
    from qbench._evaluate.scoring import check_finite
    from qbench.nn import _text, shard

    use_threads(threads)
    start, is_sharded = time.perf_counter(), _text.is_under_torchrun()
    if is_sharded and device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    model, tokenizer = open_model(source, precision, device, stay_on_cpu=is_sharded)
    ids = _text.encode_prompt(tokenizer, prompt, chat=chat)
    if (room := context_length(model) - len(ids)) < 1:
        raise ValueError(f"the prompt's {len(ids)} tokens fill the context of {context_length(model)}")
    if max(ids) >= model.config.vocab_size:
        raise ValueError(f"the prompt has the token {max(ids)}, which the model's embedding lacks")
    seeds = [torch.seed() if seed is None else seed]
    if is_sharded:
        if torch.device(device).type == "cuda":
            torch.cuda.set_device(device)
        shard(model).to(device)  # in this order, so that no GPU has to hold the whole model
        dist.broadcast_object_list(seeds)  # or the ranks would sample different tokens
    is_first = not is_sharded or dist.get_rank() == 0

    inputs = torch.tensor([ids], device=model.device)
    stream = _text.Stream(tokenizer, _write if is_first else len)
    sampling = {"temperature": max(temperature, 1e-6), "top_p": top_p, "top_k": 0} if temperature else {}
    with torch.inference_mode():
        model(inputs[:, :1])  # repacks the weights, which is part of loading
        loading = time.perf_counter() - start
        torch.manual_seed(seeds[0])
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(max_tokens, room),
            do_sample=bool(sampling),
            streamer=stream,
            logits_processor=[lambda _, logits: check_finite(logits)],
            **sampling,
        )
    if is_sharded:
        dist.destroy_process_group()
    if is_first:
        _write("\n")
        print(_summary(loading, len(ids), stream.times), file=sys.stderr)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(without_controls(text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def _summary(loading: float, prompt_tokens: int, times: list[float]) -> str:
    # The first new token comes with the prompt, so the rate of generation is that of the others.
    rate = f", {output.figure((len(times) - 2) / (times[-1] - times[1]))} tokens/s" if len(times) > 2 else ""
    return (
        f"\nloaded in {output.figure(loading)} s\n"
        f"prompt: {prompt_tokens} tokens, {output.figure(prompt_tokens / (times[1] - times[0]))} tokens/s\n"
        f"generated: {len(times) - 1} tokens{rate}"
    )


COMMANDS = (generate,)
GROUP = "Models"

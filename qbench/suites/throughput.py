"""Whole models: how fast each engine reads a prompt and generates, after so many tokens of context."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qbench._errors import blaming
from qbench._hub import gguf_path
from qbench._measure import machine
from qbench.bench import grid
from qbench.bench.definition import Benchmark
from qbench.bench.lineup import Entrant, Kept, Lineup, Variant
from qbench.gguf import open_gguf
from qbench.peers import llama_engines
from qbench.peers.interface import Unavailable
from qbench.suites.model_work import Model
from qbench.suites.throughput_case import Case, Setting

OURS = "qbench"


@dataclass(frozen=True)
class ThroughputSpec:
    models: Mapping[str, Model]  # by the name that their results get
    prompts: Sequence[int]
    generations: Sequence[int]
    depths: Sequence[int]
    batches: Sequence[int]
    threads: Sequence[int]
    peers: bool = False
    ik_library: Path | None = None

    def benchmark(self) -> Benchmark:
        """In the order that loads each model once for a thread count, and reads each context once."""
        tests = [*(("prompt", n) for n in self.prompts), *(("generate", n) for n in self.generations)]
        rows = (
            {
                "model": model,
                "test": test,
                "tokens": tokens,
                "depth": depth,
                "batch": batch,
                "threads": threads,
            }
            for model, threads, batch, depth, (test, tokens) in itertools.product(
                self.models, self.threads, self.batches, self.depths, tests
            )
        )
        return Benchmark("throughput", self._lineup, tuple(grid.configs(*rows)))

    def _lineup(self, model: str, test: str, tokens: int, depth: int, batch: int, threads: int) -> Lineup:
        found = self.models[model]
        room = min(max(*self.prompts, *self.generations, 1), found.context - depth)
        case = Case(found, threads, batch, depth, tokens, is_prompt=test == "prompt", room=int(room))
        engines: dict[str, Callable[[], list[Setting]]] = {
            OURS: lambda: [Setting("serving:Qbench", is_peer=False)]
        }
        if self.peers:
            engines["llama.cpp"] = functools.partial(llama_cpp, found)
            engines["ik_llama.cpp"] = functools.partial(ik_llama, found, self.ik_library)
            engines["openvino"] = functools.partial(openvino, found)
            engines["mistral.rs"] = functools.partial(mistral_rs, found)
            engines["transformers"] = lambda: [
                Setting("torch_engines:Transformers", "float32", in_floats=True)
            ]
        return lineup(model, f"{test}:{tokens}/depth:{depth}/batch:{batch}", threads, engines, case.variants)


def lineup(
    model: str,
    test: str,
    threads: int,
    engines: Mapping[str, Callable[[], list[Setting]]],
    variants: Callable[[str, Callable[[], list[Setting]], Kept], list[Variant]],
) -> Lineup:
    return Lineup(
        {
            name: Entrant(
                functools.partial(variants, name, settings),
                {"kind": "ours" if name.startswith(OURS) else "peer"},
            )
            for name, settings in engines.items()
        },
        subject=(model, threads),
        case=f"throughput/{model}/{test}/threads:{threads}",
        checks_itself=False,
    )


def open_models(sources: Sequence[str]) -> dict[str, Model]:
    """By their file's name, or where two have the same, by the name that they were given under."""
    paths = {gguf_path(source).absolute(): source for source in sources}
    names, models = [path.name for path in paths], {}
    for path, source in paths.items():
        with open_gguf(path) as file, blaming(f"cannot run {source}"):
            models[path.name if names.count(path.name) == 1 else source] = Model(path, file)
    return models


def require(*modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise Unavailable(f"not installed (pip install {' '.join(modules).replace('_', '-')})")


def require_llama_cpp() -> None:
    if not importlib.util.find_spec("llama_cpp"):
        raise Unavailable('not installed (pip install ".[peers]")')


def llama_cpp(model: Model, *, with_unified: bool = False) -> list[Setting]:
    require_llama_cpp()
    options = {"flash": {"flash_attention": True}, "plain": {"flash_attention": False}}
    if with_unified:  # Without flash attention, each token would be multiplied by all sequences' keys.
        options["flash, unified"] = {"flash_attention": True, "is_unified": True}
    return [
        Setting("llama_engines:LlamaCpp", name, own | {"is_embedder": not model.generates})
        for name, own in options.items()
    ]


def ik_llama(model: Model, named: Path | None) -> list[Setting]:
    library = llama_engines.ik_library(named)
    _require_language_model(model)
    return [
        Setting("llama_engines:IkLlama", name, {"library": library, "repack": is_on})
        for name, is_on in (("plain", False), ("repacked", True))
    ]


def openvino(model: Model) -> list[Setting]:
    """bfloat16 is the faster for prompts. With float32 it quantizes activations, which suits generating."""
    require("openvino_genai")
    _require_language_model(model)
    precisions = ["f32", "bf16"] if machine.has_bfloat16() else ["f32"]
    return [Setting("openvino_engine:OpenVino", each, {"precision": each}, copies=3) for each in precisions]


def mistral_rs(model: Model) -> list[Setting]:
    require("mistralrs")
    _require_language_model(model)
    return [Setting("mistral_rs:MistralRs", copies=4)]


def _require_language_model(model: Model) -> None:
    if not model.generates:
        raise Unavailable("qbench drives only its language models")

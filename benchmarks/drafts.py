"""What drafts gain, and what a schema costs, for a model that has been trained to chat.

qbench run benchmarks/drafts.py -k drafts --set model=large.gguf --set draft=small.gguf --iters 1 --warmup 0
qbench run benchmarks/drafts.py -k schema --set model=small.gguf --iters 3 --warmup 0
"""

from __future__ import annotations

import colorsys
import functools
import inspect
import json
from pydoc_data.topics import topics
from typing import Any

import qbench
from qbench import bench


def manual(topic: str, length: int) -> str:
    return " ".join(topics[topic].split())[:length]


FUNCTION = inspect.getsource(colorsys.rgb_to_hsv)
CITIES = [
    {"city": name, "visits": len(name)} for name in ("Quito", "Tunis", "Riga", "Osaka", "Hobart", "Pune")
]
REQUESTS = {
    "editing": [
        f"Rename `maxc` to `high`, and give the function again.\n```python\n{FUNCTION}```",
        f'Rename the key "visits" to "count". Answer with the JSON alone.\n{json.dumps(CITIES, indent=2)}',
        f"Correct the spelling, and change nothing else:\n\n{manual('global', 700).replace('ion', 'oin')}",
    ],
    "answering": [
        f"{manual('truth', 1200)}\n\nWhich objects count as false?",
        f"{manual('break', 1200)}\n\nWhat happens to the else clause?",
        f"{manual('with', 1200)}\n\nExplain this to a beginner.",
    ],
    "chat": [
        "Give me three tips for a job interview.",
        "How does a virus differ from a bacterium?",
        "Plan a weekend in Rome.",
    ],
}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor", "artist"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 4},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


@bench.benchmark(bench.product(task=list(REQUESTS), model="large.gguf", draft="small.gguf", tokens=200))
def drafts(task: str, model: str, draft: str, tokens: int) -> dict[str, bench.Case]:
    """Three requests in turn, with the time to read their prompts. All must give the same tokens."""
    work = {}

    def new_engine(draft: str | None) -> qbench.Engine:
        """One that had seen the requests would not read their prompts again."""
        engine = qbench.Engine(model, draft=draft)
        engine.generate([chat("Count from 1 to 20, twice.")], max_tokens=min(tokens, 40))
        return engine

    def answers(engine: qbench.Engine) -> list[list[int]]:
        found = [engine.generate([chat(text)], max_tokens=tokens)[0].tokens for text in REQUESTS[task]]
        work["tokens"] = sum(map(len, found))
        return found

    return {
        name: bench.Case(answers, prepare=functools.partial(new_engine, each), work=work)
        for name, each in {"no drafts": None, "lookup": "lookup", "draft model": draft}.items()
    }


@bench.benchmark(bench.product(batch=[1, 16], model="small.gguf", tokens=200))
def schema(batch: int, model: str, tokens: int) -> dict[str, bench.Case]:
    """Sixteen sampled answers under a schema, beside as many tokens of free text."""
    engine, prompt = qbench.Engine(model), chat("Describe an imaginary person, as JSON.")

    def lengths(limits: list[int], **options: Any) -> list[int]:
        found = []
        for start in range(0, len(limits), batch):
            own = limits[start : start + batch]
            seeds = range(start, start + len(own))
            found += engine.generate(
                [prompt] * len(own), max_tokens=own, seed=seeds, temperature=1, **options
            )
        return [len(answer.tokens) for answer in found]

    limits = lengths([tokens] * 16, schema=PERSON)
    return {
        name: bench.Case(functools.partial(lengths, limits, **options), work={"tokens": sum(limits)})
        for name, options in {"free text": {"ignore_eos": True}, "schema": {"schema": PERSON}}.items()
    }

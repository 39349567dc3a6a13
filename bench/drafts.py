"""How much faster drafts make an answer, and what a schema costs. It prints Markdown tables.

python bench/drafts.py MODEL.gguf [--draft SMALL.gguf] [--kind chat]
python bench/drafts.py MODEL.gguf --schema
"""

from __future__ import annotations

import argparse
import collections
import colorsys
import inspect
import json
import time
from pydoc_data.topics import topics
from typing import Any

import qbench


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


def timed(engine: qbench.Engine, texts: list[str], **options: Any) -> tuple[float, list[qbench.Completion]]:
    start = time.perf_counter()
    answers = engine.generate([[{"role": "user", "content": text}] for text in texts], **options)
    return time.perf_counter() - start, answers


def drafts(arguments: argparse.Namespace) -> None:
    names = [None, "lookup", *filter(None, [arguments.draft])]
    engines = {name: qbench.Engine(arguments.model, draft=name) for name in names}
    for engine in engines.values():
        timed(engine, ["Count from 1 to 20, twice."], max_tokens=40)
    print("| Requests | Plain tokens/s |", *(f"{name} |" for name in names[1:]))
    print("|---" * (len(names) + 1) + "|")
    for kind in arguments.kind or REQUESTS:
        reading, writing, tokens = 0.0, collections.defaultdict(float), 0
        for text in REQUESTS[kind]:
            found = []
            for name, engine in engines.items():
                reading += timed(engine, [text], max_tokens=1)[0] / len(engines)
                seconds, (answer,) = timed(engine, [text], max_tokens=arguments.tokens)
                writing[name] += seconds
                found.append(answer.tokens)
            assert all(each == found[0] for each in found)
            tokens += len(found[0])
        plain = writing.pop(None)
        cells = (
            f"{plain / own:.2f} ({(plain + reading) / (own + reading):.2f}) |" for own in writing.values()
        )
        print(f"| {kind} | {tokens / plain:.1f} |", *cells, flush=True)


def schema(arguments: argparse.Namespace) -> None:
    import jsonschema

    engine, texts = qbench.Engine(arguments.model), ["Describe an imaginary person, as JSON."] * 100
    options = {"temperature": 1.0, "seed": range(100)}
    _, answers = timed(engine, texts, max_tokens=arguments.tokens, schema=PERSON, **options)
    for each in (whole := [each for each in answers if each.finish_reason == "stop"]):
        jsonschema.validate(json.loads(each.text), PERSON)
    print(f"{len(whole)} of 100 answers validate, and the others ran out of tokens.\n")
    print("| Requests at once | Tokens/s without | With the schema |\n|---|---|---|")
    lengths = [len(each.tokens) for each in answers]
    for size, count in ((1, 10), (100, 100)):
        seconds = [0.0, 0.0]
        for start in range(0, count, size):
            part = {"max_tokens": lengths[start : start + size], "seed": range(start, start + size)}
            for number, more in enumerate(({"ignore_eos": True}, {"schema": PERSON})):
                seconds[number] += timed(engine, texts[:size], **options | part | more)[0]
        print(f"| {size} | {sum(lengths[:count]) / seconds[0]:.0f} | {seconds[0] / seconds[1]:.2f}× |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--kind", action="append", choices=REQUESTS)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--schema", action="store_true")
    arguments = parser.parse_args()
    (schema if arguments.schema else drafts)(arguments)

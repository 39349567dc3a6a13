"""Records of each kind of run, with made-up times. `size` is 1 for a single result, and grows to hundreds."""

import itertools
import random

import qbench
from qbench._measure.timing import Timing
from qbench.bench.record import Entry, Record

CONTEXT = {"cpu": "AMD EPYC 9B45 128-Core Processor", "instruction_set": "avx512_vnni", "run_id": "0123abcd"}
LIMITS = {"roofline_memory": 55e9, "roofline_int8": 2e12, "roofline_float32": 5e11}
KERNELS = {"qbench int8": "ours", "numpy float32": "dense", "torch bfloat16": "dense", "ggml": "peer"}
KERNELS |= dict.fromkeys(("ik_llama.cpp", "onnxruntime", "torch int4", "onednn"), "peer")
ENGINES = ["qbench", "llama.cpp", "ik_llama.cpp", "transformers", "qbench one at a time", "onnxruntime int8"]
ODD = "cost $5 & <b>$x^2$</b> _a"


def timing(seconds):
    noise = random.Random(seconds)
    return Timing([seconds * noise.uniform(0.95, 1.1) for _ in range(10)])


def vary(*key):
    return random.Random(str(key)).uniform(1, 2)


def model(number):
    return f"Mistral-Small-3.2-24B-Instruct-2506-abliterated-i{number}-UD-Q4_K_XL.gguf"


def qmatmul(size):
    shapes = [(4096, 11008), (1024, 4096), (151936, 896)][: 1 + size // 10]
    for name, shape, batch, (kernel, kind) in itertools.product(
        list(qbench.FORMATS)[::-1][: 3 * size - 2],
        shapes,
        [1, 2, 3, 8, 128, 512][:size],
        [*KERNELS.items()][: 3 * size],
    ):
        bits, case = (
            qbench.FORMATS[name].bits_per_weight,
            f"qmatmul/{name}/{shape[0]}x{shape[1]}/batch:{batch}",
        )
        work = {"bytes": shape[0] * shape[1] * (32 if kind == "dense" else bits) / 8}
        work["operations"] = 2 * batch * shape[0] * shape[1]
        seconds = max(work["bytes"] / 50e9, work["operations"] / (4e11 if kind == "dense" else 1.8e12))
        given = {"case": case, "kernel": kernel, "kind": kind, "format": name, "shape": shape, "batch": batch}
        own = {"bits_per_weight": bits, "weight_nmse": vary(name) * 3.7**-bits} if kind == "ours" else {}
        slower = 1 if kind == "ours" else vary(case, kernel)
        yield Entry(f"{case}/{kernel}", 2, timing(seconds * slower), given, work, LIMITS | own)


def _models(size, tests, counters):
    for number, test, engine in itertools.product(range(1 + size // 3), tests, ENGINES[:size]):
        case, kind = f"throughput/{model(number)}/{test}", "ours" if "qbench" in engine else "peer"
        given = {
            "benchmark": "throughput",
            "case": case,
            "implementation": engine,
            "kind": kind,
            "threads": 2,
        }
        work = {"tokens": 512} | ({"texts": 60} if "texts" in test else {})
        seconds = 0.03 * vary(case, engine) * (1 + test.get("depth", 0) / 500) / test.get("batch", 1)
        yield Entry(
            f"{case}/{engine}", 2, timing(seconds), given | {"model": model(number), **test}, work, counters
        )


def throughput(size):
    axes = itertools.product(
        ["generate", "prompt"][:size], [0, 512, 4096, 16384][:size], [1, 8, 64][: 1 + size // 4]
    )
    return _models(size, [{"test": t, "tokens": 512, "depth": d, "batch": b} for t, d, b in axes], {})


def requests(size):
    tests = [{"test": "requests", "requests": 4**n} for n in range(1 + size // 2)]
    return _models(size, tests, {"first_token_median": 0.2, "first_token_p99": 1.4})


def texts(size):
    return _models(size, [{"test": "embed", "texts": 60}], {"query_seconds": 0.001, "cosine": 0.9999})


def _scores(number):
    bits = 2 + 6 * (vary(number) - 1)
    kl = vary(number, "kl") * 3.0 ** (2 - bits)
    counters = {
        "file_bytes": bits * 3e9,
        "perplexity": 9 + kl,
        "perplexity_error": 0.1,
        "scored_tokens": 2040,
    }
    return counters | {"kl": kl, "kl_error": kl / 30, "same_top_token": 0.9, "same_top_token_error": 0.01}


_TEXT = {"text": "wiki.txt", "chunks": 8, "context": 512, "base": "org/base"}


def perplexity(size):
    for n in range(size**2):
        yield Entry(model(n), 2, timing(1), {"benchmark": "perplexity", **_TEXT}, counters=_scores(n))


def choose(size):
    for n in range(size**2):
        given = {"benchmark": "choose", "case": "choose/generate:32", "implementation": model(n), **_TEXT}
        given |= {"test": "generate", "tokens": 32, "beaten_by": model(0) if n % 3 else ""}
        seconds = _scores(n)["file_bytes"] / 2e9 * vary(n, "time")
        yield Entry(f"choose/{n}", 2, timing(seconds), given, {"tokens": 32}, _scores(n))


def profile(size):
    operators = [
        "waiting for other threads",
        "Python",
        "elementwise add, mul, tanh, softplus, rsqrt, neg, exp",
    ]
    operators += [f"experts q4_k 128x{64 * n}x2048" for n in range(1, 4 * size)]
    for test, batch in itertools.product(["prompt", "generate"][:size], range(1, 2 + size // 2)):
        case = f"profile/{model(0)}/{test}:32/depth:0/batch:{batch}/threads:2"
        given = {
            "benchmark": "profile",
            "model": model(0),
            "test": test,
            "tokens": 32,
            "depth": 0,
            "batch": batch,
        }
        times = {name: batch * vary(name) ** 6 / 1e4 for name in operators}
        for name in ("plain", "profiled"):
            whole = given | {"case": case, "implementation": name}
            yield Entry(f"{case}/{name}", 2, timing(sum(times.values())), whole, {"tokens": 32})
        for name, seconds in times.items():
            counters = {
                "share": seconds / sum(times.values()),
                "roofline_seconds": seconds * 0.7 * ("q4" in name),
            }
            yield Entry(f"{case}/{name}", 2, timing(seconds), given | {"operator": name}, {}, counters)


def users(size):
    names = [
        f"{ODD} {'with a very long description of how it works ' * (n % 3)}{n}" for n in range(3 * size - 2)
    ]
    for width, batch, name in itertools.product(range(1 + size // 2), [1, 4, 5, 1000][:size], names):
        case = f"attention_with_rotary_embeddings_heads32_width{64 << width}_batch{batch}_float32_cpu"
        given = {"benchmark": "attention_with_rotary_embeddings", "case": case, "implementation": name}
        given |= {"batch": batch, "width": 64 << width, "heads": 32, "dtype": "float32", "mask": ODD}
        seconds = 1e-7 * batch * 4**width * vary(name)
        work = {"bytes": 2e3 * batch * 4**width, "operations": 4e3 * batch * 4**width}
        yield Entry(f"{case}/{name}", 2, timing(seconds), given, work, LIMITS)


KINDS = {
    each.__name__: each for each in (qmatmul, throughput, requests, texts, perplexity, choose, profile, users)
}


def record(kind, size):
    entries = list(KINDS[kind](size))
    title = " ".join([kind, *map(model, range(size))])
    return Record(CONTEXT | {"title": title, "date": "2027-01-01T04:00:00+00:00"}, entries)

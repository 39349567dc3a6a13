"""A file's paragraphs through an embedder or a reranker: each engine's speed, and how exact it is."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
import statistics
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import transformers

from qbench._calibration.chunks import read_text
from qbench._errors import blaming
from qbench._families import pooled
from qbench._families.tokens.codec import built
from qbench._families.weights import FileWeights
from qbench._hub import expanded, gguf_behind, gguf_path
from qbench._measure import comparison, machine
from qbench._quantizer.model import quantize_model
from qbench.bench import grid
from qbench.bench.definition import Benchmark
from qbench.bench.lineup import Kept, Lineup, Variant
from qbench.engine import Engine
from qbench.gguf import open_gguf
from qbench.peers import float_embedder
from qbench.peers.embedders import TextModel
from qbench.suites import throughput
from qbench.suites.throughput_case import Process, Setting, skipping
from qbench_kernels.codegen.threads import get_num_threads

_CALIBRATION_TEXTS = 32
_TOLERANCE = 0.5  # NMSE against the float model: for vectors, a mean cosine of 0.75


def benchmark(sources: Sequence[str], text: Path, threads: Sequence[int], folder: Path) -> Benchmark:
    """What the engines load is written to `folder`."""
    texts, jobs = paragraphs(text), {}
    names = [Path(source).name or source for source in sources]
    for number, (name, source) in enumerate(zip(names, sources, strict=True)):
        (own := folder / str(number)).mkdir()
        jobs[name if names.count(name) == 1 else source] = _Job(_open_model(source, own), texts, own)
    checksum = zlib.crc32("\n".join(texts).encode())  # so that only runs on the same texts are compared

    def lineup(model: str, test: str, texts: int, threads: int) -> Lineup:
        variants = functools.partial(jobs[model].variants, threads)
        name = f"{test}:{texts}/crc:{checksum:08x}"
        return throughput.lineup(model, name, threads, jobs[model].engines(), variants)

    rows = (
        {
            "model": name,
            "test": "score" if job.model.is_reranker else "embed",
            "texts": len(texts),
            "threads": n,
        }
        for (name, job), n in itertools.product(jobs.items(), threads)
    )
    return Benchmark("throughput", lineup, tuple(grid.configs(*rows)))


def paragraphs(path: Path) -> list[str]:
    """Blank lines part them. In a file without any, each line is one."""
    if not (content := read_text(path).strip()):
        raise ValueError(f"{path} has no text")
    parts = re.split(r"\n\s*\n", content)
    return [" ".join(part.split()) for part in (parts if parts[1:] else content.split("\n"))]


def _open_model(source: str, folder: Path) -> TextModel:
    if found := gguf_behind(source):
        path, checkpoint = gguf_path(found).absolute(), None
    else:
        path, checkpoint = folder / "q8_0.gguf", str(expanded(source))
        quantize_model(source, path, format="q8_0", proof=False)  # each row has a check of its own
    with open_gguf(path) as file, blaming(f"cannot run {source}"):
        weights = FileWeights.of(file)
        if not pooled.is_pooled(config := weights.config):
            raise ValueError("--text needs an embedder or a reranker, and this model generates text")
        if pooled.has_answers(config):
            raise ValueError("--text times cross-encoders, and not rerankers that answer yes or no")
        prompt = str(file.metadata.get(pooled.PROMPT, ""))
        dense = tuple(np.array(weights.floats(part)) for part in weights.parts if part.stem in pooled.DENSE)
        if checkpoint:
            own = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
        tokenizer = own.backend_tokenizer if checkpoint else built(file.metadata)[1]
    tokenizer.no_padding()
    tokenizer.enable_truncation(Engine(path).context)
    pooling = pooled.pooling_of(config, is_causal=False)
    return TextModel(path, checkpoint, tokenizer.to_str(), pooling, pooled.is_reranker(config), prompt, dense)


class _Job:
    def __init__(self, model: TextModel, texts: list[str], folder: Path) -> None:
        self.model, self._texts, self._folder = model, texts, folder
        self._float = float_embedder.Torch(model, get_num_threads(), in_streams=False)
        self._lengths = list(map(len, self._float.encode(texts)))

    def engines(self) -> dict[str, Callable[[], list[Setting]]]:

        return {
            throughput.OURS: lambda: [Setting("embedders:Qbench", is_peer=False)],
            "onnxruntime int8": lambda: _both_ways("embedders:OnnxRuntime", graph=self._onnx_runtime_int8),
            "onnxruntime float32": lambda: _both_ways("embedders:OnnxRuntime", graph=self._fused),
            "openvino int8": lambda: _both_ways("embedders:OpenVino", graph=self._openvino_int8),
            "openvino": self._openvino,
            "llama.cpp": self._llama_cpp,
            "torch": lambda: _both_ways("float_embedder:Torch", in_bfloat16=machine.has_bfloat16()),
        }

    def _openvino(self) -> list[Setting]:
        throughput.require("onnx", "openvino")
        return _both_ways("embedders:OpenVino", graph=self._exported)

    def _llama_cpp(self) -> list[Setting]:
        throughput.require_llama_cpp()
        return _both_ways("embedders:LlamaCpp", longest=max(self._lengths))

    @functools.cached_property
    def _exported(self) -> Path:
        float_embedder.export(self._float.module, path := self._folder / "exported.onnx")
        return path

    @functools.cached_property
    def _fused(self) -> Path:
        throughput.require("onnx", "onnxruntime")
        path = self._folder / "fused.onnx"
        float_embedder.fuse(self._exported, path, self._float.module.model.config)
        return path

    @functools.cached_property
    def _onnx_runtime_int8(self) -> Path:
        float_embedder.quantize_for_onnx_runtime(self._fused, path := self._folder / "int8.onnx")
        return path

    @functools.cached_property
    def _openvino_int8(self) -> Path:
        throughput.require("onnx", "openvino", "nncf")
        samples = self._float.encode(self._texts[:: math.ceil(len(self._texts) / _CALIBRATION_TEXTS)])
        float_embedder.quantize_for_openvino(self._exported, path := self._folder / "int8.xml", samples)
        return path

    @functools.cached_property
    def _exact(self) -> np.ndarray:
        return self._comparable(self._float.rows(self._texts))

    def _comparable(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(np.float64)
        return rows if self.model.is_reranker else rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def variants(
        self, threads: int, name: str, settings: Callable[[], Sequence[Setting]], kept: Kept
    ) -> list[Variant]:
        """An engine's best setting for a query is seldom its best in bulk, so each has its own."""
        queries: dict[Process, list[float]] = collections.defaultdict(list)
        shared: dict[str, float] = {}

        def variant(setting: Setting) -> Variant:
            load = functools.partial(Process, setting, self._float_bytes, (self.model, threads))
            process, counters = kept((name, setting.name), load), collections.ChainMap({}, shared)

            def check() -> float:
                rows = self._comparable(process.perform("rows", self._texts).result)
                if self.model.is_reranker:
                    counters["score_difference"] = np.abs(rows - self._exact).max()
                else:
                    counters["cosine"] = (rows * self._exact).sum(1).mean()
                try:
                    return comparison.check({"": rows}, {"": self._exact}, _TOLERANCE)
                except comparison.Mismatch as mismatch:
                    raise comparison.Mismatch(f"disagrees with the float model: {mismatch}") from None

            def seconds() -> float:
                _, taken, counters["peak_bytes"] = process.perform("rows", self._texts)
                queries[process].append(process.perform("query_seconds").result)
                shared["query_seconds"] = min(map(statistics.median, queries.values()))
                return taken

            return Variant(
                seconds,
                times_itself=True,
                check=check,
                layout=", ".join(filter(None, [process.remark, setting.name])),
                counters=counters,
                work={"tokens": sum(self._lengths), "texts": len(self._texts)},
                is_cold=False,
            )

        with skipping():
            return list(map(variant, settings()))

    @property
    def _float_bytes(self) -> int:
        return sum(each.nbytes for each in self._float.module.parameters())


def _both_ways(engine: str, **options: object) -> list[Setting]:
    """With all threads on one batch, and with a batch on each thread."""
    return [Setting(engine, "streams" * each, {"in_streams": each, **options}) for each in (False, True)]

"""Embedders and rerankers: texts in, and a vector or a score for each out. Tokenizing is part of the work."""

from __future__ import annotations

import abc
import functools
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qbench._measure import timing
from qbench.engine import Engine
from qbench.peers import llama_engines
from qbench.peers.interface import Unavailable
from qbench_kernels.codegen.threads import set_num_threads

QUERY = "how do I sort a list of names"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_MOST_TEXTS = 64  # in a batch
_THREAD_TOKENS, _MOST_TOKENS = 256, 4096  # in a batch: for each thread that works on it, and in all


class TextModel(NamedTuple):
    path: Path  # of the GGUF file
    checkpoint: str | None  # from which that was made
    tokenizer: str  # as JSON, for the `tokenizers` library. It cuts texts as qbench does
    pooling: str
    is_reranker: bool
    prompt: str = ""  # which goes before each text
    dense: tuple[np.ndarray, ...] = ()  # the matrices that follow the pooling


class Embedder(abc.ABC):
    @abc.abstractmethod
    def rows(self, texts: Sequence[str]) -> np.ndarray:
        """A vector for each text, or a reranker's score for it as an answer to QUERY."""

    def query_seconds(self) -> float:
        return timing.measure({"": lambda: self.rows([QUERY])}, rounds=15, calls=1, warmup=3)[""].median


class Qbench(Embedder):
    def __init__(self, model: TextModel, threads: int) -> None:
        set_num_threads(threads)
        warnings.filterwarnings("ignore", ".* had to be cut")
        self._engine, self._is_reranker = Engine(model.path), model.is_reranker

    def rows(self, texts: Sequence[str]) -> np.ndarray:
        return self._engine.score(QUERY, texts)[:, None] if self._is_reranker else self._engine.embed(texts)


class Peer(Embedder):
    """It runs batches of sorted texts: one by one on all threads, or with `in_streams` one on each thread."""

    _pads = True

    def __init__(self, model: TextModel, threads: int, in_streams: bool) -> None:
        from tokenizers import Tokenizer

        os.environ["RAYON_NUM_THREADS"] = str(threads)  # the tokenizer's
        self._model, self._tokenizer = model, Tokenizer.from_str(model.tokenizer)
        self._map: Any = ThreadPoolExecutor(threads).map if in_streams else map
        self._batch_threads, self._local = 1 if in_streams else threads, threading.local()
        self.batch_tokens = min(_THREAD_TOKENS * self._batch_threads, _MOST_TOKENS)

    def encode(self, texts: Sequence[str]) -> list[Any]:
        inputs = [(QUERY, text) if self._model.is_reranker else self._model.prompt + text for text in texts]
        return self._tokenizer.encode_batch_fast(inputs)

    def rows(self, texts: Sequence[str]) -> np.ndarray:
        encodings = self.encode(texts)
        order = sorted(range(len(texts)), key=lambda number: -len(encodings[number]))
        batches = self._batches([encodings[number] for number in order])
        return np.concatenate(list(self._map(self._run, batches)))[np.argsort(order)]

    def _batches(self, longest_first: list[Any]) -> Iterator[list[Any]]:
        """Each has at most `batch_tokens`, with its padding, or else one text."""
        batch, size = list[Any](), 0
        for each in longest_first:
            size += len(batch[0] if batch and self._pads else each)
            if batch and (size > self.batch_tokens or len(batch) == _MOST_TEXTS):
                yield batch
                batch, size = [], len(each)
            batch.append(each)
        yield batch

    @abc.abstractmethod
    def _run(self, batch: list[Any]) -> np.ndarray: ...


def padded(batch: list[Any]) -> dict[str, np.ndarray]:
    """By the names in INPUTS. The first text is the longest."""
    ids, mask, types = arrays = np.zeros((3, len(batch), len(batch[0])), np.int64)
    for row, each in enumerate(batch):
        ids[row, : len(each)], mask[row, : len(each)], types[row, : len(each)] = each.ids, 1, each.type_ids
    return dict(zip(INPUTS, arrays, strict=True))


class OnnxRuntime(Peer):
    def __init__(self, model: TextModel, threads: int, *, in_streams: bool, graph: Path) -> None:
        import onnxruntime

        super().__init__(model, threads, in_streams)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._batch_threads, 3
        # On the CPU, that fused operator takes several times as long as the two that it replaces.
        self._session = onnxruntime.InferenceSession(
            graph, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self._inputs = [each.name for each in self._session.get_inputs()]

    def _run(self, batch: list[Any]) -> np.ndarray:
        inputs = padded(batch)
        return self._session.run(None, {name: inputs[name] for name in self._inputs})[0]


class OpenVino(Peer):
    """What is not quantized has its default precision, which is bfloat16 where the CPU has that."""

    def __init__(self, model: TextModel, threads: int, *, in_streams: bool, graph: Path) -> None:
        import openvino

        super().__init__(model, threads, in_streams)
        options = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": threads // self._batch_threads}
        options["ENABLE_HYPER_THREADING"] = True  # or it would use fewer threads than the others
        self._compiled = openvino.Core().compile_model(graph, "CPU", options)
        self._inputs = [each.any_name for each in self._compiled.inputs]
        self.remark = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()

    def _run(self, batch: list[Any]) -> np.ndarray:
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        inputs = padded(batch)
        return self._local.request.infer({name: inputs[name] for name in self._inputs})[0]


class LlamaCpp(Peer):
    """Through its C interface, with texts end to end, of which none has more than `longest` tokens.

    Attention spans a whole batch, which makes it far slower without flash attention.
    """

    _pads = False

    def __init__(self, model: TextModel, threads: int, *, in_streams: bool, longest: int) -> None:
        import llama_cpp as api

        super().__init__(model, threads, in_streams)
        loaded, options = llama_engines.load(model.path), api.llama_context_default_params()
        room = max(longest, self.batch_tokens)
        options.n_threads = options.n_threads_batch = self._batch_threads
        options.n_ctx = options.n_batch = options.n_ubatch = room
        options.n_seq_max, options.kv_unified = _MOST_TEXTS, True
        options.embeddings, options.op_offload, options.flash_attn_type = (
            True,
            False,
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        )
        pooling = "rank" if model.is_reranker else model.pooling.removesuffix("token")
        options.pooling_type = getattr(api, f"LLAMA_POOLING_TYPE_{pooling.upper()}")
        self._api, self._room = api, room
        self._new_context = functools.partial(api.llama_init_from_model, loaded, options)
        self._width = 1 if model.is_reranker else api.llama_model_n_embd_out(loaded)

    def _run(self, batch: list[Any]) -> np.ndarray:
        api, own = self._api, self._local
        if not getattr(own, "context", None):
            own.context, own.batch = self._new_context(), api.llama_batch_init(self._room, 0, 1)
            if not own.context:
                raise Unavailable("cannot run this model")
        tokens, positions, counts, owners, wanted = (
            getattr(own.batch, name) for name in ("token", "pos", "n_seq_id", "seq_id", "logits")
        )
        at = 0
        for sequence, each in enumerate(batch):
            for position, token in enumerate(each.ids):
                tokens[at], positions[at], counts[at], wanted[at] = token, position, 1, True
                owners[at][0], at = sequence, at + 1
        own.batch.n_tokens = at
        api.llama_memory_clear(api.llama_get_memory(own.context), False)
        if status := api.llama_decode(own.context, own.batch):
            raise Unavailable(f"llama_decode gave the status {status}")
        rows = (api.llama_get_embeddings_seq(own.context, sequence) for sequence in range(len(batch)))
        return np.stack([np.ctypeslib.as_array(row, (self._width,)) for row in rows])

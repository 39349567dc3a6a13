"""Whole models in llama.cpp and in ik_llama.cpp.

Both are driven through their C interfaces, so that no wrapper's sampling or copies cost them anything.
"""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import time
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from qbench._decoding.batch import MOST_RUNNING
from qbench._decoding.runner import MOST_TOKENS
from qbench.peers.engine import SnapshotEngine
from qbench.peers.interface import Unavailable
from qbench.peers.serving import Answer, Request

IK_VARIABLE = "IK_LLAMA_LIB"
_BATCH_TOKENS = 2048  # in one call, which both cut into steps of 512, as llama-bench has it
_CONTEXT_STEP = 256  # to which both round the length of a sequence


class Piece(NamedTuple):
    """Some tokens of a sequence, in a batch."""

    sequence: int
    past: int
    tokens: Sequence[int]
    wants_output: bool = True  # of its last token


class _Llama(SnapshotEngine):
    _api: Any
    _width: int  # of a token's output
    _state_flags: tuple[int, ...] = ()

    def __init__(self, api: Any, model: int) -> None:
        super().__init__()
        self._api, self._model = api, model
        self._handle = self._batch = None
        self._sequences = self._length = 0

    def _options(self, tokens: int) -> Any:
        """The library's own, for calls of so many tokens."""
        raise NotImplementedError

    def _forget(self, sequence: int) -> None:
        raise NotImplementedError

    def _output(self, index: int) -> Any:
        return self._api.llama_get_logits_ith(self._handle, index)

    def _reserve(self, sequences: int, length: int) -> None:
        api = self._api
        if self._handle:
            api.llama_free(self._handle)
            api.llama_batch_free(self._batch)
        options = self._options(sequences * length)
        options.n_ctx, options.n_seq_max = sequences * (length + -length % _CONTEXT_STEP), sequences
        self._handle = api.llama_init_from_model(self._model, options)
        if not self._handle:
            raise Unavailable(f"has no room for {sequences} x {length:,} tokens")
        self._sequences, self._columns = sequences, max(1, options.n_batch // sequences)
        self._batch = api.llama_batch_init(sequences * self._columns, 0, 1)

    def run(self, ids: np.ndarray, steps: int) -> np.ndarray | None:
        for start in range(0, ids.shape[1], self._columns):
            outputs = self._step(ids[:, start : start + self._columns].tolist())
        for _ in range(steps - 1):
            outputs = self._step([[int(logits.argmax())] for logits in outputs])
        return np.stack(outputs) if steps == 1 else None

    def _step(self, rows: list[list[int]]) -> list[np.ndarray]:
        outputs = self._decode([Piece(sequence, self._length, row) for sequence, row in enumerate(rows)])
        self._length += len(rows[0])
        return outputs

    def reserve_for(self, requests: Sequence[Request]) -> None:
        longest = max(len(prompt) + new_tokens for prompt, new_tokens in requests)
        self._reserve(min(MOST_RUNNING, len(requests)), longest)

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        (logits,) = self._decode([Piece(0, 0, prompt)])
        self._forget(0)
        return logits.copy()

    def serve(self, requests: Sequence[Request]) -> list[Answer]:
        """Continuous batching: a token of each answer, and then prompts until the step is full.

        A split cache cuts a step wherever a slot is idle. So the longest answers take the first slots.
        """
        start, texts, waits = (
            time.perf_counter(),
            [list(each.prompt) for each in requests],
            dict[int, float](),
        )
        waiting = sorted(range(len(requests)), key=lambda number: requests[number].new_tokens)
        running: dict[int, int] = {}  # each slot's request
        read = [0] * len(requests)
        while waiting or running:
            for slot in range(self._sequences):
                if waiting and slot not in running:
                    running[slot] = waiting.pop()
            pieces, room = [], MOST_TOKENS
            for slot, number in running.items():  # the oldest first
                if tokens := texts[number][read[number] :][:room]:
                    is_last = read[number] + len(tokens) == len(texts[number])
                    pieces.append(Piece(slot, read[number], tokens, is_last))
                    read[number], room = read[number] + len(tokens), room - len(tokens)
            pieces.sort()
            for piece, logits in zip(
                (each for each in pieces if each.wants_output), self._decode(pieces), strict=True
            ):
                number = running[piece.sequence]
                texts[number].append(int(logits.argmax()))
                waits.setdefault(number, time.perf_counter() - start)
                if len(texts[number]) == len(requests[number].prompt) + requests[number].new_tokens:
                    self._forget(piece.sequence)
                    del running[piece.sequence]
        return [Answer(texts[n][len(each.prompt) :], waits[n]) for n, each in enumerate(requests)]

    def _decode(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        batch: Any = self._batch
        tokens, positions, counts, owners, wanted = (
            getattr(batch, name) for name in ("token", "pos", "n_seq_id", "seq_id", "logits")
        )
        at, ends = 0, []
        for sequence, past, own, wants_output in pieces:
            for position, token in enumerate(own, past):
                tokens[at], positions[at], counts[at], wanted[at] = token, position, 1, False
                owners[at][0], at = sequence, at + 1
            if wants_output:
                wanted[at - 1] = True
                ends.append(at - 1)
        batch.n_tokens = at
        if status := self._api.llama_decode(self._handle, batch):
            raise Unavailable(f"llama_decode gave the status {status}")
        return [np.ctypeslib.as_array(self._output(end), (self._width,)) for end in ends]

    def _save(self, file: BinaryIO) -> None:
        api, flags = self._api, self._state_flags
        np.save(file, self._length)
        for sequence in range(self._sequences):
            data = np.empty(api.llama_state_seq_get_size(self._handle, sequence, *flags), np.uint8)
            size = api.llama_state_seq_get_data(self._handle, _pointer(data), len(data), sequence, *flags)
            np.save(file, data[:size])

    def _restore(self, file: BinaryIO) -> None:
        api, flags, self._length = self._api, self._state_flags, int(np.load(file))
        for sequence in range(self._sequences):
            data = np.load(file)
            if not api.llama_state_seq_set_data(self._handle, _pointer(data), len(data), sequence, *flags):
                raise Unavailable("cannot restore its cache")


def _pointer(data: np.ndarray) -> Any:
    return data.ctypes.data_as(POINTER(c_uint8))


def load(path: Path) -> int:
    """Into llama.cpp's own memory, which gets huge pages where a mapped file would not."""
    import llama_cpp as api

    loading = api.llama_model_default_params()
    loading.n_gpu_layers, loading.load_mode = 0, api.LLAMA_LOAD_MODE_NONE
    return _loaded(api, path, loading)


def _loaded(api: Any, path: Path, loading: Any) -> int:
    api.llama_backend_init()
    if not (model := api.llama_model_load_from_file(os.fsencode(path), loading)):
        raise Unavailable("cannot load this file")
    return model


class LlamaCpp(_Llama):
    """It repacks its weights by default."""

    def __init__(
        self, path: Path, threads: int, *, flash_attention: bool, is_embedder: bool, is_unified: bool = False
    ) -> None:
        import llama_cpp as api

        super().__init__(api, load(path))
        self._threads, self._flash_attention, self._is_embedder = threads, flash_attention, is_embedder
        self._is_unified = is_unified  # one cache for all sequences, in place of one each
        vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._width = api.llama_model_n_embd(self._model) if is_embedder else vocabulary

    def _options(self, tokens: int) -> Any:
        api, options = self._api, self._api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = self._threads
        options.n_batch, options.swa_full, options.op_offload = _BATCH_TOKENS, False, False
        options.kv_unified = self._is_unified
        options.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if self._flash_attention else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        if self._is_embedder:  # whose tokens all see each other, in one step
            options.n_batch = options.n_ubatch = tokens
            options.embeddings, options.pooling_type = True, api.LLAMA_POOLING_TYPE_NONE
        return options

    def _output(self, index: int) -> Any:
        if self._is_embedder:
            return self._api.llama_get_embeddings_ith(self._handle, index)
        return super()._output(index)

    def _forget(self, sequence: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._handle), sequence, -1, -1)

    def _clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._handle), False)
        self._length = 0


def _structure(*fields: tuple[str, Any]) -> type[ctypes.Structure]:
    """The first fields of one that is passed by value, and so in memory, with room for the rest."""
    return type("Structure", (ctypes.Structure,), {"_fields_": (*fields, ("rest", c_void_p * 64))})


# As of ik_llama.cpp's commit 8337e4c.
_IkLoading = _structure(
    ("first", c_uint8 * 168),
    *((name, c_bool) for name in ("vocab_only", "use_mmap", "use_mlock", "check_tensors", "repack_tensors")),
    ("flags", c_bool * 11),
)
_IkOptions = _structure(
    *((name, c_uint32) for name in ("seed", "n_ctx", "n_batch", "n_ubatch", "n_seq_max")),
    *((name, c_uint32) for name in ("n_threads", "n_threads_batch", "next")),
)
_IkBatch = _structure(
    ("n_tokens", c_int32),
    ("token", POINTER(c_int32)),
    ("embd", c_void_p),
    ("pos", POINTER(c_int32)),
    ("n_seq_id", POINTER(c_int32)),
    ("seq_id", POINTER(POINTER(c_int32))),
    ("logits", POINTER(c_int8)),
)
# name: (result, *arguments)
_IK_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_batch_free": (None, _IkBatch),
    "llama_batch_init": (_IkBatch, c_int32, c_int32, c_int32),
    "llama_context_default_params": (_IkOptions,),
    "llama_decode": (c_int32, c_void_p, _IkBatch),
    "llama_free": (None, c_void_p),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_init_from_model": (c_void_p, c_void_p, _IkOptions),
    "llama_kv_cache_clear": (None, c_void_p),
    "llama_kv_cache_defrag": (None, c_void_p),
    "llama_kv_cache_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_model_default_params": (_IkLoading,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _IkLoading),
    "llama_n_vocab": (c_int32, c_void_p),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int32, c_uint32),
    "llama_state_seq_set_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
}


class IkLlama(_Llama):
    """With flash attention, which is its default."""

    _state_flags = (0,)

    def __init__(self, path: Path, threads: int, *, library: Path, repack: bool) -> None:
        try:
            api = ctypes.CDLL(str(library))
            for name, (result, *arguments) in _IK_SIGNATURES.items():
                getattr(api, name).restype, getattr(api, name).argtypes = result, arguments
        except (OSError, AttributeError) as error:
            raise Unavailable(f"needs its libllama.so, or a program that is linked to it: {error}") from None
        loading, options = api.llama_model_default_params(), api.llama_context_default_params()
        flags = loading.vocab_only, loading.use_mmap, loading.use_mlock, loading.check_tensors
        if (*flags, options.seed, options.n_ubatch, options.n_seq_max) != (0, 1, 0, 0, 2**32 - 1, 512, 1):
            raise Unavailable("this build has other parameters than commit 8337e4c")
        loading.repack_tensors, loading.use_mmap = repack, False
        super().__init__(api, _loaded(api, path, loading))
        self._threads, self._width = threads, api.llama_n_vocab(self._model)

    def _options(self, tokens: int) -> Any:
        options = self._api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = self._threads
        options.n_batch = _BATCH_TOKENS
        return options

    def _forget(self, sequence: int) -> None:
        self._api.llama_kv_cache_seq_rm(self._handle, sequence, -1, -1)
        # It looks for the cache's end at only some cells, so holes would hide the last keys from attention.
        self._api.llama_kv_cache_defrag(self._handle)

    def _clear(self) -> None:
        self._api.llama_kv_cache_clear(self._handle)
        self._length = 0


def ik_library(named: Path | None) -> Path:
    """The file itself, or for a program such as llama-bench, the libllama that it is linked to."""
    if not (name := named or os.environ.get(IK_VARIABLE)):
        raise Unavailable(f"no library named (--ik-lib or {IK_VARIABLE})")
    if not (path := Path(name)).is_file():
        raise Unavailable(f"there is no file {name}")
    if path.name.startswith("lib"):
        return path.resolve()
    try:
        linked = subprocess.run(["ldd", path.resolve()], capture_output=True, check=False).stdout
    except OSError:
        raise Unavailable(f"name the libllama of {name}, since there is no ldd to find it") from None
    if not (found := re.search(rb"libllama\.so\S* => (.+) \(0x", linked)):
        raise Unavailable(f"found no libllama.so for {name}; build with -DBUILD_SHARED_LIBS=ON")
    return Path(os.fsdecode(found[1]))

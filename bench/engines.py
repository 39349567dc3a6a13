"""The engines that bench/generation.py compares. Each runs in a process of its own, and times itself.

Both peers are driven through their C interfaces, so that no wrapper's sampling or copies cost them anything.
"""

from __future__ import annotations

import ctypes as C
import os
import sys
import time
from typing import Any

import numpy as np

_BATCH = 2048


class Engine:
    """`prompt` starts a new text. `generate` goes on greedily from its end, once for each prompt."""

    def prompt(self, ids: list[int]) -> np.ndarray:
        """The last token's logits."""
        raise NotImplementedError

    def generate(self, count: int) -> None:
        raise NotImplementedError

    def time(self, method: str, argument: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = getattr(self, method)(argument)
        return time.perf_counter() - start, result


class Qbench(Engine):
    """Through `generate` alone. `checkout` is another copy of qbench, to import in place of this one."""

    def __init__(self, path: str, threads: int, context: int, checkout: str = "", **options: Any) -> None:
        sys.path[:0] = [checkout] * bool(checkout)
        import torch

        import qbench

        qbench.set_num_threads(threads)
        torch.set_num_threads(threads)
        self.tensor, self.model = torch.tensor, qbench.nn.load_gguf(path, **options)

    def prompt(self, ids: list[int]) -> np.ndarray:
        self.last = self._generate(self.tensor([ids]), 1, return_dict_in_generate=True, output_logits=True)
        return self.last.logits[0][0].numpy()

    def generate(self, count: int) -> None:
        name, cache = next(item for item in self.last.items() if hasattr(item[1], "crop"))
        self._generate(self.last.sequences, count, **{name: cache})

    def _generate(self, ids: Any, count: int, **options: Any) -> Any:
        mask = ids.new_ones(ids.shape)
        return self.model.generate(
            ids, attention_mask=mask, max_new_tokens=count, eos_token_id=None, **options
        )


class _Llama(Engine):
    def decode(self, ids: list[int], position: int) -> np.ndarray:
        """Forget everything from `position` on, and put these tokens there."""
        raise NotImplementedError

    def prompt(self, ids: list[int]) -> np.ndarray:
        for start in range(0, len(ids), _BATCH):
            logits = self.decode(ids[start : start + _BATCH], start)
        self.length, self.next = len(ids), int(logits.argmax())
        return logits.copy()

    def generate(self, count: int) -> None:
        token = self.next
        for step in range(count):
            token = int(self.decode([token], self.length + step).argmax())


class LlamaCpp(_Llama):
    def __init__(self, path: str, threads: int, context: int, flash_attn: bool) -> None:
        import llama_cpp

        options = {
            "n_threads": threads,
            "n_threads_batch": threads,
            "n_batch": _BATCH,
            "flash_attn": flash_attn,
        }
        self.api, self.model = llama_cpp, llama_cpp.Llama(path, n_ctx=context, verbose=False, **options)

    def decode(self, ids: list[int], position: int) -> np.ndarray:
        api, context, tokens = self.api, self.model.ctx, (C.c_int32 * len(ids))(*ids)
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, position, -1)
        if api.llama_decode(context, api.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self.model.n_vocab(),))


class _Opaque(C.Structure):
    """Stands for any structure that is passed by value in memory, and is no larger."""

    _fields_ = (("bytes", C.c_uint8 * 512),)


class IkLlama(_Llama):
    """With flash attention, which is its default. The offsets are those of commit 8337e4c."""

    _REPACK_AT, _CONTEXT_AT, _THREADS_AT = 172, 4, 20

    def __init__(self, path: str, threads: int, context: int, library: str, repack: bool) -> None:
        for stream in (1, 2):  # it has no quiet mode
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        api = self.api = C.CDLL(library)
        for name in ("model_default_params", "context_default_params", "batch_get_one"):
            getattr(api, f"llama_{name}").restype = _Opaque
        api.llama_model_load_from_file.restype = api.llama_init_from_model.restype = C.c_void_p
        api.llama_get_logits_ith.restype = C.POINTER(C.c_float)
        api.llama_backend_init()
        loading, running = api.llama_model_default_params(), api.llama_context_default_params()
        if bytes(loading.bytes[self._REPACK_AT - 4 : self._REPACK_AT]) != b"\0\1\0\0":
            raise RuntimeError("this build of ik_llama.cpp has other parameters than commit 8337e4c")
        loading.bytes[self._REPACK_AT] = repack
        for at, value in {
            self._CONTEXT_AT: context,
            self._THREADS_AT: threads,
            self._THREADS_AT + 4: threads,
        }.items():
            C.c_uint32.from_buffer(running, at).value = value
        model = C.c_void_p(api.llama_model_load_from_file(os.fsencode(path), loading))
        self.context = C.c_void_p(api.llama_init_from_model(model, running))
        self.vocabulary = api.llama_n_vocab(model)

    def decode(self, ids: list[int], position: int) -> np.ndarray:
        api, tokens = self.api, (C.c_int32 * len(ids))(*ids)
        api.llama_kv_cache_seq_rm(self.context, 0, position, -1)
        if api.llama_decode(self.context, api.llama_batch_get_one(tokens, len(ids), position, 0)):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), (self.vocabulary,))


class Limits(Engine):
    """The roofline's probes, which take their turn among the engines."""

    def __init__(self, threads: int) -> None:
        import qbench
        from qbench_kernels.cpu import peaks

        qbench.set_num_threads(threads)
        self.probes = {
            "read": peaks.read_probe(1 << 30),
            "int8": peaks.int8_probe(),
            "float": peaks.float_probe(),
        }

    def rates(self, seconds: float) -> dict[str, float]:
        """Bytes or operations a second."""
        found = {}
        for name, probe in self.probes.items():
            start, runs = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds:
                probe.run()
                runs += 1
            found[name] = runs * probe.work / elapsed
        return found

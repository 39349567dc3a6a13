"""The model behind `qbench generate`. A GGUF file on the CPU runs on an `Engine`, and so needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qbench._backends import checked_device
from qbench._hub import gguf_behind
from qbench.engine import Engine
from qbench_kernels.codegen.threads import set_num_threads

if TYPE_CHECKING:
    from qbench._evaluate.generating import TransformersWriter


class EngineWriter:
    """With the methods of `TransformersWriter`."""

    def __init__(self, path: Path, precision: str, draft: str | None, adapter: str | None) -> None:
        draft = None if draft == "none" else draft or "lookup"
        self._engine = Engine(path, precision=precision, draft=draft, adapter=adapter)
        self.context, self.encode = self._engine.context, self._engine._encode

    def write(
        self,
        ids: list[int],
        put: Callable[[str], None],
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
    ) -> tuple[int, int]:
        pieces = self._engine.stream(
            ids, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed
        )
        try:
            while True:
                put(next(pieces))
        except StopIteration as end:
            return len(end.value.tokens), end.value.cached_tokens

    def close(self) -> None:
        pass


def open_writer(
    source: str,
    precision: str,
    device: str,
    threads: int | None,
    *,
    is_sharded: bool,
    draft: str | None,
    adapter: str | None,
) -> EngineWriter | TransformersWriter:
    if checked_device(device) == "cpu" and not is_sharded and (path := gguf_behind(source)):
        if threads:
            set_num_threads(threads)
        return EngineWriter(path, precision, draft, adapter)
    if adapter or draft not in (None, "none"):
        raise ValueError(
            f"--{'adapter' if adapter else 'draft'} needs a GGUF file on the CPU, without torchrun"
        )
    from qbench._evaluate import generating, models

    models.use_threads(threads)
    return generating.TransformersWriter(source, precision, device, is_sharded=is_sharded)

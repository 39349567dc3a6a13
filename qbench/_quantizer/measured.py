"""What `--size` and `--calibrate` learn by running the model on a text."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from qbench._families.mixes import Mix
from qbench._quantizer.budget import Budget
from qbench._quantizer.calibrated import calibrate
from qbench._quantizer.costs import measure_costs
from qbench._quantizer.pipeline import Step
from qbench._quantizer.resuming import Arrays, ResumeCache
from qbench._quantizer.source import Source
from qbench._quantizer.text import calibration_windows

_CONTEXT = 512
_GRADIENT_TOKENS = 4096


class Measurements:
    """Each result is kept in `folder`, with a digest of all that it depends on."""

    def __init__(
        self,
        source: Source,
        folder: Path,
        text: Path | None,
        tokens: int,
        seed: int,
        show: Callable[[str], object],
    ) -> None:
        self._source, self._seed, self._show = source, seed, show
        stats = [(file.resolve(), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in source.files]
        cache = ResumeCache(folder).keyed_by(sorted(stats), source.metadata.get("tokenizer.ggml.pre"), seed)
        windows = functools.partial(
            calibration_windows, source, text, tokens=tokens, context=_CONTEXT, seed=seed, folder=folder
        )
        if text:
            self.windows = windows(progress=show)
        else:
            sampled = cache.keyed_by(tokens).get_or_compute(
                "text", lambda: {"ids": windows(progress=show).numpy()}
            )
            self.windows = torch.from_numpy(sampled["ids"])
        self._cache = cache.keyed_by(self.windows.shape, _digest(self.windows.numpy()))

    def spend(self, budget: Budget) -> Mix:
        """Steps without an importance get one, since the costs are those of rounding with it."""

        def measured() -> Arrays:
            every = -(-self.windows.numel() // _GRADIENT_TOKENS)
            costs, importance = measure_costs(
                self._source, budget, self.windows[::every], seed=self._seed, progress=self._show
            )
            return costs | {f"importance of {name}": values for name, values in importance.items()}

        types = {name: [kind.name for kind in kinds] for name, kinds in budget.types.items()}
        given = [_digest(step.importance) for step in budget.free.values()]
        found = self._cache.keyed_by(types, given).get_or_compute("costs", measured)
        for name, step in budget.free.items():
            step.importance = found.get(f"importance of {name}", step.importance)
        return budget.spend(found)

    def calibrate(self, steps: Sequence[Step]) -> dict[str, list[str]]:
        cache = self._cache.keyed_by([(step.type.name, _digest(step.importance)) for step in steps])
        return calibrate(self._source, steps, self.windows, cache, self._show)


def _digest(values: np.ndarray | None) -> bytes | None:
    return None if values is None else hashlib.sha256(values.tobytes()).digest()

"""The matmul as a client of the tuner. A backend says what its configs are, and how to try one."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Any

from qbench.tune import Tuner, Winner, _cache, _key, _tuner
from qbench.tune._key import Shape

# Sentinel: use the default for the actual shape, which may not be the default for its bucket's largest.
DEFAULT = "default"


class MatmulClient(abc.ABC):
    """A problem is a frozen dataclass with `rows`, `cols`, `tokens` and `block_size`."""

    most_tokens: int  # larger batches share this one's winner

    def __init__(self) -> None:
        self._contenders = functools.lru_cache(maxsize=256)(self._list_contenders)
        self._tuner = functools.lru_cache(maxsize=256)(self._new_tuner)

    @abc.abstractmethod
    def default(self, problem: Any) -> Any: ...

    @abc.abstractmethod
    def rivals(self, problem: Any) -> dict[str, Any]:
        """The configs that race against the default, by the names under which winners are stored."""

    @abc.abstractmethod
    def trial(self, problem: Any) -> tuple[Any, ...]:
        """A made-up matmul, then the further arguments of its `run(config)` and `reference()`."""

    @abc.abstractmethod
    def tuner_options(self, problem: Any) -> dict[str, Any]:
        """The operation, the rest of the key, the checksum and the tolerance."""

    def config_for(self, problem: Any, *, may_tune: bool = True) -> Any:
        """The cached winner, else a new one if tuning is enabled, else the default."""
        if may_tune and _tuner.is_enabled():
            return self.config_of(problem, self.tune(problem))
        return self.config_of(problem, None if _cache.is_empty() else self.lookup(problem))

    def config_of(self, problem: Any, winner: Winner | None) -> Any:
        return (winner and self._contenders(self.largest(problem))[winner.name]) or self.default(problem)

    def lookup(self, problem: Any) -> Winner | None:
        return self._tuner(self.largest(problem)).lookup(self._shape(problem))

    def tune(self, problem: Any, *, force: bool = False) -> Winner:
        return self._tuner(self.largest(problem)).tune(self._shape(problem), force=force)

    def largest(self, problem: Any) -> Any:
        """It stands for its bucket, so that every shape there knows the same candidates."""
        return _resized(problem, _key.largest(self._shape(problem)))

    def _shape(self, problem: Any) -> Shape:
        return problem.rows, problem.cols, min(problem.tokens, self.most_tokens)

    def _list_contenders(self, largest: Any) -> dict[str, Any]:
        return {DEFAULT: None} | self.rivals(largest)

    def _new_tuner(self, largest: Any) -> Tuner:
        def run(config: Any, trial: Any, *more: Any) -> Any:
            return trial.run(config, *more)

        return Tuner(
            candidates={
                name: functools.partial(run, config) for name, config in self._contenders(largest).items()
            },
            inputs=lambda shape: self.trial(_resized(largest, shape)),
            reference=lambda trial, *more: trial.reference(*more),
            **self.tuner_options(largest),
        )


def _resized(problem: Any, shape: Shape) -> Any:
    rows, cols, tokens = shape
    return dataclasses.replace(problem, rows=rows, cols=cols + -cols % problem.block_size, tokens=tokens)

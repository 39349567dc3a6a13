"""`Tuner`, and the switch that lets a call stop to tune."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from qbench.tune import _cache, _checksum, _key
from qbench.tune._cache import Winner, log
from qbench.tune._errors import TuningError
from qbench.tune._key import Key, Shape
from qbench_kernels.codegen.threads import get_num_threads
from qbench_kernels.locks import lock_of

Candidate = Callable[..., Any]

_open_blocks: list[None] = []  # one for each `with enabled():`; a list, since threads may overlap


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Within this block, in every thread, a call that has no cached winner stops to tune."""
    _open_blocks.append(None)
    _cache.forget_choices()
    try:
        yield
    finally:
        _open_blocks.pop()


def is_enabled() -> bool:
    return bool(_open_blocks) or _asked() in ("1", "true", "yes", "on")


def is_turned_off() -> bool:
    """Whether even the probe of the machine is unwanted."""
    return _asked() in ("0", "false", "no", "off")


def _asked() -> str:
    return os.environ.get("QBENCH_TUNE", "").strip().lower()


class Tuner:
    """Finds the fastest of some functions that do the same job, once for each bucket of shapes.

    The first of `candidates` is the default. `inputs(shape)` makes a tuple of arguments to try them on.
    A candidate's result (or its arguments afterwards, if it returns None) must match that of `reference`,
    by default the first candidate, within `tolerance` times the largest magnitude there.

    `device` (by default this CPU), `layout` and `threads` (by default qbench's count) complete the key.
    `checksum` replaces the one taken of the candidates' code. Each is timed for about `seconds` on `clock`,
    and `sync`, if given, waits for a device before each reading.
    """

    def __init__(
        self,
        operation: str,
        candidates: Mapping[str, Candidate] | Iterable[Candidate],
        inputs: Callable[[Shape], tuple],
        *,
        reference: Candidate | None = None,
        tolerance: float = 0.0,
        device: str | None = None,
        layout: str = "",
        threads: int | None = None,
        checksum: str | None = None,
        seconds: float = 0.2,
        clock: Callable[[], float] = time.perf_counter,
        sync: Callable[[], object] | None = None,
    ) -> None:
        texts = {"operation": operation, "device": device or "", "layout": layout, "checksum": checksum or ""}
        for label, text in texts.items():
            if not isinstance(text, str):
                raise TypeError(f"{label} must be a string, not {type(text).__name__}")
        self._candidates = _by_name(operation, candidates)
        self._default = next(iter(self._candidates.values()))
        functions = {"inputs": inputs, "reference": reference or clock, "clock": clock, "sync": sync or clock}
        for label, function in functions.items():
            if not callable(function):
                raise TypeError(f"{label} must be a function, not {type(function).__name__}")
        if not (0 <= tolerance < math.inf and 0 < seconds < math.inf):
            raise ValueError(
                f"tolerance must be 0 or more and seconds above 0, not {tolerance} and {seconds}"
            )
        if threads is not None and (not isinstance(threads, int) or threads < 0):
            raise ValueError(f"threads must be a count, not {threads!r}")
        self._operation, self._device, self._layout, self._threads = operation, device, layout, threads
        self._inputs, self._reference, self._tolerance = inputs, reference or self._default, tolerance
        self._seconds, self._clock, self._sync = seconds, clock, sync
        self._checksum = checksum or _checksum.checksum((self._candidates, reference, tolerance))
        self._chosen: dict[tuple[Shape, int], tuple[int, Candidate]] = {}

    def choose(self, shape: int | Iterable[int]) -> Candidate:
        """The function to call: the cached winner, else a new one if tuning is enabled, else the default."""
        sizes, generation = _key.checked_shape(shape), _cache.generation
        case = (_key.largest(sizes), get_num_threads())
        chosen = self._chosen.get(case)
        if chosen is None or chosen[0] != generation:
            winner = self.tune(sizes) if is_enabled() else self.lookup(sizes)
            chosen = generation, self._candidates[winner.name] if winner else self._default
            self._chosen[case] = chosen
        return chosen[1]

    def lookup(self, shape: int | Iterable[int]) -> Winner | None:
        """The cached winner for this shape's bucket, if it won among these candidates. Nothing is run."""
        return self._if_current(_cache.find(self._key(_key.checked_shape(shape))))

    def tune(self, shape: int | Iterable[int], *, force: bool = False) -> Winner:
        """The cached winner, or if there is none (or with `force`) the winner of a race at this shape."""
        sizes = _key.checked_shape(shape)
        if not force and (winner := self.lookup(sizes)):
            return winner
        key = self._key(sizes)
        with lock_of(Tuner):  # two races at once would disturb each other's timings
            # Another thread or process may have tuned this key since.
            if force or not (winner := self._if_current(_cache.find(key, reread=True))):
                winner = self._race(key, sizes)
                _cache.save(winner)
        return winner

    def _key(self, shape: Shape) -> Key:
        threads = get_num_threads() if self._threads is None else self._threads
        device = self._device or _key.this_cpu()
        return Key(device, self._operation, self._layout, threads, _key.largest(shape))

    def _if_current(self, winner: Winner | None) -> Winner | None:
        return (
            winner
            if winner and winner.checksum == self._checksum and winner.name in self._candidates
            else None
        )

    def _read_clock(self) -> float:
        if self._sync:
            self._sync()
        return self._clock()

    def _race(self, key: Key, shape: Shape) -> Winner:
        from qbench.tune._race import Race

        race = Race(
            self._candidates, self._inputs, self._reference, self._tolerance, self._seconds, self._read_clock
        )
        result = race.run(shape)
        if result is None:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in race.skipped.items())
            raise TuningError(f"every candidate failed for {key}{reasons}")
        for name, reason in race.skipped.items():
            log.warning("%s: skipped %s, %s", key, name, reason)
        name, seconds = result
        log.info("%s: %s wins, with %.3g ms", key, name, seconds[name] * 1e3)
        return Winner(*key, self._checksum, name, seconds, race.skipped)


def _by_name(
    operation: str, candidates: Mapping[str, Candidate] | Iterable[Candidate]
) -> dict[str, Candidate]:
    if isinstance(candidates, Mapping):
        pairs = list(candidates.items())
    elif isinstance(candidates, Iterable):
        pairs = [
            (getattr(function, "__name__", type(function).__name__), function) for function in candidates
        ]
    else:
        raise TypeError(f"candidates must be a dict or a list of functions, not {type(candidates).__name__}")
    if not pairs:
        raise TuningError(f"there are no candidates to tune for {operation!r}")
    for name, function in pairs:
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"a candidate is a function with a string for its name, unlike {name!r}: {function!r}"
            )
    named = dict(pairs)
    if len(named) < len(pairs):
        raise ValueError("some candidates have the same name; pass a dict that names each")
    return named

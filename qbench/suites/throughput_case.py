"""One test of one model, as each engine runs it in its own process."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from qbench._measure import comparison
from qbench._measure.comparison import Mismatch
from qbench._memory import available_memory
from qbench.bench.definition import Skip
from qbench.bench.lineup import Kept, Variant
from qbench.peers import worker
from qbench.peers.engine import Failure, Outcome
from qbench.peers.interface import Unavailable
from qbench.suites.model_work import Model

_TOLERANCE = 0.2  # NMSE of the logits: each engine rounds its activations, OpenVINO by up to 0.1
_TEXTS_WITH_EXPERTS = 3  # of which one must agree, since rounding may send a token to another expert
_CHECKED_TOKENS = 8  # a text's very first token has huge activations, which the peers round badly
_CORE_CACHE_BYTES = 2 << 20  # so much may stay in a core's own cache, which no probe measures


@dataclass(frozen=True)
class Setting:
    """One way to run an engine."""

    engine: str  # its module in qbench.peers, and its class
    name: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    in_floats: bool = False
    is_peer: bool = True
    copies: int = 1  # the memory that it needs, in sizes of the file


class Process:
    """A setting's worker. A failure to load is kept too, since it would come again in every case."""

    def __init__(
        self, setting: Setting, nbytes: float, arguments: Sequence[Any], stack: contextlib.ExitStack
    ) -> None:
        self._worker: worker.Worker | Exception
        self.remark = ""
        try:
            _check_room("the model", nbytes)
            self._worker = stack.enter_context(contextlib.closing(worker.Worker(huge_pages=setting.is_peer)))
            engine = f"qbench.peers.{setting.engine}"
            self.remark = self._worker.call("load", engine, *arguments, **setting.options)
        except (Unavailable, Failure) as error:
            self._worker = error

    @classmethod
    def of(cls, kept: Kept, key: Hashable, setting: Setting, model: Model, threads: int) -> Process:
        nbytes = setting.copies * model.file_bytes + 4 * model.parameters * setting.in_floats
        return kept(key, functools.partial(cls, setting, nbytes, (model.path.absolute(), threads)))

    def call(self, method: str, *arguments: Any) -> Any:
        with skipping():
            if isinstance(self._worker, Exception):
                raise self._worker
            return self._worker.call(method, *arguments)

    def perform(self, method: str, *arguments: Any) -> Outcome:
        return self.call("perform", method, *arguments)


class Reference:
    """The first engine's logits, which are ours unless that has failed."""

    def __init__(self) -> None:
        self._first: tuple[str, np.ndarray] | None = None

    def compared(self, name: str, outputs: np.ndarray) -> float:
        """The least NMSE among the texts."""
        if not np.isfinite(outputs).all():
            raise Mismatch("its logits are NaN or infinite")
        # Softmax ignores what all logits have in common, which would hide their differences here.
        found = outputs - outputs.mean(-1, keepdims=True, dtype=np.float64)
        first, wanted = self._first = self._first or (name, found)
        error = min(comparison.check({"": a}, {"": b}, math.inf) for a, b in zip(found, wanted, strict=True))
        if error > _TOLERANCE:
            raise Mismatch(f"other logits than {first}: an NMSE of {error:.1e}, above {_TOLERANCE}")
        return error


@dataclass
class Case:
    model: Model
    threads: int
    sequences: int
    depth: int
    tokens: int  # in each sequence
    _: KW_ONLY
    is_prompt: bool
    room: int  # for the longest test at this depth, so that they all share one context

    def __post_init__(self) -> None:
        self.length, self.steps = (self.tokens, 1) if self.is_prompt else (1, self.tokens)
        self._reference = Reference()

    def variants(self, name: str, settings: Callable[[], Sequence[Setting]], kept: Kept) -> list[Variant]:
        self.skip_if_impossible()
        with skipping():
            return [self._variant(name, setting, kept) for setting in settings()]

    def skip_if_impossible(self) -> None:
        model, end = self.model, self.depth + self.tokens
        if not model.generates and (self.depth or not self.is_prompt):
            raise Skip("an embedder has no cache, and generates nothing")
        if end > model.context:
            raise Skip(f"{end:,} tokens are past the model's context length of {model.context:,}")
        with skipping():
            _check_room("the cache", model.cache_bytes(self.sequences, end))

    def _variant(self, name: str, setting: Setting, kept: Kept) -> Variant:
        process = Process.of(kept, (name, setting.name), setting, self.model, self.threads)
        counters: dict[str, float] = {}

        def check() -> float:
            context, *texts = self.ids(min(self.tokens, _CHECKED_TOKENS))
            outputs, counters["peak_bytes"] = process.call(
                "examine", context, self.room, texts, self.length, self.steps
            )
            return self._reference.compared(name, np.stack(outputs))

        timed = self.timed(functools.partial(process.call, "seconds"), in_floats=setting.in_floats)
        return replace(timed, check=check, layout=setting.name, counters=counters)

    def timed(self, seconds: Callable[[], float], *, in_floats: bool = False) -> Variant:
        """With this test's work. `seconds` runs it once."""
        work = self.model.work(self.sequences, self.depth, self.length, self.steps, in_floats=in_floats)
        return Variant(
            seconds,
            times_itself=True,
            work={"tokens": self.sequences * self.tokens},
            nbytes=work.nbytes,
            operations=work.operations,
            float_operations=work.float_operations,
            is_cold=work.nbytes / self.steps > self.threads * _CORE_CACHE_BYTES,
            working_set=work.nbytes / self.steps,
            arithmetic="int8" if work.operations > work.float_operations else "float32",
        )

    def ids(self, least: int = 1) -> list[np.ndarray]:
        """The context, and then each text. They are drawn by position, so all tests have the same context."""
        texts = _TEXTS_WITH_EXPERTS if self.model.has_experts else 1
        length = max(self.length, least)
        shape = self.depth + texts * length, self.sequences
        ids = np.random.default_rng(0).integers(self.model.vocabulary, size=shape).T
        return [each.copy() for each in np.hsplit(ids, range(self.depth, shape[0], length))]


def _check_room(what: str, nbytes: float) -> None:
    if nbytes > (free := available_memory()):
        raise Unavailable(f"{what} takes {nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


@contextlib.contextmanager
def skipping() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise Skip(str(error)) from None

"""From definitions to entries of a record: make a case, check its implementations, time them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench._backends import missing_device
from qbench._measure import comparison, machine, timing
from qbench.bench import conditions, grid, inputs, memory, roofline, stability
from qbench.bench.definition import Benchmark, Case, Instance, OwnTiming, Skip
from qbench.bench.record import Entry
from qbench.bench.suggest import unknown
from qbench_kernels.codegen.threads import get_num_threads

_MIN_SAMPLES = 10
_MAX_CALLERS = 256
_PATIENCE = 10  # times `seconds`, and once more for each case
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Settings:
    iterations: int | None = None  # timed calls of each implementation; None fills `seconds`
    seconds: float = 1.0
    warmup: int = 1
    repetitions: int = 1  # passes over all cases, whose samples are pooled
    threads: int | None = None
    cold: bool = False
    callers: int = 1
    memory: bool = False
    cuda_graph: bool = False
    only: Sequence[str] = ()  # the implementations to time
    roofline: bool = False
    clock: timing.Clock = time.perf_counter

    def __post_init__(self) -> None:
        least = {"iterations": 1, "warmup": 0, "repetitions": 1, "threads": 1, "callers": 1}
        for name, limit in least.items():
            if (value := getattr(self, name)) is not None and value < limit:
                raise ValueError(f"{name} must be at least {limit}, not {value}")
        if not 0 < self.seconds < float("inf"):
            raise ValueError(f"seconds must be a positive number, not {self.seconds}")
        if self.callers > _MAX_CALLERS:
            raise ValueError(f"callers must be at most {_MAX_CALLERS}, not {self.callers}")
        if self.cold and self.callers > 1:
            raise ValueError("cold caches and several callers exclude each other: they would share a cache")
        if self.cuda_graph and (self.cold or self.callers > 1):
            raise ValueError("a CUDA graph is replayed by one caller, with hot caches")


def run(
    *benchmarks: Benchmark,
    iterations: int | None = None,
    seconds: float = 1.0,
    threads: int | None = None,
    cold: bool = False,
    callers: int = 1,
    memory: bool = False,
) -> list[Entry]:
    """Time benchmarks from Python, without printing or saving.

    Each result has a `name`, `counters`, and a `timing` with its `median` and `samples` in seconds. If
    `timing` is None, `message` says why, and `failed` whether that is an error.
    """
    for each in benchmarks:
        if not isinstance(each, Benchmark):
            raise TypeError(f"run takes what bench.benchmark or bench.operator made, not {each!r:.60}")
    settings = Settings(iterations, seconds, threads=threads, cold=cold, callers=callers, memory=memory)
    instances = [instance for each in benchmarks for instance in each.instances()]
    return [entry for entries in results(instances, settings) for entry in entries]


def results(
    instances: Sequence[Instance], settings: Settings, progress: Callable[[str], object] = lambda _: None
) -> Iterator[list[Entry]]:
    """Each case's entries as soon as they are known. A repetition gives them again, with more samples."""
    limits = functools.cache(lambda threads: roofline.measure(seconds=0.1))
    patience = stability.Patience((_PATIENCE + len(instances)) * settings.seconds)
    pooled: dict[str, Entry] = {}
    for step, instance in enumerate(list(instances) * settings.repetitions, 1):
        progress(f"[{step}/{len(instances) * settings.repetitions}] {instance.name}")
        entries = _Trial(instance, settings, limits, patience).entries()
        for entry in entries:
            pooled[entry.name] = stability.annotated(_pool(pooled.get(entry.name), entry))
        yield [pooled[entry.name] for entry in entries]


def _pool(earlier: Entry | None, later: Entry) -> Entry:
    if earlier and earlier.failed:
        return earlier
    if earlier and earlier.timing and later.timing:
        later.timing.samples[:0] = earlier.timing.samples
        later.yardstick[:0] = earlier.yardstick
    return later


class _Trial:
    """One pass over one case. Whatever goes wrong in it ends up in an entry."""

    def __init__(
        self,
        instance: Instance,
        settings: Settings,
        limits: Callable[[int], Any],
        patience: stability.Patience,
    ) -> None:
        self._instance, self._settings, self._limits, self._patience = instance, settings, limits, patience
        asked = instance.config.parameters.get("threads")
        self._threads = asked if type(asked) is int else settings.threads or get_num_threads()
        self._in_graph = settings.cuda_graph and instance.device.startswith("cuda")
        self._entries: dict[str, Entry] = {}

    def entries(self) -> list[Entry]:
        instance = self._instance
        with self._blaming(""), contextlib.ExitStack() as stack:
            if reason := missing_device(instance.device):
                raise Skip(reason)
            stack.enter_context(self._thread_counts())
            made = [self._make() for _ in range(self._settings.callers)]
            if isinstance(made[0], OwnTiming):
                return made[0].measure(self._settings)
            stack.enter_context(self._thread_counts())  # for the libraries that making the case loaded
            callers = list(map(self._cases, made))
            self._check(callers[0])
            self._time(callers, stack)
        return [entry for entry in self._entries.values() if entry.timing or entry.message]

    def _thread_counts(self) -> contextlib.AbstractContextManager[None]:
        return machine.thread_counts(self._threads, with_torch="torch" in sys.modules)

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            instance, settings = self._instance, self._settings
            # Times under other conditions get other names, so that `compare` never pairs them.
            marks = "/cold" * settings.cold + f"/callers:{settings.callers}" * (settings.callers > 1)
            marks += "/graph" * self._in_graph
            parameters = {key: _plain(value) for key, value in instance.config.parameters.items()}
            parameters |= {"benchmark": instance.benchmark.name, "case": instance.name + marks}
            parameters |= {"implementation": name, "backward": instance.backward}
            full = instance.name + marks + f"/{name}" * bool(name)
            self._entries[name] = Entry(full, self._threads, parameters=parameters)
        return self._entries[name]

    def _is_live(self, name: str) -> bool:
        return not self._entry(name).message

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            entry = self._entry(name)
            entry.timing, entry.failed = None, not isinstance(error, Skip)
            entry.message = explain(error)

    def _make(self) -> Any:
        with inputs.scope(self._instance.device, self._instance.backward):
            return self._instance.benchmark(**self._instance.config.parameters)

    def _cases(self, made: Any) -> dict[str, Case]:
        instance, only = self._instance, self._settings.only
        named = {str(name): each for name, each in made.items()} if isinstance(made, Mapping) else {"": made}
        if not named:
            raise ValueError("the benchmark's function returned no implementations")
        if only and not any(map(self._is_wanted, named)):
            raise Skip(unknown("implementation", only[0], filter(None, named)))
        cases: dict[str, Case] = {}
        leaves: dict[int, Any] = {}
        for index, (name, each) in enumerate(named.items()):
            if index and not self._is_wanted(name):  # the first is the reference for the check
                continue
            self._entry(name)
            with self._blaming(name):
                if isinstance(each, Skip):
                    raise each
                case = conditions.synced(each if isinstance(each, Case) else Case(each), instance.device)
                cases[name] = conditions.backward(case, leaves) if instance.backward else case
        return cases

    def _is_wanted(self, name: str) -> bool:
        only = self._settings.only
        return not only or any(part.lower() in name.lower() for part in only)

    def _check(self, cases: Mapping[str, Case]) -> None:
        reference: tuple[str, comparison.Snapshot] | None = None
        for name, case in cases.items():
            with self._blaming(name):
                result = conditions.call(case)
                result = case.output(result) if case.output else result
                if len(cases) == 1:
                    continue
                if not (found := comparison.snapshot(result, copy=not reference)):
                    self._entry(name).warnings.append("not checked: there is no result to compare")
                elif not reference:
                    reference = name, found
                else:
                    try:
                        error = comparison.check(found, reference[1], case.tolerance)
                    except comparison.Mismatch as mismatch:
                        raise comparison.Mismatch(f"disagrees with {reference[0]}: {mismatch}") from None
                    self._entry(name).counters = {"nmse": error}

    def _time(self, callers: Sequence[Mapping[str, Case]], stack: contextlib.ExitStack) -> None:
        settings, device = self._settings, self._instance.device
        names = [name for name in callers[0] if self._is_live(name) and self._is_wanted(name)]
        if not names:
            return
        flush = conditions.cache_flusher(device) if settings.cold else None
        samplers = {}
        for name in names:
            with self._blaming(name):
                samplers[name] = self._guarded(
                    name, self._sampler([each[name] for each in callers], flush, stack)
                )
        if not samplers:
            return
        samples = self._instance.benchmark.samples
        counts = timing.fixed_counts(settings.iterations, samples or _MIN_SAMPLES) or {"rounds": samples}
        is_fixed = bool(samples or settings.iterations) or device != "cpu"
        watch = stability.Watch(self._entry("").name, settings.clock, self._patience)
        timings = timing.measure(
            samplers,
            seconds=settings.seconds / settings.repetitions,
            min_rounds=-(-_MIN_SAMPLES // settings.repetitions),
            warmup=settings.warmup,
            drop=lambda live: [name for name in live if not self._is_live(name)],
            settle=timing.wait_for_idle_threads if names[1:] else None,
            progress=watch.mark,
            extend=None if is_fixed else watch.wants_more,
            clock=settings.clock,
            rounds=counts["rounds"],
            calls=counts.get("calls"),
        )
        watch.remember()
        for name in filter(self._is_live, names):
            if not is_fixed and watch.was_disturbed:
                self._entry(name).warnings.append("the machine itself was slower than usual")
            with self._blaming(name):
                self._entry(name).yardstick = list(watch.marks) if device == "cpu" else []
                self._finish(self._entry(name), callers[0][name], timings[name])

    def _sampler(
        self, callers: Sequence[Case], flush: Callable[[], object] | None, stack: contextlib.ExitStack
    ) -> timing.Sampler:
        if self._in_graph:
            return conditions.graph_sampler(callers[0], self._instance.device)
        each = [conditions.sampler(case, flush, self._settings.clock) for case in callers]
        return stack.enter_context(conditions.together(each, self._settings.clock)) if each[1:] else each[0]

    def _guarded(self, name: str, inner: timing.Sampler) -> timing.Sampler:
        """One implementation that fails half way must not take the others with it."""

        def seconds(calls: int) -> float:
            if self._is_live(name):
                with self._blaming(name):
                    return inner.seconds(calls)
            return 0.0

        return timing.Sampler(seconds)

    def _finish(self, entry: Entry, case: Case, timed: timing.Timing) -> None:
        settings, device = self._settings, self._instance.device
        work = {"operations": case.operations, "bytes": case.nbytes}
        entry.work = {name: float(amount) * settings.callers for name, amount in work.items() if amount}
        counters = {**entry.counters, **{str(name): float(value) for name, value in case.counters.items()}}
        if settings.memory:
            counters["peak_bytes"] = memory.peak_bytes(functools.partial(conditions.call, case), device)
        if settings.roofline and case.operations and case.nbytes and device == "cpu":
            limits = dataclasses.asdict(self._limits(self._threads))
            counters |= {f"roofline_{name}": rate for name, rate in limits.items()}
        entry.timing, entry.counters = timed, counters


def explain(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed through."""
    text = " ".join(str(error).split())
    if isinstance(error, Skip | comparison.Mismatch):
        return text or "skipped"
    libraries = (str(_PACKAGE), sys.prefix, sys.base_prefix, "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' * bool(text)}{text}{place}"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if type(value) in (int, str, bool) else grid.spell(value)

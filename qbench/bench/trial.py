"""One pass over one case: make it, check its implementations, and time them in turns."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from qbench._backends import missing_device
from qbench._measure import comparison, machine, timing
from qbench.bench import conditions, grid, inputs, memory, roofline, stability
from qbench.bench.definition import Instance, Skip
from qbench.bench.failures import explain
from qbench.bench.lineup import Kept, Lineup, Variant, as_variant
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.bench.suggest import unknown
from qbench_kernels.codegen.threads import get_num_threads

_MIN_SAMPLES = 10
_SLOWER_BASELINE, _SLOWER_VARIANT = 1.5, 1.2  # by these factors, they are timed no further

_Variants = Mapping[str, Variant]  # by their label: the entrant's name, and the layout if there is one


class Trial:
    """Whatever goes wrong in it ends up in an entry."""

    def __init__(
        self,
        instance: Instance,
        settings: Settings,
        meters: Mapping[int, roofline.PeakMeter],
        patience: stability.Patience,
    ) -> None:
        self._instance, self._settings, self._meters, self._patience = instance, settings, meters, patience
        asked = instance.config.parameters.get("threads")
        self._threads = asked if type(asked) is int else settings.threads or get_num_threads()
        self._in_graph = settings.cuda_graph and instance.device.startswith("cuda")
        self._lineup = Lineup({})
        self._entries: dict[str, Entry] = {}
        self._owners: dict[str, str] = {}  # each label's entrant

    def entries(self, kept: Sequence[Kept]) -> list[Entry]:
        """`kept` has an item for each caller."""
        with self._blaming(""), contextlib.ExitStack() as stack:
            if reason := missing_device(self._instance.device):
                raise Skip(reason)
            stack.enter_context(self._thread_counts())
            lineups = [self._make() for _ in kept]
            self._lineup = lineups[0]
            stack.enter_context(self._thread_counts())  # for the libraries that making the case loaded
            callers = list(map(self._variants, lineups, kept))
            self._check(callers[0])
            self._time(callers, stack)
        by_name: dict[str, list[Entry]] = {}
        for entry in self._entries.values():
            if entry.timing or entry.message:
                by_name.setdefault(entry.name, []).append(entry)
        best = {name: min(variants, key=_rank) for name, variants in by_name.items()}
        for label, entry in self._entries.items():
            if entry.failed and best[entry.name].timing:  # that variant may have been the fastest
                best[entry.name].warnings.append(f"{label} is left out: {entry.message}")
        return list(best.values())

    def _thread_counts(self) -> contextlib.AbstractContextManager[None]:
        with_numba = self._lineup.has_users_code and "numba" in sys.modules  # asking starts its thread pool
        return machine.thread_counts(self._threads, with_torch="torch" in sys.modules, with_numba=with_numba)

    def _entry(self, label: str) -> Entry:
        if label not in self._entries:
            instance, settings, name = self._instance, self._settings, self._owners.get(label, label)
            # Times under other conditions get other names, so that `compare` never pairs them.
            marks = "/cold" * settings.cold + f"/callers:{settings.callers}" * (settings.callers > 1)
            marks += "/graph" * self._in_graph
            case, entrant = (self._lineup.case or instance.name) + marks, self._lineup.entrants.get(name)
            parameters = {"benchmark": instance.benchmark.name, "case": case}
            if entrant and entrant.stored_name:
                entry = Entry(entrant.stored_name + marks, self._threads, parameters=parameters)
            else:
                given = {key: _plain(value) for key, value in instance.config.parameters.items()}
                given |= parameters | {"implementation": name, "backward": instance.backward}
                entry = Entry(case + f"/{name}" * bool(name), self._threads, parameters=given)
            entry.parameters = {**entry.parameters, **(entrant.parameters if entrant else {})}
            self._entries[label] = entry
        return self._entries[label]

    def _is_live(self, label: str) -> bool:
        return not (self._entry(label).message or self._entry(self._owners[label]).message)

    @contextlib.contextmanager
    def _blaming(self, label: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            entry = self._entry(label)
            entry.timing, entry.failed = None, not isinstance(error, Skip)
            entry.message = explain(error)

    def _make(self) -> Lineup:
        with inputs.scope(self._instance.device, self._instance.backward):
            return Lineup.of(self._instance.benchmark(**self._instance.config.parameters))

    def _variants(self, lineup: Lineup, kept: Kept) -> _Variants:
        instance, only = self._instance, self._settings.only
        if only and not any(map(self._is_wanted, lineup.entrants)):
            raise Skip(unknown("implementation", only[0], filter(None, lineup.entrants)))
        kept.turn_to(lineup.subject)
        found: dict[str, Variant] = {}
        leaves: dict[int, Any] = {}
        for index, (name, entrant) in enumerate(lineup.entrants.items()):
            if not self._is_wanted(name) and (index or lineup.checks_itself):
                continue
            self._entry(name)
            with self._blaming(name):
                for case in entrant.variants(kept):
                    case = conditions.synced(case, instance.device)
                    variant = as_variant(conditions.backward(case, leaves) if instance.backward else case)
                    label = f"{name} {variant.layout}" if variant.layout else name
                    found[label], self._owners[label] = variant, name
                    self._entry(label)
        return found

    def _is_wanted(self, name: str) -> bool:
        only = self._settings.only
        return not only or any(part.lower() in name.lower() for part in only)

    def _check(self, variants: _Variants) -> None:
        reference: tuple[str, comparison.Snapshot] | None = None
        for label, variant in variants.items():
            with self._blaming(label):
                if variant.check:
                    self._entry(label).counters = {"nmse": variant.check()}
                    continue
                result = conditions.call(variant)
                result = variant.output(result) if variant.output else result
                if len(variants) == 1:
                    continue
                if not (found := comparison.snapshot(result, copy=not reference)):
                    self._entry(label).warnings.append("not checked: there is no result to compare")
                elif not reference:
                    reference = label, found
                else:
                    try:
                        error = comparison.check(found, reference[1], variant.tolerance)
                    except comparison.Mismatch as mismatch:
                        raise comparison.Mismatch(f"disagrees with {reference[0]}: {mismatch}") from None
                    self._entry(label).counters = {"nmse": error}

    def _time(self, callers: Sequence[_Variants], stack: contextlib.ExitStack) -> None:
        settings, device = self._settings, self._instance.device
        labels = [each for each in callers[0] if self._is_live(each) and self._is_wanted(self._owners[each])]
        flush = conditions.cache_flusher(device) if settings.cold and labels else None
        samplers = {}
        for label in labels:
            with self._blaming(label):
                sampler = self._sampler([each[label] for each in callers], flush, stack)
                samplers[label] = self._guarded(label, sampler)
        if not samplers:
            return
        is_surveyed = settings.roofline and device == "cpu"
        sizes = {
            label: roofline.probed_bytes(variant.working_set)
            for label in samplers
            if is_surveyed and (variant := callers[0][label]).operations and variant.nbytes
        }
        surveys = {size: roofline.Survey(self._meters[self._threads], size) for size in set(sizes.values())}
        watch = stability.Watch(self._entry("").name, settings.clock, self._patience)

        def between_rounds(*_: int) -> None:
            watch.mark()
            for survey in (each for each in surveys.values() if each.is_due):
                survey.probe()
                if not labels[1:]:  # several settle before each sample anyway
                    timing.wait_for_idle_threads()
                    samplers[labels[0]].seconds(0 if callers[0][labels[0]].times_itself else 1)

        samples = self._instance.benchmark.samples
        counts = timing.fixed_counts(settings.iterations, samples or _MIN_SAMPLES) or {"rounds": samples}
        is_fixed = bool(samples or settings.iterations) or device != "cpu"
        timings = timing.measure(
            samplers,
            seconds=settings.seconds / settings.repetitions,
            min_rounds=-(-_MIN_SAMPLES // settings.repetitions),
            warmup=settings.warmup,
            drop=self._dropped,
            settle=timing.wait_for_idle_threads if labels[1:] else None,
            progress=between_rounds,
            extend=None if is_fixed else watch.wants_more,
            clock=settings.clock,
            rounds=counts["rounds"],
            calls=counts.get("calls"),
        )
        watch.remember()
        for survey in surveys.values():
            survey.finish()
        for label in filter(self._is_live, labels):
            entry, timed = self._entry(label), timings[label]
            if not is_fixed and watch.was_disturbed:
                entry.warnings.append("the machine itself was slower than usual")
            with self._blaming(label):
                entry.yardstick = watch.marks[: len(timed.samples)] if device == "cpu" else []
                self._finish(entry, callers[0][label], timed, surveys.get(sizes.get(label, 0)))

    def _dropped(self, live: Mapping[str, timing.Timing]) -> set[str]:
        sound = {label: timed for label, timed in live.items() if self._is_live(label)}
        baselines = [label for label in sound if self._owners[label] in self._lineup.baselines]
        rules = [timing.slower_than(_SLOWER_BASELINE, among=baselines)]
        for name in self._lineup.entrants:
            if len(own := [label for label in sound if self._owners[label] == name]) > 1:
                rules.append(timing.slower_than(_SLOWER_VARIANT, among=own, after=3))
        return (live.keys() - sound.keys()).union(*(rule(sound) for rule in rules))

    def _sampler(
        self, callers: Sequence[Variant], flush: Callable[[], object] | None, stack: contextlib.ExitStack
    ) -> timing.Sampler:
        device, clock = self._instance.device, self._settings.clock
        if callers[0].times_itself:
            return timing.Sampler(lambda calls: sum(callers[0].execute() for _ in range(calls)))
        if self._in_graph or (callers[0].turns and not flush and not callers[1:]):
            return conditions.graph_sampler(callers[0], device, callers[0].turns or 1)
        each = [conditions.sampler(case, flush, clock) for case in callers]
        return stack.enter_context(conditions.together(each, clock)) if each[1:] else each[0]

    def _guarded(self, label: str, inner: timing.Sampler) -> timing.Sampler:
        """One implementation that fails half way must not take the others with it."""

        def seconds(calls: int) -> float:
            if self._is_live(label):
                with self._blaming(label):
                    return inner.seconds(calls)
            return 0.0

        return timing.Sampler(seconds)

    def _finish(
        self, entry: Entry, variant: Variant, timed: timing.Timing, survey: roofline.Survey | None
    ) -> None:
        settings, device = self._settings, self._instance.device
        work = {"operations": variant.operations, "bytes": variant.nbytes, **variant.work}
        entry.work = {name: float(amount) * settings.callers for name, amount in work.items() if amount}
        counters = {**entry.counters, **{str(name): float(value) for name, value in variant.counters.items()}}
        if settings.memory:
            counters["peak_bytes"] = memory.peak_bytes(functools.partial(conditions.call, variant), device)
        samples = [seconds / variant.repeats for seconds in timed.samples]
        entry.timing, entry.counters = (
            timing.Timing(samples, timed.calls * variant.repeats, timed.dropped),
            counters,
        )
        is_cold = variant.is_cold is not None and (variant.is_cold or settings.cold)
        if variant.is_cold is not None:
            facts = {"layout": variant.layout, "cold": is_cold, "dropped": timed.dropped}
            entry.parameters = {**entry.parameters, **facts}
        if survey:
            survey.judge(entry, is_cold, variant.arithmetic, variant.float_operations * settings.callers)


def _rank(entry: Entry) -> tuple[bool, bool, float]:
    """Of an entrant's variants, the fastest comes first, and a failure before a skip."""
    if not entry.timing:
        return True, not entry.failed, 0
    return False, entry.timing.dropped, entry.timing.median


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if type(value) in (int, str, bool) else grid.spell(value)

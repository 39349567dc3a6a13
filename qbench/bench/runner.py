"""From definitions to the entries of a record: every case in turn, as often as it is asked for."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence

from qbench.bench import roofline, stability
from qbench.bench.definition import Benchmark, Instance
from qbench.bench.lineup import Kept
from qbench.bench.record import Entry
from qbench.bench.settings import Settings
from qbench.bench.trial import Trial

_PATIENCE = 10  # times `seconds`, and once more for each case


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
) -> Generator[list[Entry], None, None]:
    """Each case's entries as soon as they are known. A repetition gives them again, with more samples."""
    meters: dict[int, roofline.PeakMeter] = defaultdict(roofline.PeakMeter)
    patience = stability.Patience((_PATIENCE + len(instances)) * settings.seconds)
    pooled: dict[str, Entry] = {}
    for repetition in range(settings.repetitions):
        with contextlib.ExitStack() as stack:
            kept = [stack.enter_context(contextlib.closing(Kept())) for _ in range(settings.callers)]
            for step, instance in enumerate(instances, 1 + repetition * len(instances)):
                progress(f"[{step}/{len(instances) * settings.repetitions}] timing {instance.name}")
                entries = Trial(instance, settings, meters, patience).entries(kept)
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

"""A short race that finds this machine's best choice for each class of work."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil

from qbench._heap import without_collections
from qbench._measure import machine, timing
from qbench._memory import available_memory
from qbench_kernels.codegen import memory
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.threads import get_num_threads, usable_cpus
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.configs import Choice, Work
from qbench_kernels.cpu.panels import layout_for
from qbench_kernels.cpu.plan import Plan, Problem
from qbench_kernels.cpu.product import Product
from qbench_kernels.formats import BY_NAME

_SECONDS = 1.6  # after which nothing more is compiled, so that all ends within two
_RACE_SECONDS = 0.05
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_LEAD = 1.02  # that a rival needs over the first choice, in three rounds of four
_BUSY_SHARE = 0.2  # of the cores, taken by other processes
_WIDE_SPREAD = 0.15

_COLUMNS = 4096
_LOUD_SPACING = 171  # columns, about as in trained models
_POOL_CACHES, _MOST_BYTES = 4, 256 << 20  # the weights fill so many last-level caches
_SPARE_BYTES, _STACK_BYTES = 256 << 20, 8 << 20  # LLVM and OpenMP end the process if they run out
_EVERY_BYTE = 0x21  # as a scale it is a normal number, and no other value changes the speed
# For each class: a format, a batch, and a thread's rows. The most to be gained comes first.
_CASES = {
    Work.ONE_SHORT: ("q4_0", 1, 1024),
    Work.FEW: ("q4_0", 4, 512),
    Work.ONE_LONG: ("q4_k", 1, 1024),
    Work.SEVERAL: ("q4_0", 8, 384),
    Work.MANY: ("q4_0", 120, 96),  # batches that every tile divides, so that each needs one kernel
    Work.DOZENS: ("q4_0", 24, 192),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    chosen: dict[Work, Choice]
    doubt: str  # why it should be tried again, if it should


def run(isa: Isa) -> Outcome:
    """In a thread of its own, whose OpenMP pool ends with it. One that stayed would hang a forked torch."""
    pool_bytes = min(_POOL_CACHES * machine.last_level_cache_bytes(), _MOST_BYTES)
    if available_memory() < pool_bytes + _SPARE_BYTES + _STACK_BYTES * get_num_threads():
        return Outcome({}, "there was too little memory")
    try:
        # Emitting code makes many objects, and a full collection can take a tenth of the time that there is.
        with without_collections(), ThreadPoolExecutor(2) as threads:
            weights = threads.submit(_ColdWeights, pool_bytes)  # while the first kernels compile
            return threads.submit(_race_all, isa, pool_bytes, weights).result()
    except (OSError, MemoryError, RuntimeError) as error:  # the last is for a thread that cannot start
        return Outcome({}, f"it failed: {error}")


def _race_all(isa: Isa, pool_bytes: int, weights: Future[_ColdWeights]) -> Outcome:
    deadline, neighbours = time.perf_counter() + _SECONDS, _Neighbours()
    chosen: dict[Work, Choice] = {}
    spreads, is_complete = [], True
    for work, (name, tokens, rows) in _CASES.items():
        layout, threads = layout_for(BY_NAME[name].scheme, isa.lanes), get_num_threads()
        row_bytes = _COLUMNS // layout.scheme.block_size * layout.record_bytes // isa.lanes
        rows = min(rows * threads, pool_bytes // 4 // row_bytes)
        problem = Problem(isa, layout, "int8", rows, _COLUMNS, tokens, threads)
        entrants = _entrants(isa, work, chosen)
        in_time = itertools.takewhile(lambda _: time.perf_counter() < deadline, entrants)
        products = {choice: Product(Plan(problem, configs.configure(problem, choice))) for choice in in_time}
        is_complete &= len(products) == len(entrants)
        if len(products) > 1:
            timings = _race(products, problem, weights.result())
            chosen[work] = _best(timings)
            spreads.append(timings[chosen[work]].spread)
    is_busy = neighbours.share() > _BUSY_SHARE or statistics.median(spreads or [0]) > _WIDE_SPREAD
    return Outcome(chosen, "the machine was busy" if is_busy else "" if is_complete else "time ran out")


def _entrants(isa: Isa, work: Work, chosen: Mapping[Work, Choice]) -> list[Choice]:
    """Long blocks compile slowly. They try the first number of streams, and a smaller one that won before."""
    found = configs.choices(isa, work)
    if work is not Work.ONE_LONG:
        return found
    counts = found[0].panels, min(found[0].panels, chosen.get(Work.ONE_SHORT, found[0]).panels)
    return [choice for choice in found if choice.panels in counts]


def _race(
    products: Mapping[Choice, Product], problem: Problem, weights: _ColdWeights
) -> dict[Choice, timing.Timing]:
    x = np.random.default_rng(0).uniform(-1, 1, (problem.tokens, problem.cols)).astype(np.float32)
    x[:, ::_LOUD_SPACING] *= 100
    y = np.empty((problem.tokens, problem.rows), np.float32)

    def call(product: Product) -> None:
        address = weights.take(product.plan.nest.panels * product.plan.nest.panel_bytes)
        product.run(address, memory.address(x), x.strides[0], memory.address(y), 0)

    end, rounds = time.perf_counter() + _RACE_SECONDS, itertools.count(_FEWEST_ROUNDS)
    timings = timing.measure(
        {str(choice): functools.partial(call, product) for choice, product in products.items()},
        rounds=_FEWEST_ROUNDS,
        calls=1,
        warmup=0,
        extend=lambda: time.perf_counter() < end and next(rounds) < _MOST_ROUNDS,
    )
    return dict(zip(products, timings.values(), strict=True))


def _best(timings: Mapping[Choice, timing.Timing]) -> Choice:
    """Noise must not unseat the first, so each rival is compared with it round by round."""
    first = next(iter(timings))
    leads = {choice: np.divide(timings[first].samples, found.samples) for choice, found in timings.items()}
    ahead = [choice for choice, lead in leads.items() if np.quantile(lead, 0.25) > _LEAD]
    return max(ahead, key=lambda choice: np.median(leads[choice]), default=first)


class _ColdWeights:
    """Each call gets the next part of a pool that no cache can hold, as a model's layers do."""

    def __init__(self, nbytes: int) -> None:
        self._pool, self._used = memory.zeros(nbytes), 0
        self._pool.fill(_EVERY_BYTE)

    def take(self, nbytes: int) -> int:
        start = self._used if self._used + nbytes <= self._pool.nbytes else 0
        self._used = start + nbytes
        return memory.address(self._pool) + start


class _Neighbours:
    """Watches how much of this process's cores goes to others."""

    def __init__(self) -> None:
        self._cpus = usable_cpus()
        self._start, self._taken = time.perf_counter(), self._seconds_taken()

    def share(self) -> float:
        return (self._seconds_taken() - self._taken) / (time.perf_counter() - self._start) / len(self._cpus)

    def _seconds_taken(self) -> float:
        times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        kinds = ("user", "nice", "system", "steal")
        return sum(getattr(each, kind, 0.0) for each in times for kind in kinds) - time.process_time()

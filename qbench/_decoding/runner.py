"""A step's graph with its weights: any tokens of any sequences in, and their logits and new contexts out."""

from __future__ import annotations

import struct
import time
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qbench._decoding.cache import Cache, Context
from qbench._errors import BadIndexError
from qbench._graph.program import Program, Weights
from qbench._graph.step import StepGraph
from qbench_kernels.attention import ragged
from qbench_kernels.attention.softmax import SEGMENT
from qbench_kernels.codegen import memory
from qbench_kernels.graph import sizes
from qbench_kernels.locks import lock_of

MOST_TOKENS = 512  # in one native call, which bounds the arena
OVERFLOW = 'a key or a value is too large for the float16 cache; use precision="float"'
_pack_slots = struct.Struct("Q8x9Q").pack


class Feed(NamedTuple):
    """One or more tokens that follow a context."""

    context: Context
    ids: Sequence[int]
    kept: int = 1  # the last so many get logits
    positions: Sequence[int] | None = None  # if they do not count from the context's length
    furthest: int | None = None  # the position that decides on LongRoPE, if not the greatest of these
    anchor: int | None = None  # a length to which the new context can still be trimmed


class Runner:
    """Threads may share it. They take turns, step by step, since a step uses all cores."""

    def __init__(self, graph: StepGraph, weights: Weights) -> None:
        self.graph, self.cache = graph, Cache(graph.cached)
        derived = {each.node: np.zeros(sizes.at(each.node.numel, 0), np.float32) for each in graph.prologue}
        self._call(Program(graph.prologue, {}, weights, derived), (1,), [0] * 8)
        self.program = Program(graph.operations, graph.slots, weights, derived)

    def run(
        self, feeds: Sequence[Feed], logits: np.ndarray | None = None
    ) -> tuple[list[Context], np.ndarray]:
        """The logits are float32 (kept tokens, vocabulary), in the order of the feeds."""
        feeds, total, kept = list(map(self._checked, feeds)), 0, 0
        for feed in feeds:
            total, kept = total + len(feed.ids), kept + feed.kept
        if total > max(len(feeds), MOST_TOKENS):
            self.cache.check_room([len(feed.ids) for feed in feeds if len(feed.ids) > 1])
        if logits is None:
            logits = np.empty((kept, self.graph.vocabulary), np.float32)
        assert logits.nbytes == 4 * kept * self.graph.vocabulary
        if 0 < total <= MOST_TOKENS:
            return self.step(feeds, logits), logits
        contexts, done = [feed.context for feed in feeds], 0
        for parts in _steps(feeds, total):
            new = self.step([part._replace(context=contexts[n]) for n, part in parts], logits[done:])
            for (number, part), context in zip(parts, new, strict=True):
                contexts[number], done = context, done + part.kept
        return contexts, logits

    def step(self, feeds: Sequence[Feed], logits: np.ndarray) -> list[Context]:
        """One native call, on checked feeds. It starts with cold caches, so each line here counts."""
        ids, positions, furthest, kept_rows = array("i"), array("i"), array("i"), array("i")
        cache, contexts, runs, kept_runs, longest = self.cache, [], [], [], 0
        with lock_of(self):
            for old, own, kept, own_positions, last, anchor in feeds:
                assert own_positions is not None and last is not None
                past, count, packed = old.length, len(own), array("i", own)
                anchor = past if anchor is None or anchor > past else anchor
                contexts.append(
                    new := cache.extended(old, packed.tobytes(), anchor, self.takes_long_rope(last + 1))
                )
                addresses = cache.addresses(old, new)
                runs.append((count, past, *addresses))
                ids += packed
                positions.extend(own_positions)
                furthest.extend([last] * count)
                longest = max(longest, past + count)
                if kept:
                    kept_runs.append((kept, past + count - kept, *addresses))
                    kept_rows.extend(range(len(ids) - kept, len(ids)))
            whole = ragged.describe(runs)
            wanted = ragged.describe(kept_runs) if 0 < len(kept_rows) < len(ids) else whole
            inputs = [each.buffer_info()[0] for each in (ids, positions, furthest, whole, wanted, kept_rows)]
            extent = (len(ids), len(kept_rows), len(feeds), 1 << ((longest - 1) // SEGMENT).bit_length())
            self._call(self.program, extent, [*inputs, 0, memory.address(logits)])
        if ragged.has_overflowed(whole):
            raise ValueError(OVERFLOW)
        return contexts

    def shrink(self) -> None:
        with lock_of(self):
            for pool in (*self.cache.pools, self.cache.states):
                pool.shrink()

    def takes_long_rope(self, length: int) -> bool:
        return self.graph.short_context is not None and length > self.graph.short_context

    def check_ids(self, ids: Sequence[int], rows: int = 0) -> None:
        rows = rows or self.graph.embeddings
        if min(ids) < 0 or max(ids) >= rows:
            outside = next(each for each in ids if not 0 <= each < rows)
            raise BadIndexError(f"index {outside} is out of range for an embedding of {rows} rows")

    def _checked(self, feed: Feed) -> Feed:
        """With its positions filled in."""
        past, graph = feed.context.length, self.graph
        positions = range(past, past + len(feed.ids)) if feed.positions is None else feed.positions
        assert 0 <= feed.kept <= len(feed.ids) == len(positions)
        self.check_ids(feed.ids)
        if (last := max(positions)) >= graph.context:
            raise ValueError(f"{last + 1:,} tokens are past the model's context length of {graph.context:,}")
        if graph.position_rows:
            self.check_ids(positions, graph.position_rows)
        return Feed(*feed[:3], positions, last if feed.furthest is None else feed.furthest, feed.anchor)

    @staticmethod
    def _call(program: Program, extent: tuple[int, ...], addresses: Sequence[int]) -> None:
        binding = program.bind(*extent)
        throttle, start, cpu_start = binding.throttle, time.perf_counter(), time.process_time()
        with memory.ReservedArena(binding.arena_bytes) as arena:
            for table, _ in binding.segments:
                program.driver(_pack_slots(table.address_for(throttle.threads), arena, *addresses))
        if binding.is_parallel:
            throttle.record(id(binding), time.perf_counter() - start, time.process_time() - cpu_start)


def _steps(feeds: Sequence[Feed], total: int) -> Iterator[list[tuple[int, Feed]]]:
    """The feeds, each with its number, cut into steps of nearly equal size."""
    room = size = -(-total // -(-total // MOST_TOKENS)) if total else 0
    parts = []
    for number, (context, ids, kept, positions, *rest) in enumerate(feeds):
        assert positions is not None
        start = 0
        while start < len(ids):
            stop = min(len(ids), start + room)
            own_kept = max(0, stop - max(start, len(ids) - kept))
            parts.append((number, Feed(context, ids[start:stop], own_kept, positions[start:stop], *rest)))
            room, start = room - (stop - start), stop
            if not room:
                yield parts
                room, parts = size, []
    if parts:
        yield parts

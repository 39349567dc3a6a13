"""Products by experts: sort the (token, expert) pairs by expert, and run the loop nest on each group.

Pair `p` is token `p // k` and the expert `ids[p]`. Ids are float32, like every value in a graph. A group is
padded to whole tiles with copies of its last pair, so that one microkernel serves groups of any size.
"""

from __future__ import annotations

import ctypes
import dataclasses

from qbench_kernels.codegen import native, tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Frame, Task, absolute
from qbench_kernels.codegen.vector import F32, I64, Function, Value, Variable
from qbench_kernels.cpu import loops
from qbench_kernels.cpu.plan import Plan

_ELEMENTS_PER_ITEM = 1 << 14


class _Sorted(ctypes.Structure):
    """How many groups and padded pairs there are. The groups follow it, then the pairs, then the records."""

    _fields_ = tables.int64_fields("groups places")


class _Group(ctypes.Structure):
    _fields_ = tables.int64_fields("expert first pairs")


def tokens_per_expert(pairs: int, experts: int) -> int:
    """The batch to plan for: what an expert that is chosen gets on average, if the choices are random."""
    return max(1, round(pairs / (experts * (1 - (1 - 1 / experts) ** pairs))))


@dataclasses.dataclass(frozen=True)
class Routing:
    """`plan` is for one expert. Routings of the same x and ids with equal `activations` can share `work`."""

    plan: Plan
    experts: int
    tokens: int
    k: int

    @property
    def activations(self) -> tuple[int, ...]:
        return *self.plan.activations, self.plan.nest.wide_tokens, self.plan.item_tokens, self.experts

    @property
    def work_bytes(self) -> int:
        return self._records_at + self._most_places * self.plan.bytes_per_token

    def sort(self, ids: Address, work: Address) -> Task:
        operands = [
            *absolute(self.plan.address, self.experts, self.tokens * self.k),
            ids,
            *self._parts(work)[:2],
        ]
        return Task(
            [Call(native.address(_sort, self.plan.isa), operands, 1, 16 * self.experts, self.plan)], 1
        )

    def prepare(self, x: Address, work: Address) -> Task:
        call = Call(
            native.address(_prepare, self.plan.isa),
            [*absolute(self.plan.address, self.k), x, *self._parts(work)],
        )
        return Task([call], self._most_places, max(1, _ELEMENTS_PER_ITEM // self.plan.nest.columns))

    def multiply(self, weights: Address, y: Address, work: Address, owner: object = None) -> Task:
        plan, operands = self.plan, [(tables.ABSOLUTE, self.plan.address), weights, y, *self._parts(work)]
        call = Call(native.address(_multiply, plan.isa), operands, 1, plan.scratch_bytes, (plan, owner))
        return Task([call], self._most_groups * plan.nest.row_items)

    @property
    def _most_groups(self) -> int:
        pairs = self.tokens * self.k
        return min(pairs, self.experts + pairs // self.plan.item_tokens)

    @property
    def _most_places(self) -> int:
        pairs = self.tokens * self.k
        return pairs + min(pairs, self.experts) * (self.plan.nest.wide_tokens - 1)

    @property
    def _places_at(self) -> int:
        return ctypes.sizeof(_Sorted) + self._most_groups * ctypes.sizeof(_Group)

    @property
    def _records_at(self) -> int:
        return tables.in_lines(self._places_at + 8 * self._most_places)

    def _parts(self, work: Address) -> list[Address]:
        return [(work[0], work[1] + at) for at in (0, self._places_at, self._records_at)]


def _group_at(sorted_at: Value, index: Value) -> Value:
    return sorted_at + ctypes.sizeof(_Sorted) + index * ctypes.sizeof(_Group)


def _sort(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    given = frame.named("nest experts pairs ids sorted places")
    nest, zero = given.nest.fields(loops.Nest), item.like(0)
    item_tokens = nest.item_tiles * nest.wide_tokens
    counts, cursors = frame.scratch, frame.scratch + 8 * given.experts

    def take_next(table: Value, pair: Value) -> Value:
        at = table + 8 * (given.ids + 4 * pair).load(F32).to(I64)
        at.store((number := at.load(I64)) + 1)
        return number

    with f.range(given.experts) as expert:
        (counts + 8 * expert).store(zero)
    with f.range(given.pairs) as pair:
        take_next(counts, pair)
    groups, places = Variable(zero), Variable(zero)
    with f.range(given.experts) as expert:
        count = (counts + 8 * expert).load(I64)
        (cursors + 8 * expert).store(places.get())
        with f.range(count, step=item_tokens) as first:
            size = (count - first).min(item_tokens)
            _group_at(given.sorted, groups.get()).store_fields(
                _Group, expert=expert, first=places.get() + first, pairs=size
            )
            groups.set(groups.get() + 1)
        places.set(places.get() + loops.ceil_div(count, nest.wide_tokens) * nest.wide_tokens)
    given.sorted.store_fields(_Sorted, groups=groups.get(), places=places.get())
    with f.range(given.pairs) as pair:
        place = take_next(cursors, pair)
        with f.range(place - place % nest.wide_tokens + nest.wide_tokens, start=place) as padded:
            (given.places + 8 * padded).store(pair)


def _prepare(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    given = frame.named("nest k x sorted places records")
    nest, places = given.nest.fields(loops.Nest), given.sorted.fields(_Sorted).places
    with f.range(frame.stop.min(places), start=frame.start) as place:
        row = given.x + (given.places + 8 * place).load(I64) // given.k * nest.columns * 4
        nest.prepare.call(row, nest.columns, given.records, place, places)


def _multiply(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    given = frame.named("nest weights y sorted places records")
    nest = given.nest.fields(loops.Nest)
    with f.range(
        frame.stop.min(given.sorted.fields(_Sorted).groups * nest.row_items), start=frame.start
    ) as unit:
        group = _group_at(given.sorted, unit // nest.row_items).fields(_Group)
        first_row = group.expert * nest.rows
        part = loops.Part(
            weights=given.weights + first_row // isa.lanes * nest.panel_bytes,
            skipped=first_row % isa.lanes,
            records=given.records,
            places=given.sorted.fields(_Sorted).places,
            first=group.first,
            tiles=(loops.ceil_div(group.pairs, nest.wide_tokens),),
            results=group.pairs,
            y=given.y,
            bias=item.like(0),
            order=given.places + 8 * group.first,
        )
        loops.Item(isa, nest, part, unit % nest.row_items, frame.scratch).multiply()

"""The config that a problem gets untuned, and those that a tuner should try.

What differs between CPUs is a `Choice`, one for each class of `Work`, which a probe makes on each machine.
The choices follow from the register count and the vector width, so that no CPU or instruction set is named.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import CACHE_LINE
from qbench_kernels.cpu import operands
from qbench_kernels.cpu.activations import BLOCK
from qbench_kernels.cpu.loud import SEGMENT
from qbench_kernels.cpu.plan import Config, Problem, arithmetic_of

_SPAN_BYTES = 20 << 10  # of a band's weights: leaves a 32 KB first-level cache room for the activations
# Of an item's activations, which share the second level with its totals. Wider cores have more of that.
_CHUNK_VECTORS = 6 << 10
# Ahead, summed over a tile's panels. On Zen, less leaves the arithmetic of several tokens waiting for memory.
_PREFETCH_VECTORS = 128
_SHORT_BLOCK = 32
_TOKENS_TO_REPAY_SCALES = 16  # with more, unpacking them ahead pays even where the codes are cheap
_CACHED_WEIGHTS = 1 << 19  # fewer may well be in the second-level cache already
# This many panels' totals stay in the second-level cache while the columns come in chunks.
_MOST_ITEM_PANELS = 48
_ITEMS_PER_THREAD = 3
_ITEM_TOKENS, _ITEM_ROWS, _ITEM_PRODUCTS = 128, 128, 1 << 22


class Work(enum.StrEnum):
    """The classes of int8 products. A core's own prefetcher copes better with short blocks than with long."""

    ONE_SHORT = "1 token, blocks of 32"
    ONE_LONG = "1 token, longer blocks"
    FEW = "2 to 4 tokens"
    SEVERAL = "5 to 8 tokens"
    DOZENS = "9 to 32 tokens"
    MANY = "33 or more tokens"

    @property
    def is_one_token(self) -> bool:
        return self in (Work.ONE_SHORT, Work.ONE_LONG)

    @classmethod
    def of(cls, problem: Problem) -> Work:
        if problem.tokens == 1:
            return cls.ONE_SHORT if problem.block_size <= _SHORT_BLOCK else cls.ONE_LONG
        limits = {cls.FEW: 4, cls.SEVERAL: 8, cls.DOZENS: 32}
        return next((work for work, most in limits.items() if problem.tokens <= most), cls.MANY)


@dataclass(frozen=True)
class Choice:
    """The fields are those of `Config`."""

    panels: int
    tokens: int
    unpack: bool = False
    prefetch: int = 0

    def __str__(self) -> str:
        hints = f", prefetch {self.prefetch}" * bool(self.prefetch)
        return f"{self.panels}x{self.tokens} {'unpacked' if self.unpack else 'packed'}{hints}"


Choices = Mapping[Work, Choice]
_WIDE_BYTES = Choice(2, 6)  # on Zen 5, codes that fill a byte gain nothing from a copy
# With rows as short as an encoder's, a taller band spreads the cost of each band and each loud value.
_WIDE_BYTES_SHORT_ROWS, _SHORT_ROW = Choice(4, 3), 3072


def choices(isa: Isa, work: Work) -> list[Choice]:
    """What may be best on some CPU, and is quick to compile. The first serves an unprobed machine."""
    has_room, is_wide = isa.registers > 16, isa.vector_bytes >= CACHE_LINE
    if work.is_one_token:
        # Each panel is a stream from memory.
        distances = (1024, 256, 4096) if is_wide else (256, 1024, 4096)
        return [Choice(panels, 1, False, ahead) for panels in (4, 8, 1) for ahead in distances]
    if work is Work.FEW:
        return _one_pass(isa, 4, 2, 4, 1) if has_room else _one_pass(isa, 4, 2)
    if work is Work.SEVERAL:
        return _one_pass(isa, 8, 1, 2) if has_room else _one_pass(isa, 8, 1)
    first, second = ((3, 4), (2, 6)) if is_wide else ((2, 4), (3, 4)) if has_room else ((2, 4), (2, 5))
    if work is Work.DOZENS:
        return [Choice(*first), Choice(*first, True), *[Choice(*second)] * has_room]
    if isa.accumulator_bits == 16:  # its products need registers too, and a larger tile spills 8-bit codes
        return [Choice(*first, True), Choice(*first)]
    return [Choice(*first, True), Choice(*second, True), Choice(*first)]


def _one_pass(isa: Isa, tokens: int, *panels: int) -> list[Choice]:
    far = _PREFETCH_VECTORS * isa.vector_bytes
    return [Choice(count, tokens, False, ahead // count) for count in panels for ahead in (far, far // 4)]


def default(problem: Problem, chosen: Choices | None = None) -> Config:
    """The machine's choice, with what the format and the size change in it."""
    if problem.precision == "float":
        return configure(problem, _float_choices(problem)[0])
    work = Work.of(problem)
    choice = (chosen or {}).get(work) or choices(problem.isa, work)[0]
    if work.is_one_token:
        is_cached = problem.rows * problem.cols < _CACHED_WEIGHTS
        return configure(problem, replace(choice, prefetch=0) if is_cached else choice)
    if work in (Work.DOZENS, Work.MANY):
        if problem.layout.scheme.codes.bits == 8 and problem.isa.vector_bytes >= CACHE_LINE:
            choice = _WIDE_BYTES_SHORT_ROWS if problem.cols <= _SHORT_ROW else _WIDE_BYTES
        elif _must_unpack(problem):
            choice = replace(choice, unpack=True)
    return configure(problem, choice)


def candidates(problem: Problem, chosen: Choices | None = None) -> list[Config]:
    """The default first, then every other choice, and changes to the default's blocking and work split."""
    first = default(problem, chosen)
    others = (
        _float_choices(problem) if problem.precision == "float" else choices(problem.isa, Work.of(problem))
    )
    found = [first, *(configure(problem, choice) for choice in others)]
    found += [replace(first, item_rows=rows) for rows in (first.item_rows // 2, first.item_rows * 4)]
    if first.prefetch:
        found.append(replace(first, prefetch=0))
    if first.span:
        found += [replace(first, span=span) for span in (first.span // 2, first.span * 2)]
    found += [
        replace(first, item_tokens=count) for count in (64, 256) if problem.tokens > max(64, count // 2)
    ]
    return list(dict.fromkeys(found))


def configure(problem: Problem, choice: Choice) -> Config:
    """With the blocking and the work split that suit this choice."""
    # Each item starts its streams cold, which calls for long ones. Shorter ones even out the threads.
    item_rows = max(_ITEM_ROWS, _ITEM_PRODUCTS // (problem.cols * problem.tokens))
    if problem.tokens > _ITEM_TOKENS // 4:  # each item sorts its tokens' loud values anew
        most = _MOST_ITEM_PANELS * problem.isa.lanes if problem.cols > SEGMENT else problem.rows
        items = 1 if problem.threads == 1 else _ITEMS_PER_THREAD * problem.threads
        item_rows = max(item_rows, min(most, problem.rows * -(-problem.tokens // _ITEM_TOKENS) // items))
    config = Config(choice.panels, choice.tokens, choice.unpack, 0, item_rows, _ITEM_TOKENS, choice.prefetch)
    if problem.tokens <= choice.tokens and not choice.unpack:
        return config
    isa, layout, is_float = problem.isa, problem.layout, problem.precision == "float"
    block_bytes = layout.record_bytes
    if choice.unpack and is_float:
        block_bytes = problem.block_size * isa.vector_bytes
    elif choice.unpack:
        block_bytes = operands.unpacked_int_bytes(isa, layout, arithmetic_of(problem, config))
    span = max(1, _SPAN_BYTES // (choice.panels * block_bytes)) * problem.block_size
    if isa.vector_bytes >= CACHE_LINE and not is_float:
        span = BLOCK  # longer ones were slower on Zen 5, even where they fit
    column_bytes = min(problem.tokens, _ITEM_TOKENS) * (4 if is_float else 1)
    span, chunk = 1 << span.bit_length() - 1, _CHUNK_VECTORS * isa.vector_bytes // column_bytes
    return Config(
        choice.panels, choice.tokens, choice.unpack, span, item_rows, _ITEM_TOKENS, choice.prefetch, chunk
    )


def _must_unpack(problem: Problem) -> bool:
    """Some CPUs do a mask and a shift beside the products for nothing, but no table or second piece."""
    scheme = problem.layout.scheme
    has_costly_scales = bool(scheme.group_scales) and problem.tokens > _TOKENS_TO_REPAY_SCALES
    return bool(scheme.codes.table) or scheme.codes.bits.bit_count() > 1 or has_costly_scales


def _float_choices(problem: Problem) -> list[Choice]:
    isa = problem.isa
    panels = 4 if isa.registers > 16 and isa.lanes == 4 else 2
    tile = max(3, panels), isa.registers // 2 // panels
    unpacked = [Choice(*each, True) for each in (tile, (tile[0] + 1, tile[1] - 1), (2, tile[1] + 2))]
    packed = _one_pass(isa, 4, 2, 1, 4)
    return [*unpacked, packed[0]] if problem.tokens > tile[1] else packed

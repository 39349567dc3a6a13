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
from qbench_kernels.cpu import arithmetic, operands
from qbench_kernels.cpu.activations import BLOCK
from qbench_kernels.cpu.plan import Config, Problem, arithmetic_of

_SPAN_BYTES = 20 << 10  # of a band's weights: leaves a 32 KB first-level cache room for the activations
_CHUNK_BYTES = 160 << 10  # of an item's activations, which share the second level with its totals
_SHORT_BLOCK = 32
_CACHED_WEIGHTS = 1 << 19  # fewer may well be in the second-level cache already
_ITEM_TOKENS, _ITEM_ROWS, _ITEM_PRODUCTS = 128, 128, 1 << 22


class Work(enum.StrEnum):
    """The classes of int8 products. A core's own prefetcher copes better with short blocks than with long."""

    ONE_SHORT = "1 token, blocks of 32"
    ONE_LONG = "1 token, longer blocks"
    FEW = "2 to 4 tokens"
    SEVERAL = "5 to 8 tokens"
    DOZENS = "9 to 32 tokens"
    MANY = "33 or more tokens"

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


def choices(isa: Isa, work: Work) -> list[Choice]:
    """What may be best on some CPU. The first serves a machine that has not been probed."""
    has_room, is_wide = isa.registers > 16, isa.vector_bytes >= CACHE_LINE
    if work in (Work.ONE_SHORT, Work.ONE_LONG):
        # Each panel is a stream from memory.
        distances = (1024, 0, 256, 4096) if is_wide else (256, 0, 1024, 4096)
        return [Choice(panels, 1, False, ahead) for panels in (4, 8, 1, 2) for ahead in distances]
    if work in (Work.FEW, Work.SEVERAL):
        tiles = [(2, 4), (4, 4), (1, 4)] if has_room else [(2, 4), (1, 4)]
        if work is Work.SEVERAL:
            tiles = [(1, 8), (2, 8), (3, 4)] if has_room else [(2, 4), (1, 8)]
        # Only one pass has a distance. With more, each prefetches the next span.
        far = 128 * isa.vector_bytes
        return [
            Choice(panels, tokens, False, ahead)
            for panels, tokens in tiles
            for ahead in ((far // panels, far // panels // 4) if tokens == 8 or work is Work.FEW else (far,))
        ]
    tiles = [(3, 4), (2, 6), (2, 4)] if is_wide else [(2, 4), (3, 4)] if has_room else [(2, 4), (2, 5)]
    unpacks_first = work is Work.MANY
    return [Choice(*tile, unpack) for tile in tiles for unpack in (unpacks_first, not unpacks_first)]


def default(problem: Problem, chosen: Choices | None = None) -> Config:
    if problem.precision == "float":
        return configure(problem, _float_choices(problem)[0])
    work = Work.of(problem)
    choice = (chosen or {}).get(work) or choices(problem.isa, work)[0]
    if work in (Work.DOZENS, Work.MANY) and (unpack := _always_or_never_unpack(problem)) is not None:
        choice = replace(choice, unpack=unpack)
    if work is Work.SEVERAL and arithmetic.derive(problem.layout.scheme, problem.isa).moves_sign:
        # Its weights take two registers each, with and without their signs, so a second panel would spill.
        choice = next(each for each in choices(problem.isa, work) if each.panels == 1)
    if work in (Work.ONE_SHORT, Work.ONE_LONG) and problem.rows * problem.cols < _CACHED_WEIGHTS:
        choice = replace(choice, prefetch=0)
    return configure(problem, choice)


def candidates(problem: Problem) -> list[Config]:
    """An unprobed machine's default, every other choice, and changes to the blocking and the work split."""
    first = default(problem)
    others = (
        _float_choices(problem) if problem.precision == "float" else choices(problem.isa, Work.of(problem))
    )
    found = [first, *(configure(problem, choice) for choice in others)]
    found += [replace(first, item_rows=rows) for rows in (first.item_rows // 2, first.item_rows * 4)]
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
    return replace(config, span=1 << span.bit_length() - 1, chunk=_CHUNK_BYTES // column_bytes)


def _always_or_never_unpack(problem: Problem) -> bool | None:
    """Bytes need no unpacking, and a mask and a shift are cheap enough on some CPUs. For those it is None."""
    scheme = problem.layout.scheme
    if scheme.codes.bits == 8:
        return False
    is_costly = scheme.group_scales or scheme.codes.table or scheme.codes.bits.bit_count() > 1
    return True if is_costly else None


def _float_choices(problem: Problem) -> list[Choice]:
    isa = problem.isa
    panels = 4 if isa.registers > 16 and isa.lanes == 4 else 2
    tile = max(3, panels), isa.registers // 2 // panels
    unpacked = [Choice(*each, True) for each in (tile, (tile[0] + 1, tile[1] - 1), (2, tile[1] + 2))]
    far = 128 * isa.vector_bytes
    packed = [Choice(count, 4, False, far // count) for count in (2, 1, 4)]
    return [*unpacked, packed[0]] if problem.tokens > tile[1] else packed

"""One shape and one config, turned into the numbers and kernels that the loop nest runs with."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

from qbench_kernels.codegen import memory, native, tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.isa.step import Step
from qbench_kernels.codegen.tables import Address, Call, Task, in_lines
from qbench_kernels.codegen.vector import CACHE_LINE
from qbench_kernels.cpu import activations, arithmetic, float_activations, loops, loud, microkernel, operands
from qbench_kernels.cpu.float_microkernel import float_microkernel
from qbench_kernels.cpu.layout import Layout
from qbench_kernels.cpu.sweep import Tile

_MOST_TILES_PACED_BY_STRIPS = 8
_MOST_TOKENS_IN_CACHE = 32  # whose records stay in the first level beside a span of weights
# Each item fetches an expert's own activations, sorts their loud values, and writes its last band with no
# arithmetic to hide that. So it takes up to this many rows, if each thread still gets so many items.
_EXPERT_ITEM_ROWS, _EXPERT_ITEMS = 1152, 8


@dataclass(frozen=True)
class Problem:
    isa: Isa
    layout: Layout
    precision: str
    rows: int
    cols: int
    tokens: int
    threads: int

    @property
    def block_size(self) -> int:
        return self.layout.scheme.block_size


@dataclass(frozen=True)
class Config:
    """How to run a problem. Every config runs every shape, and none changes a bit of an int8 result."""

    panels: int  # of a tile
    tokens: int  # of a tile
    unpack: bool  # whether weights are unpacked once into a buffer, or by each tile as it goes
    span: int  # columns of a band's weights that stay in the first-level cache; 0 for all
    item_rows: int  # at most, in a piece of work that a thread takes
    item_tokens: int
    prefetch: int  # bytes ahead, where one tile takes all tokens and reads packed weights
    chunk: int = 0  # columns of an item's activations that stay in the second-level cache; 0 for all


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts of about `most` that cover `total`."""
    return _ceil_div(_ceil_div(total, _ceil_div(total, max(1, most))), multiple) * multiple


def _tiles(problem: Problem, config: Config) -> list[tuple[int, int]]:
    """The tokens and the number of the wide, narrow and short tiles. The short one ends within a step."""
    step = _step(problem, config).tokens
    steps, left_over = divmod(problem.tokens, step)
    count = _ceil_div(steps + bool(left_over), max(1, config.tokens // step))
    narrow, wide_tiles = divmod(steps + bool(left_over), count)
    short = (narrow - 1) * step + left_over if left_over else 0
    return [
        ((narrow + 1) * step, wide_tiles),
        (narrow * step, count - wide_tiles - bool(short)),
        (short, bool(short)),
    ]


def _step(problem: Problem, config: Config) -> Step:
    return (
        problem.isa.step_for(min(config.tokens, problem.tokens))
        if problem.precision == "int8"
        else arithmetic.DOT_PRODUCT
    )


class Plan:
    """A product as two steps: `prepare` turns x into records, and `multiply` reads them.

    Plans with equal `activations` make the same records, so products of one x can share them. With
    `experts`, it is for one of that many that run at once: the matrix may start anywhere in a panel, and
    the tokens come in wide tiles alone.
    """

    def __init__(self, problem: Problem, config: Config, *, experts: int = 0) -> None:
        self.problem, self.isa, layout = problem, problem.isa, problem.layout
        skipped = layout.lanes - 1 if experts and problem.rows % layout.lanes else 0
        self.nest = nest = loops.Nest(
            rows=problem.rows,
            columns=problem.cols,
            tokens=problem.tokens,
            panels=_ceil_div(skipped + problem.rows, layout.lanes),
            panel_bytes=problem.cols // problem.block_size * layout.record_bytes,
            block_shift=problem.block_size.bit_length() - 1,
            packed_bytes=layout.record_bytes,
            tile_panels=config.panels,
            prefetch=config.prefetch,
            strip_bytes=_strip_bytes(layout),
        )
        emit, widest = microkernel_of(problem, config)
        tiles = _tiles(problem, config)
        if experts:
            widest = widest._replace(scatters=True)
            width = widest.tokens + -widest.tokens % widest.step.tokens
            tiles = [(width, _ceil_div(problem.tokens, width)), (0, 0), (0, 0)]
        nest.wide_tokens, nest.wide_tiles = tiles[0]
        nest.narrow_tokens, nest.narrow_tiles = tiles[1]
        nest.short_tokens = tiles[2][0]
        nest.wide_kernel, nest.narrow_kernel, nest.short_kernel = (
            native.address(emit, self.isa, layout, widest._replace(tokens=tokens)) if count else 0
            for tokens, count in tiles
        )
        _choose_operands(nest, problem, config)
        tile_count = sum(count for _, count in tiles)
        _split_work(nest, problem, config, tile_count, experts)
        if problem.precision == "int8":
            _choose_loud(nest, problem, config)

        self.item_tokens: int = nest.item_tiles * max(tokens for tokens, count in tiles if count)
        totals_bytes = self.item_tokens * config.panels * self.isa.vector_bytes  # of a band
        assert totals_bytes <= loud.MOST_TOTALS_BYTES and config.panels <= loops.MOST_PANELS
        bands = nest.item_bands if nest.chunk < nest.columns else 1
        nest.totals_at = in_lines(nest.tile_panels * (nest.span >> nest.block_shift) * nest.unpacked_bytes)
        nest.buckets_at = nest.totals_at + in_lines(bands * totals_bytes)
        blocks, has_lists = _ceil_div(problem.cols, 1 << nest.record_shift), bool(nest.loud)
        buckets = has_lists * blocks + bool(nest.sort)
        self.scratch_bytes: int = nest.buckets_at + buckets * loud.bucket_bytes(self.item_tokens)
        self.bytes_per_token: int = blocks * nest.record_bytes + has_lists * activations.list_bytes(
            problem.cols
        )
        self.records_bytes: int = nest.tokens * self.bytes_per_token
        self.activations = (nest.prepare, nest.columns)
        self.address = ctypes.addressof(nest)
        self._items = nest.row_items * _ceil_div(tile_count, nest.item_tiles)
        self._prepare, self._multiply = (
            native.address(each, self.isa) for each in (loops.prepare, loops.multiply)
        )

    def prepare(self, x: Address, x_stride: Address, records: Address) -> Call:
        """Its units are tokens."""
        return Call(self._prepare, ((tables.ABSOLUTE, self.address), x, x_stride, records), owner=self)

    def multiply(
        self, weights: Address, records: Address, y: Address, bias: Address, owner: object = None
    ) -> Task:
        """A missing bias is at absolute zero. `owner` is that of the weights."""
        given = ((tables.ABSOLUTE, self.address), weights, records, y, bias)
        return Task([Call(self._multiply, given, 1, self.scratch_bytes, (self, owner))], self._items)


def arithmetic_of(problem: Problem, config: Config) -> arithmetic.Arithmetic:
    """Folding takes an operation for each quad, and saves one for every four quads of each token."""
    scheme, isa = problem.layout.scheme, problem.isa
    folds = (config.unpack or min(config.tokens, problem.tokens) > 4) and arithmetic.can_fold(scheme, isa)
    return arithmetic.derive(scheme, isa, folds, _step(problem, config))


def microkernel_of(problem: Problem, config: Config) -> tuple[native.Emitter, Tile]:
    """The one for the widest tiles. The others are the same with fewer tokens."""
    tokens = max(tokens for tokens, count in _tiles(problem, config) if count)
    tile = Tile(config.panels, tokens, config.unpack, _strip_lines(problem, config))
    if problem.precision == "float":
        return float_microkernel, tile
    plan = arithmetic_of(problem, config)
    return microkernel.int8_microkernel, tile._replace(
        folds=plan.folds, step=plan.step, fetches_records=problem.tokens > _MOST_TOKENS_IN_CACHE
    )


def _strip_lines(problem: Problem, config: Config) -> int:
    """Near the speed of memory, hints must come evenly: on Zen 3 a block's at once cost up to a quarter."""
    tiles = sum(count for _, count in _tiles(problem, config))
    if tiles == 1 and not (config.unpack or config.prefetch):
        return 0
    if tiles > _MOST_TILES_PACED_BY_STRIPS:
        return int(problem.precision == "float")
    # Each number of lines is another kernel to compile, so more than three tiles share the kernel for three.
    return _ceil_div(_strip_bytes(problem.layout), min(tiles, 3) * CACHE_LINE)


def _strip_bytes(layout: Layout) -> int:
    return _ceil_div(layout.record_bytes, layout.strips)


def _choose_operands(nest: loops.Nest, problem: Problem, config: Config) -> None:
    isa, layout = problem.isa, problem.layout
    unpack: tuple[Any, ...]
    if problem.precision == "int8":
        plan = arithmetic_of(problem, config)
        record, record_size = activations.record_for(layout.scheme, isa, plan), activations.BLOCK
        unpack = (operands.unpack_ints, isa, layout, plan)
        unpacked_bytes = operands.unpacked_int_bytes(isa, layout, plan)
        nest.prepare = native.address(activations.quantize_token, isa, record)
        nest.record_bytes = record.nbytes
    else:
        unpack, record_size = (operands.unpack_floats, isa, layout), layout.strip_size
        unpacked_bytes = problem.block_size * isa.vector_bytes
        if config.unpack:
            nest.prepare = native.address(float_activations.copy_token, isa, record_size)
            nest.record_bytes = 4 * record_size
        else:
            normalizing = float_activations.normalizing(layout)
            nest.prepare = native.address(float_activations.normalize_token, isa, normalizing)
            nest.record_bytes = normalizing.record_bytes
    nest.record_shift = record_size.bit_length() - 1
    if config.unpack:
        nest.unpack, nest.unpacked_bytes = native.address(*unpack), unpacked_bytes


def _choose_loud(nest: loops.Nest, problem: Problem, config: Config) -> None:
    isa, layout, rows = problem.isa, problem.layout, loud.directory(problem.layout).rows
    method = loud.Method.of(layout.scheme, problem.tokens, nest.item_bands * config.panels)
    nest.loud = native.address(loud.multiply_loud, isa, layout, config.panels, method)
    nest.sort = native.address(loud.sort_by_column, isa, layout) if method.by_column else 0
    nest.directory, nest.directory_stride = memory.address(rows), rows.strides[0]


def _split_work(nest: loops.Nest, problem: Problem, config: Config, tiles: int, experts: int) -> None:
    unit = max(problem.block_size, 1 << nest.record_shift)
    nest.span = _ceil_div(min(config.span or problem.cols, problem.cols), unit) * unit
    segments = _ceil_div(problem.cols, loud.SEGMENT)
    nest.chunk = (
        _even_share(segments, config.chunk // loud.SEGMENT if config.chunk else segments) * loud.SEGMENT
    )

    bands = _ceil_div(nest.panels, config.panels)
    # With fewer bands than threads, the tokens are what can be shared out.
    tiles_each = _ceil_div(tiles, _ceil_div(problem.threads, bands))
    nest.item_tiles = _even_share(
        tiles, min(_ceil_div(config.item_tokens * tiles, problem.tokens), tiles_each)
    )
    item_rows = config.item_rows
    if experts:  # one that is in demand gets more tokens than the average
        nest.item_tiles = _ceil_div(2 * config.item_tokens, nest.wide_tokens)
        shared_out = experts * problem.rows // (_EXPERT_ITEMS * problem.threads)
        item_rows = max(item_rows, min(_EXPERT_ITEM_ROWS, shared_out))
    token_items = _ceil_div(tiles, nest.item_tiles)
    # As many items for each thread, so that none is left to finish alone.
    row_items = _ceil_div(bands, max(1, item_rows // (config.panels * problem.isa.lanes)))
    multiple = problem.threads // math.gcd(problem.threads, experts or 1)
    items = _ceil_div(row_items * token_items, multiple) * multiple
    nest.item_bands = _ceil_div(bands, _ceil_div(items, token_items))
    nest.row_items = _ceil_div(bands, nest.item_bands)

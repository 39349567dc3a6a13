"""One shape and one config, turned into the numbers and kernels that the loop nest runs with."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

from qbench_kernels.codegen import native, tables
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Address, Call, Task, in_lines
from qbench_kernels.cpu import activations, arithmetic, loops, microkernel, operands
from qbench_kernels.cpu.float_microkernel import float_microkernel
from qbench_kernels.cpu.layout import Layout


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
    span: int  # columns that go through the cache together; 0 for all
    item_rows: int  # at most, in a piece of work that a thread takes
    item_tokens: int
    prefetch: int  # bytes ahead, for a tile that reads packed weights


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts of about `most` that cover `total`."""
    return _ceil_div(_ceil_div(total, _ceil_div(total, max(1, most))), multiple) * multiple


def _tile_tokens(problem: Problem, config: Config) -> int:
    """Whole steps, unless there are too few tokens."""
    is_int8 = problem.precision == "int8"
    multiple = problem.isa.step_for(config.tokens).tokens if is_int8 else 1
    return min(problem.tokens, _even_share(problem.tokens, config.tokens, multiple))


class Plan:
    """A product as two steps: `prepare` turns x into records, and `multiply` reads them.

    Plans with equal `activations` make the same records, so products of one x can share them. With
    `experts`, it is for one of that many that run at once: the matrix may start anywhere in a panel, and
    the tokens come in whole tiles.
    """

    def __init__(self, problem: Problem, config: Config, *, experts: int = 0) -> None:
        self.problem, self.isa, layout = problem, problem.isa, problem.layout
        skipped = layout.lanes - 1 if experts and problem.rows % layout.lanes else 0
        self.nest = nest = loops.Nest(
            rows=problem.rows,
            columns=problem.cols,
            tokens=problem.tokens,
            panels=_ceil_div(skipped + problem.rows, layout.lanes),
            blocks=problem.cols // problem.block_size,
            block_size=problem.block_size,
            strips=layout.strips,
            packed_bytes=layout.record_bytes,
            tile_panels=config.panels,
            tile_tokens=_tile_tokens(problem, config),
        )
        _choose_kernels(nest, problem, config, 0 if experts else problem.tokens % nest.tile_tokens)
        _split_work(nest, problem, config, experts)
        nest.totals_at = in_lines(nest.tile_panels * nest.span_blocks * nest.unpacked_bytes)
        totals = nest.item_bands * nest.item_tokens * nest.tile_panels * problem.isa.vector_bytes
        self.scratch_bytes: int = nest.totals_at + totals
        self.records_bytes: int = nest.tokens * nest.blocks * nest.token_bytes
        self.activations = (nest.prepare, nest.columns, nest.tile_tokens)
        self.address = ctypes.addressof(nest)
        self._items = nest.row_items * _ceil_div(nest.tokens, nest.item_tokens)
        self._prepare, self._multiply = (
            native.address(each, self.isa) for each in (loops.prepare, loops.multiply)
        )

    def prepare(self, x: Address, x_stride: Address, records: Address, part: int = 0, parts: int = 1) -> Call:
        """For one of some equal parts of the columns. Its units are tokens."""
        start, stop = (self.nest.blocks * edge // parts for edge in (part, part + 1))
        return Call(
            self._prepare, (*tables.absolute(self.address, start, stop), x, x_stride, records), owner=self
        )

    def multiply(
        self, weights: Address, records: Address, y: Address, bias: Address, owner: object = None
    ) -> Task:
        """A missing bias is at absolute zero. `owner` is that of the weights."""
        given = ((tables.ABSOLUTE, self.address), weights, records, y, bias)
        return Task([Call(self._multiply, given, 1, self.scratch_bytes, (self, owner))], self._items)


def arithmetic_of(problem: Problem, unpack: bool, tile_tokens: int) -> arithmetic.Arithmetic:
    """Folding takes an operation for each quad, and saves one for every four quads of each token."""
    scheme, isa = problem.layout.scheme, problem.isa
    folds = (unpack or tile_tokens > 4) and arithmetic.can_fold(scheme, isa)
    return arithmetic.derive(scheme, isa, folds, isa.step_for(tile_tokens))


def microkernel_of(problem: Problem, config: Config) -> tuple[native.Emitter, microkernel.Tile]:
    """The one for whole tiles. Tokens that are left over get the same with fewer."""
    tokens = _tile_tokens(problem, config)
    tile = microkernel.Tile(config.panels, tokens, config.unpack, 0 if config.unpack else config.prefetch)
    if problem.precision == "float":
        return float_microkernel, tile
    plan = arithmetic_of(problem, config.unpack, tokens)
    return microkernel.int8_microkernel, replace(tile, folds=plan.folds, step=plan.step)


def _choose_kernels(nest: loops.Nest, problem: Problem, config: Config, left_over: int) -> None:
    isa, layout = problem.isa, problem.layout
    unpack: tuple[Any, ...]
    if problem.precision == "int8":
        plan = arithmetic_of(problem, config.unpack, nest.tile_tokens)
        block = activations.quantized_block(layout.scheme, isa, plan)
        unpack = (operands.unpack_ints, isa, layout, plan)
        nest.prepare = native.address(activations.quantize_token, isa, block)
        nest.token_bytes, unpacked_bytes = block.record_bytes, operands.unpacked_int_bytes(isa, layout, plan)
    else:
        unpack = (operands.unpack_floats, isa, layout)
        unpacked_bytes = nest.block_size * isa.vector_bytes
        if config.unpack:
            nest.prepare = native.address(activations.copy_token, isa, layout.strip_size)
            nest.token_bytes = 4 * nest.block_size
        else:
            record = activations.normalizing(layout)
            nest.prepare = native.address(activations.normalize_token, isa, record)
            nest.token_bytes = layout.strips * record.record_bytes
    if config.unpack:
        nest.unpack, nest.unpacked_bytes = native.address(*unpack), unpacked_bytes
    emit, tile = microkernel_of(problem, config)
    nest.kernel = native.address(emit, isa, layout, tile)
    nest.last_kernel = native.address(emit, isa, layout, replace(tile, tokens=left_over or tile.tokens))


def _split_work(nest: loops.Nest, problem: Problem, config: Config, experts: int) -> None:
    bands = _ceil_div(nest.panels, config.panels)
    nest.span_blocks = _even_share(nest.blocks, (config.span or problem.cols) // nest.block_size)
    # With fewer bands than threads, the tokens are what can be shared out.
    tokens_each = _ceil_div(problem.tokens, _ceil_div(problem.threads, bands))
    nest.item_tokens = _even_share(problem.tokens, min(config.item_tokens, tokens_each), nest.tile_tokens)
    if experts:  # one that is in demand gets more tokens than the average
        nest.item_tokens = _ceil_div(2 * config.item_tokens, nest.tile_tokens) * nest.tile_tokens
    token_items = _ceil_div(problem.tokens, nest.item_tokens)
    # As many items for each thread, so that none is left to finish alone.
    row_items = _ceil_div(bands, max(1, config.item_rows // (config.panels * problem.isa.lanes)))
    multiple = problem.threads // math.gcd(problem.threads, experts or 1)
    items = _ceil_div(row_items * token_items, multiple) * multiple
    nest.item_bands = _ceil_div(bands, _ceil_div(items, token_items))
    nest.row_items = _ceil_div(bands, nest.item_bands)

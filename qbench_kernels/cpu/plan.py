"""One shape and one config, turned into the numbers and kernels that the loop nest runs with."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from qbench_kernels.codegen import memory, native, parallel
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import CACHE_LINE
from qbench_kernels.cpu import activations, loops, microkernel, operands
from qbench_kernels.cpu.float_microkernel import float_microkernel
from qbench_kernels.cpu.layout import Layout

# Prepared activations beyond this wait for the next token block, so that scratch stays small and in cache.
_TOKEN_BLOCK_BYTES = 8 << 20
# Below these sizes, waking other threads costs more than they save.
_PARALLEL_PRODUCTS = 1 << 19
_PARALLEL_ACTIVATIONS = 1 << 15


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


class Plan:
    """Generated code can run one too: `loops.multiply` takes `address`, and `scratch_bytes` of scratch.

    A run leaves the quantized x at the start of the scratch. With `prepared`, a plan takes it from there,
    which is right if the last plan on that scratch had the same `activations`, and those are not None.
    """

    def __init__(self, problem: Problem, config: Config, *, prepared: bool = False) -> None:
        layout = problem.layout
        self._nest = nest = loops.Nest(
            rows=problem.rows,
            columns=problem.cols,
            tokens=problem.tokens,
            panels=_ceil_div(problem.rows, layout.lanes),
            block_size=layout.scheme.block_size,
            strip_size=layout.strip_size,
            packed_bytes=layout.record_bytes,
            tile_panels=config.panels,
            tile_tokens=_even_share(problem.tokens, config.tokens),
        )
        _choose_kernels(nest, problem, config)
        _split_work(nest, problem, config)
        self.scratch_bytes = _lay_out_scratch(nest, problem)
        is_whole = nest.block_tokens >= nest.tokens
        self.activations = (nest.prepare, nest.columns, nest.tokens, nest.tile_tokens) if is_whole else None
        if prepared:
            nest.prepare = 0
        self.address, self._entry = ctypes.addressof(nest), native.function(loops.multiply, problem.isa)

    def run(self, weights: int, x: int, x_stride: int, y: int, bias: int) -> None:
        """Multiply, without the GIL. The addresses are of panels and of float32; `bias` may be zero."""
        self._entry(self.address, weights, x, x_stride, y, bias, memory.scratch(self.scratch_bytes))


def _choose_kernels(nest: loops.Nest, problem: Problem, config: Config) -> None:
    isa, layout = problem.isa, problem.layout
    if problem.precision == "int8":
        block = activations.quantized_block(layout.scheme, isa)
        emit_tile, emit_unpack = microkernel.int8_microkernel, operands.unpack_ints
        nest.prepare = native.address(activations.quantize_token, isa, block)
        nest.token_bytes, unpacked_bytes = block.record_bytes, operands.unpacked_int_bytes(isa, layout)
    else:
        emit_tile, emit_unpack = float_microkernel, operands.unpack_floats
        unpacked_bytes = nest.block_size * isa.vector_bytes
        if config.unpack:
            nest.prepare = native.address(activations.copy_token, isa, layout.strip_size)
            nest.token_bytes = 4 * nest.block_size
        else:
            record = activations.normalizing(layout)
            nest.prepare = native.address(activations.normalize_token, isa, record)
            nest.token_bytes = layout.strips * record.record_bytes
    if config.unpack:
        nest.unpack, nest.unpacked_bytes = native.address(emit_unpack, isa, layout), unpacked_bytes

    def tile_for(tokens: int) -> int:
        shape = microkernel.Tile(
            config.panels, tokens, config.unpack, 0 if config.unpack else config.prefetch
        )
        return native.address(emit_tile, isa, layout, shape)

    nest.tile = tile_for(nest.tile_tokens)
    nest.last_tile = tile_for(problem.tokens % nest.tile_tokens or nest.tile_tokens)
    nest.parallel_for, (nest.team, nest.work) = parallel.parallel_for(isa), parallel.launcher(isa)
    nest.prepare_task = native.address(loops.prepare_task, isa)
    nest.multiply_task = native.address(loops.multiply_task, isa)


def _split_work(nest: loops.Nest, problem: Problem, config: Config) -> None:
    blocks, bands = problem.cols // nest.block_size, _ceil_div(nest.panels, config.panels)
    activations = problem.tokens * problem.cols
    nest.threads = problem.threads if activations * problem.rows >= _PARALLEL_PRODUCTS else 1
    nest.prepare_threads = nest.threads if activations >= _PARALLEL_ACTIVATIONS else 1
    nest.span_blocks = _even_share(blocks, (config.span or problem.cols) // nest.block_size)

    fitting = max(1, _TOKEN_BLOCK_BYTES // (blocks * nest.token_bytes))
    # With fewer bands than threads, the tokens are what can be shared out.
    tokens_each = _ceil_div(problem.tokens, _ceil_div(nest.threads, bands))
    nest.item_tokens = _even_share(
        problem.tokens, min(config.item_tokens, fitting, tokens_each), nest.tile_tokens
    )
    token_items = min(max(1, fitting // nest.item_tokens), _ceil_div(problem.tokens, nest.item_tokens))
    nest.block_tokens = token_items * nest.item_tokens
    # As many items for each thread, so that none is left to finish alone.
    row_items = _ceil_div(bands, max(1, config.item_rows // (config.panels * problem.isa.lanes)))
    items = _ceil_div(row_items * token_items, nest.threads) * nest.threads
    nest.item_bands = _ceil_div(bands, _ceil_div(items, token_items))


def _lay_out_scratch(nest: loops.Nest, problem: Problem) -> int:
    def in_lines(nbytes: int) -> int:
        return _ceil_div(nbytes, 2 * CACHE_LINE) * 2 * CACHE_LINE  # lines are fetched in pairs

    totals = nest.item_bands * nest.item_tokens * nest.tile_panels * problem.isa.vector_bytes
    nest.slots_at = in_lines(nest.block_tokens * problem.cols // nest.block_size * nest.token_bytes)
    nest.totals_at = in_lines(nest.tile_panels * nest.span_blocks * nest.unpacked_bytes)
    nest.slot_bytes = nest.totals_at + in_lines(totals)
    return int(nest.slots_at + nest.threads * nest.slot_bytes)

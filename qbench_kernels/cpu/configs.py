"""The config that a problem gets untuned, and those that a tuner should try.

Tile shapes follow from the register count and the vector width, so that no instruction set is named.
"""

from __future__ import annotations

from dataclasses import replace

from qbench_kernels.codegen.vector import CACHE_LINE
from qbench_kernels.cpu import operands
from qbench_kernels.cpu.plan import Config, Problem, arithmetic_of

_UNPACKED_BYTES = 20 << 10  # of a tile's span: leaves a 32 KB first-level cache room for the activations
# Ahead, summed over a tile's panels. Half as far leaves the arithmetic of several tokens waiting for memory.
_PREFETCH_VECTORS = 128
_NEAR_PREFETCH_BYTES, _FAR_PREFETCH_BYTES = 256, 4096
_SHORT_BLOCK = 32
_CACHED_WEIGHTS = 1 << 19  # fewer may well be in the second-level cache already
_FEW_TOKENS = 8
_ITEM_TOKENS, _ITEM_ROWS, _ITEM_PRODUCTS = 128, 128, 1 << 22


def default(problem: Problem) -> Config:
    if _pays_to_unpack(problem):
        return _unpacked(problem, *_gemm_tile(problem))
    return _packed(problem, *_gemv_tile(problem))


def candidates(problem: Problem) -> list[Config]:
    """The default first. Each of the others changes its tile, blocking, prefetch or split of the work."""
    first = default(problem)
    panels, tokens = _gemm_tile(problem)
    found = [
        first,
        replace(first, item_rows=first.item_rows // 2),
        replace(first, item_rows=first.item_rows * 4),
    ]
    if first.unpack:
        shapes = [(max(1, panels // 2), 2 * tokens), (panels + 1, tokens - 1), (panels, tokens + 1)]
        shapes += [(panels, tokens + 2)] if problem.isa.registers > 16 else []
        found += [_unpacked(problem, *shape) for shape in shapes]
        found += [replace(first, span=span) for span in (first.span // 2, first.span * 2)]
        found.append(replace(_packed(problem, *_gemv_tile(problem)), span=2048))
    else:
        counts = {min(problem.tokens, count) for count in (4, 8)}
        found += [
            _packed(problem, count, each)
            for each in sorted(counts)
            for count in (1, 2, 4)
            if count * each <= problem.isa.registers // 2
        ]
        found += [replace(first, prefetch=distance) for distance in (0, 2048, 16 << 10)]
        found += [_unpacked(problem, panels, tokens)] if problem.tokens > 4 else []
    found += [
        replace(first, item_tokens=count) for count in (64, 256) if problem.tokens > max(64, count // 2)
    ]
    return list(dict.fromkeys(found))


def _is_wide(problem: Problem) -> bool:
    return problem.isa.vector_bytes >= CACHE_LINE


def _pays_to_unpack(problem: Problem) -> bool:
    if problem.precision == "float":
        return problem.tokens > _gemm_tile(problem)[1]
    if not _is_wide(problem):
        return problem.tokens > 2 * _FEW_TOKENS
    # Zen masks and shifts on pipes that the dot products leave idle. Only more work is soon worth saving.
    is_costly = (
        arithmetic_of(problem, Config(1, 1, True, 0, 0, 0, 0)).folds or problem.layout.scheme.codes.bits == 6
    )
    return problem.tokens > 4 * _FEW_TOKENS if is_costly else problem.tokens >= 8 * _FEW_TOKENS


def _gemm_tile(problem: Problem) -> tuple[int, int]:
    """Panels and tokens for unpacked weights."""
    isa = problem.isa
    if problem.precision == "float":
        panels = 4 if isa.registers > 16 and isa.lanes == 4 else 2
        return max(3, panels), isa.registers // 2 // panels
    return 2, 4  # with 32 registers, a cell's accumulator, sum and total then each have one


def _gemv_tile(problem: Problem) -> tuple[int, int]:
    """Panels and tokens for packed weights: all of a few tokens at once, so that each is unpacked once.

    Each panel is a stream from memory, and on Zen 3 four of them are read up to 1.4 times as fast as one.
    """
    if problem.precision == "float":
        return 2, 4
    if _is_wide(problem) or problem.tokens > 4:
        return 1, _FEW_TOKENS
    return (4, 2) if problem.tokens == 1 else (2, 4)


def _packed(problem: Problem, panels: int, tokens: int) -> Config:
    prefetch = _PREFETCH_VECTORS * problem.isa.vector_bytes // panels
    if problem.tokens == 1 and problem.precision == "int8":
        prefetch = _prefetch_for_one_token(problem)
    # Each item starts its streams cold, which calls for long ones. Shorter ones even out the threads.
    long_item = _ITEM_PRODUCTS // (problem.cols * problem.tokens)
    return Config(panels, tokens, False, 0, max(_ITEM_ROWS, long_item), _ITEM_TOKENS, prefetch)


def _prefetch_for_one_token(problem: Problem) -> int:
    """With so little arithmetic, the core's own prefetcher mostly keeps ahead, and far hints get in its way.

    In a single stream of long blocks it falls behind: on Zen 5, hints make Q4_K 1.4 times as fast.
    """
    if problem.rows * problem.cols < _CACHED_WEIGHTS:
        return 0
    if not _is_wide(problem):
        return _NEAR_PREFETCH_BYTES
    return _FAR_PREFETCH_BYTES if problem.layout.scheme.block_size > _SHORT_BLOCK else 0


def _unpacked(problem: Problem, panels: int, tokens: int) -> Config:
    isa, layout = problem.isa, problem.layout
    block_bytes = problem.block_size * isa.vector_bytes
    if problem.precision == "int8":
        block_bytes = operands.unpacked_int_bytes(
            isa, layout, arithmetic_of(problem, Config(1, tokens, True, 0, 0, 0, 0))
        )
    span = max(1, _UNPACKED_BYTES // (panels * block_bytes)) * problem.block_size
    return Config(panels, tokens, True, span, _ITEM_ROWS, _ITEM_TOKENS, 0)

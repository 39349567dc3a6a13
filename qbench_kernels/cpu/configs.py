"""The config that a problem gets untuned, and those that a tuner should try.

Tile shapes follow from the register count and the vector width, so that no instruction set is named.
"""

from __future__ import annotations

from dataclasses import replace

from qbench_kernels.codegen.vector import CACHE_LINE
from qbench_kernels.cpu import operands
from qbench_kernels.cpu.plan import Config, Problem

_UNPACKED_BYTES = 20 << 10  # of a tile's span: leaves a 32 KB first-level cache room for the activations
_PREFETCH_BYTES_PER_LANE = 288  # ahead, summed over a tile's panels
_FEW_TOKENS = 8
_ITEM_TOKENS = 128


def default(problem: Problem) -> Config:
    panels, tokens = _gemm_tile(problem)
    if problem.tokens > (_FEW_TOKENS if problem.precision == "int8" else tokens):
        return _unpacked(problem, panels, tokens)
    return _packed(problem, *_gemv_tile(problem))


def candidates(problem: Problem) -> list[Config]:
    """The default first. Each of the others changes its tile, blocking, prefetch or split of the work."""
    first = default(problem)
    panels, tokens = _gemm_tile(problem)
    found = [first, replace(first, item_rows=first.item_rows // 2), replace(first, item_rows=512)]
    if first.unpack:
        shapes = [(max(1, panels // 2), tokens), (panels + 1, tokens - 1), (panels, tokens + 1)]
        shapes += [(panels, tokens // 2)] if tokens > 4 else []
        found += [_unpacked(problem, *shape) for shape in shapes]
        found += [replace(first, span=span) for span in (first.span // 2, first.span * 2)]
        found += [replace(first, item_tokens=count) for count in (64, 256) if problem.tokens > count // 2]
        found.append(replace(_packed(problem, *_gemv_tile(problem)), span=2048))
    else:
        counts = {min(problem.tokens, count) for count in (4, 8)}
        found += [
            _packed(problem, count, each)
            for each in sorted(counts)
            for count in (1, 2, 4, 6)
            if count * each <= panels * tokens
        ]
        found += [replace(first, prefetch=distance) for distance in (0, 512, 2048)]
        found += [_unpacked(problem, panels, tokens)] if problem.tokens > 4 else []
    return list(dict.fromkeys(found))


def _gemm_tile(problem: Problem) -> tuple[int, int]:
    """Panels and tokens for unpacked weights. Integer accumulators get half of the registers."""
    isa = problem.isa
    panels = 4 if isa.registers > 16 and isa.lanes == 4 else 2
    tokens = isa.registers // 2 // panels
    return max(3, panels) if problem.precision == "float" else panels, tokens


def _gemv_tile(problem: Problem) -> tuple[int, int]:
    """Panels and tokens for packed weights: all of a few tokens at once, so that each is unpacked once."""
    if problem.precision == "float":
        return 2, 4
    if problem.tokens <= 2 and not _outruns_prefetcher(problem):
        return 4, 2
    return (2, 4) if problem.tokens <= 4 else (1, _FEW_TOKENS)


def _outruns_prefetcher(problem: Problem) -> bool:
    """Zen 5, with 512-bit vectors, gains from hints. Zen 3 does better with more streams and none."""
    return problem.isa.vector_bytes >= CACHE_LINE


def _packed(problem: Problem, panels: int, tokens: int) -> Config:
    has_few_streams = panels == 1 or problem.precision == "float"
    wanted = has_few_streams or _outruns_prefetcher(problem)
    prefetch = _PREFETCH_BYTES_PER_LANE * problem.isa.lanes // panels if wanted else 0
    return Config(panels, tokens, False, 0, 128, _ITEM_TOKENS, prefetch)


def _unpacked(problem: Problem, panels: int, tokens: int) -> Config:
    isa, layout = problem.isa, problem.layout
    size = layout.scheme.block_size
    as_ints = problem.precision == "int8"
    block_bytes = operands.unpacked_int_bytes(isa, layout) if as_ints else size * isa.vector_bytes
    span = max(1, _UNPACKED_BYTES // (panels * block_bytes)) * size
    return Config(panels, tokens, True, span, 128, _ITEM_TOKENS, 0)

"""Launching the Triton kernels, on the current device and stream. Most functions are those of `plain`."""

from __future__ import annotations

import functools

import torch

from qbench_kernels.cuda import configs, kernels, plain, tensor_cores
from qbench_kernels.cuda.configs import WARP, Config, Gpu, Matmul, Matvec, Problem
from qbench_kernels.cuda.launch import Launch
from qbench_kernels.cuda.layout import PANEL_ROWS
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.cuda.unit import constants

SCRATCH_BYTES = 256 << 20  # of decoded weights; much less would leave cuBLAS too few tiles
_MOST_REGISTERS = 255
_SUM_BLOCK = 256


def decode(matrix: Packed, dtype: torch.dtype) -> torch.Tensor:
    return _decode(matrix, None, matrix.rows, len(matrix.data), dtype)


def gather(matrix: Packed, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _decode(matrix, ids, len(ids), len(ids), dtype)


def multiply(
    x: torch.Tensor,
    matrix: Packed,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    problem: Problem,
    config: Config,
) -> None:
    prepare(matrix, problem, config)(x, bias, y)


def prepare(matrix: Packed, problem: Problem, config: Config) -> plain.Product:
    """The product for this many tokens, with all worked out that does not depend on the tensors."""
    rows, tokens, data = matrix.rows, problem.tokens, matrix.data
    if isinstance(config, Matvec):
        matvec = _matvec(matrix, rows, tokens, 1, config)
        return lambda x, bias, y: matvec(x, data, bias, None, y)
    if not isinstance(config, Matmul):
        return functools.partial(_decode_and_multiply, matrix)
    (splits, steps), size = config.split(problem), tokens * rows
    matmul = _matmul(matrix, rows, tokens, 1, config, problem.gpu, splits, steps)
    if splits == 1:
        unused = data.new_empty(0, dtype=torch.float32)
        return lambda x, bias, y: matmul(x, data, bias, None, None, y, unused)
    grid = (-(-size // _SUM_BLOCK), 1)
    add_splits = Launch(tensor_cores.add_splits, grid, rows, size, splits, configs.MOST_SPLITS, _SUM_BLOCK)

    def multiply_in_splits(x: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
        partial = data.new_empty(splits * size, dtype=torch.float32)  # not kept: streams must not share it
        matmul(x, data, bias, None, None, y, partial)
        add_splits(partial, bias, y)

    return multiply_in_splits


def _decode_and_multiply(matrix: Packed, x: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    plain.multiply(x, matrix, bias, y, decode, SCRATCH_BYTES // x.element_size())


def multiply_transposed(grad: torch.Tensor, matrix: Packed) -> torch.Tensor:
    return plain.multiply_transposed(grad, matrix, decode, SCRATCH_BYTES // grad.element_size())


def multiply_experts(
    x: torch.Tensor, matrix: Packed, ids: torch.Tensor, y: torch.Tensor, gpu: Gpu, config: Matvec | Matmul
) -> None:
    (count, rows), slots = y.shape, len(y) // len(x)
    if isinstance(config, Matvec):
        _matvec(matrix, rows, count, slots, config)(x, matrix.data, None, ids, y)
        return
    tile_ids, order = _group(ids, matrix.rows // rows, config.tokens)
    matmul = _matmul(matrix, rows, len(order), slots, config, gpu, 1, configs.chunks(matrix.layout.cols))
    matmul(x, matrix.data, None, tile_ids, order, y, y.new_empty(0, dtype=torch.float32))


def _group(ids: torch.Tensor, experts: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Deal the positions of `ids` into tiles of one expert each: the tiles' experts, and their positions.

    There are as many tiles as any ids could need, filled up with -1. Bad ids count as one more expert.
    """
    tiles = len(ids) // size + experts + 1
    sorted_ids, positions = ids.masked_fill(ids < 0, experts).clamp_(max=experts).sort()
    bounds = torch.searchsorted(sorted_ids, torch.arange(experts + 2, device=ids.device))
    counts = (bounds.diff() + size - 1) // size
    ends = counts.cumsum(0)
    places = torch.arange(len(ids), device=ids.device) + ((ends - counts) * size - bounds[:-1])[sorted_ids]
    order = ids.new_full((tiles * size,), -1).scatter_(0, places, positions)
    return torch.searchsorted(ends, torch.arange(tiles, device=ids.device), right=True), order


def _panels(matrix: Packed, rows: int) -> int:
    """The most panels that a run of `rows` rows touches, if it starts at a multiple of `rows`."""
    ahead = matrix.first if rows == matrix.rows or rows % PANEL_ROWS == 0 else PANEL_ROWS - 1
    return -(-(ahead + rows) // PANEL_ROWS)


def _matvec(matrix: Packed, rows: int, tokens: int, slots: int, config: Matvec) -> Launch:
    return Launch(
        kernels.matvec,
        (tokens * -(-_panels(matrix, rows) // config.panels), 1),
        *(matrix.first, rows, tokens, matrix.rows // rows, slots),
        *(constants(matrix.layout), config.panels, config.warps * WARP),
        num_warps=config.warps,
        num_stages=1,
    )


def _matmul(
    matrix: Packed, rows: int, tokens: int, slots: int, config: Matmul, gpu: Gpu, splits: int, steps: int
) -> Launch:
    tiles = -(-tokens // config.tokens) * -(-_panels(matrix, rows) * PANEL_ROWS // config.rows)
    dots = config.dots(gpu)
    return Launch(
        tensor_cores.matmul,
        (tiles, splits),
        *(matrix.first, rows, tokens, matrix.rows // rows, slots, steps),
        *(constants(matrix.layout), config.rows, config.tokens // dots, dots, config.run(gpu)),
        num_warps=config.warps,
        num_stages=config.stages,
        # Given no limit, the assembler picks a lower one of its own, and spills to keep it.
        maxnreg=_MOST_REGISTERS if config.tokens > 16 else None,
    )


def _decode(
    matrix: Packed, ids: torch.Tensor | None, rows: int, lines: int, dtype: torch.dtype
) -> torch.Tensor:
    """Each program is one warp, which needs no barrier to line its weights up for the store."""
    out = matrix.data.new_empty((rows, matrix.layout.cols), dtype=dtype)
    grid, arguments = (lines * -(-matrix.layout.units // WARP), 1), (constants(matrix.layout), WARP)
    Launch(kernels.decode, grid, matrix.first, matrix.rows, *arguments, num_warps=1)(matrix.data, ids, out)
    return out

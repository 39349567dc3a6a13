"""Launching the Triton kernels, on the current device and stream. The functions are those of `plain`."""

from __future__ import annotations

import torch

from qbench_kernels.cuda import configs, kernels, plain
from qbench_kernels.cuda.configs import WARP, Config, Gpu, Matmul, Matvec, Problem
from qbench_kernels.cuda.layout import PANEL_ROWS
from qbench_kernels.cuda.packed import Packed
from qbench_kernels.cuda.unit import constants

SCRATCH_BYTES = 256 << 20  # of decoded weights; much less would leave cuBLAS too few tiles
_MOST_REGISTERS = 255
_SUM_BLOCK = 256
_GROUPED_FROM = 2  # tokens for the average expert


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
    if isinstance(config, Matvec):
        _matvec(x, matrix, bias, None, y, config)
    elif isinstance(config, Matmul):
        splits, steps = config.split(problem)
        if splits == 1:
            _matmul(x, matrix, bias, None, None, y, config, problem.gpu, steps)
            return
        partial = y.new_empty((splits, *y.shape), dtype=torch.float32)
        _matmul(x, matrix, None, None, None, partial, config, problem.gpu, steps)
        kernels.add_splits[(-(-y.numel() // _SUM_BLOCK),)](
            partial, bias, y, matrix.rows, y.numel(), splits, _SUM_BLOCK, enable_fp_fusion=True
        )
    else:
        plain.multiply(x, matrix, bias, y, decode, SCRATCH_BYTES // x.element_size())


def multiply_transposed(grad: torch.Tensor, matrix: Packed) -> torch.Tensor:
    return plain.multiply_transposed(grad, matrix, decode, SCRATCH_BYTES // grad.element_size())


def multiply_experts(x: torch.Tensor, matrix: Packed, ids: torch.Tensor, y: torch.Tensor, gpu: Gpu) -> None:
    (count, rows), cols, is_float32 = y.shape, matrix.layout.cols, x.dtype is torch.float32
    experts = matrix.rows // rows
    if count < _GROUPED_FROM * experts * (8 if is_float32 else 1):
        _matvec(x, matrix, None, ids, y, configs.default_matvec(Problem(gpu, rows, cols, count, is_float32)))
        return
    config = configs.default_matmul(Problem(gpu, rows, cols, count // experts, is_float32))
    tile_ids, order = _group(ids, experts, config.tokens)
    _matmul(x, matrix, None, tile_ids, order, y, config, gpu, configs.chunks(cols))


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


def _matvec(
    x: torch.Tensor,
    matrix: Packed,
    bias: torch.Tensor | None,
    ids: torch.Tensor | None,
    y: torch.Tensor,
    config: Matvec,
) -> None:
    tokens, rows = y.shape
    kernels.matvec[(tokens * -(-_panels(matrix, rows) // config.panels),)](
        *(x, matrix.data, bias, ids, y),
        *(matrix.first, rows, tokens, matrix.rows // rows, tokens // len(x)),
        *(constants(matrix.layout), config.panels, config.warps * WARP),
        num_warps=config.warps,
        num_stages=1,
        enable_fp_fusion=True,
    )


def _matmul(
    x: torch.Tensor,
    matrix: Packed,
    bias: torch.Tensor | None,
    ids: torch.Tensor | None,
    order: torch.Tensor | None,
    y: torch.Tensor,
    config: Matmul,
    gpu: Gpu,
    steps: int,
) -> None:
    count, rows = y.shape[-2:]
    tokens = count if order is None else len(order)
    tiles = -(-tokens // config.tokens) * -(-_panels(matrix, rows) * PANEL_ROWS // config.rows)
    kernels.matmul[(tiles, y.numel() // (count * rows))](
        *(x, matrix.data, bias, ids, order, y),
        *(matrix.first, rows, tokens, matrix.rows // rows, count // len(x)),
        *(constants(matrix.layout), config.rows, config.tokens, config.run(gpu), steps),
        num_warps=config.warps,
        num_stages=config.stages,
        # Given no limit, the assembler picks a lower one of its own, and spills to keep it.
        maxnreg=_MOST_REGISTERS if config.tokens > 16 else None,
        enable_fp_fusion=True,
    )


def _decode(
    matrix: Packed, ids: torch.Tensor | None, rows: int, lines: int, dtype: torch.dtype
) -> torch.Tensor:
    """Each program is one warp, which needs no barrier to line its weights up for the store."""
    out = matrix.data.new_empty((rows, matrix.layout.cols), dtype=dtype)
    kernels.decode[(lines * -(-matrix.layout.units // WARP),)](
        *(matrix.data, ids, out, matrix.first, matrix.rows, constants(matrix.layout), WARP),
        num_warps=1,
        enable_fp_fusion=True,
    )
    return out

"""Which kernel runs a problem, and in what tiles: the default, and the candidates for the tuner.

The defaults follow from instruction counts and the GPU's size. Every config runs every shape.
"""

from __future__ import annotations

from dataclasses import dataclass

from qbench_kernels.cuda.layout import CHUNK_UNITS, PANEL_ROWS, UNIT

WARP = 32
_MOST_FUSED_TOKENS = 256  # beyond this, cuBLAS repays the trip of the decoded weights through memory
_MOST_FLOAT32_TOKENS = 16  # of the matrix-vector kernel: float32 has no tensor cores to turn to
_FEWEST_STEPS = 4  # in a split, or the pipeline would spend its time filling
_MOST_SPLITS = 16
_WARPS_PER_PROCESSOR = 24  # enough of the matrix-vector kernel's to keep memory busy


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90
    processors: int


@dataclass(frozen=True)
class Problem:
    gpu: Gpu
    rows: int
    cols: int
    tokens: int
    is_float32: bool


@dataclass(frozen=True)
class Matvec:
    """Each program takes one token and a few panels, and its warps share their columns."""

    warps: int
    panels: int = 1


@dataclass(frozen=True)
class Matmul:
    """Each warp takes 32 rows and `tokens` tokens. Columns are split to give each processor `programs`."""

    warps: int
    tokens: int
    stages: int
    programs: int

    @property
    def rows(self) -> int:
        return self.warps * WARP * PANEL_ROWS // CHUNK_UNITS

    def split(self, problem: Problem) -> tuple[int, int]:
        """The number of splits, and the chunks in each."""
        tiles = -(-problem.rows // self.rows) * -(-problem.tokens // self.tokens)
        total = chunks(problem.cols)
        wanted = min(self.programs * problem.gpu.processors // tiles, total // _FEWEST_STEPS, _MOST_SPLITS)
        steps = -(-total // max(1, wanted))
        return -(-total // steps), steps

    def run(self, gpu: Gpu) -> int:
        """The consecutive columns that a thread holds: Hopper's four-warp instruction fixes them at two."""
        return 2 if gpu.capability // 10 == 9 and self.warps % 4 == 0 else 8


@dataclass(frozen=True)
class Decode:
    """Decode into scratch memory, and call cuBLAS."""


Config = Matvec | Matmul | Decode


def chunks(cols: int) -> int:
    return -(-cols // (CHUNK_UNITS * UNIT))


def default(problem: Problem) -> Config:
    if problem.tokens <= (_MOST_FLOAT32_TOKENS if problem.is_float32 else 1):
        return default_matvec(problem)
    if problem.is_float32 or problem.tokens > _MOST_FUSED_TOKENS:
        return Decode()
    return default_matmul(problem)


def default_matvec(problem: Problem) -> Matvec:
    """The fewest warps that fill the GPU, since each pays for a sum across its threads."""
    programs, units = -(-problem.rows // PANEL_ROWS) * problem.tokens, problem.cols // UNIT
    for warps in (1, 2):
        if programs * warps >= _WARPS_PER_PROCESSOR * problem.gpu.processors or warps * WARP >= units:
            return Matvec(warps)
    return Matvec(4)


def default_matmul(problem: Problem) -> Matmul:
    if problem.is_float32:
        return Matmul(warps=1, tokens=8, stages=2, programs=8)  # more tokens spill registers
    tokens = next((tokens for tokens in (16, 32) if problem.tokens <= tokens), 64)
    return Matmul(warps=4, tokens=tokens, stages=3, programs=3 if tokens == 16 else 2)


def candidates(problem: Problem) -> list[Config]:
    """The default comes first."""
    found: list[Config] = [default(problem)]
    if problem.tokens <= (2 * _MOST_FLOAT32_TOKENS if problem.is_float32 else 2):
        found += [Matvec(1), Matvec(2), Matvec(4), Matvec(4, panels=2)]
    if problem.is_float32:
        found += [default_matmul(problem)] * (problem.tokens > 4)
    else:
        tokens = default_matmul(problem).tokens
        shapes = [(4, 3, 2), (4, 3, 3)]
        if tokens == 16:
            shapes += [(4, 4, 2), (4, 4, 3), (2, 4, 4), (2, 4, 6)]
        if tokens == 64:
            shapes += [(8, 2, 1)]
        found += [Matmul(warps, tokens, stages, programs) for warps, stages, programs in shapes]
    found += [Decode()] * (problem.tokens > 16)
    return list(dict.fromkeys(found))

"""Which kernel runs a problem, and in what tiles: the default, and the candidates for the tuner.

The defaults follow from instruction counts and the GPU's size. Every config runs every shape.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from qbench_kernels.cuda.layout import CHUNK_UNITS, PANEL_ROWS, UNIT

WARP = 32
_MOST_FUSED_TOKENS = 256  # beyond this, cuBLAS repays the trip of the decoded weights through memory
_MOST_MATVEC_TOKENS = 16  # where there are no tensor cores to turn to: in float32, and on a T4
_WIDEST_DOT = 32  # in tokens, but for Hopper
_GROUPED_FROM = 2  # tokens for the average expert
_FEWEST_STEPS = 4  # in a split, or the pipeline would spend its time filling
MOST_SPLITS = 16
_WARPS_PER_PROCESSOR = 24  # enough of the matrix-vector kernel's to keep memory busy


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90
    processors: int

    @property
    def has_matmul(self) -> bool:
        """Whether the tensor-core kernel runs, whose instructions sm_75 lacks."""
        return self.capability >= 80

    @property
    def is_hopper(self) -> bool:
        return self.capability // 10 == 9


@dataclass(frozen=True)
class Problem:
    gpu: Gpu
    rows: int
    cols: int
    tokens: int
    is_float32: bool

    @property
    def has_tensor_cores(self) -> bool:
        return self.gpu.has_matmul and not self.is_float32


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
        wanted = min(self.programs * problem.gpu.processors // tiles, total // _FEWEST_STEPS, MOST_SPLITS)
        steps = -(-total // max(1, wanted))
        return -(-total // steps), steps

    def run(self, gpu: Gpu) -> int:
        """The consecutive columns that a thread holds: Hopper's four-warp instruction fixes them at two."""
        return 2 if self._is_wgmma(gpu) else 8

    def dots(self, gpu: Gpu) -> int:
        """Triton would share a wider product's tokens among warps, which would all decode the same rows."""
        return 1 if self._is_wgmma(gpu) else -(-self.tokens // _WIDEST_DOT)

    def _is_wgmma(self, gpu: Gpu) -> bool:
        return gpu.is_hopper and self.warps % 4 == 0


@dataclass(frozen=True)
class Decode:
    """Decode into scratch memory, and call cuBLAS."""


Config = Matvec | Matmul | Decode


def chunks(cols: int) -> int:
    return -(-cols // (CHUNK_UNITS * UNIT))


def default(problem: Problem) -> Config:
    if problem.tokens <= (1 if problem.has_tensor_cores else _MOST_MATVEC_TOKENS):
        return default_matvec(problem)
    if not problem.has_tensor_cores or problem.tokens > _MOST_FUSED_TOKENS:
        return Decode()
    return default_matmul(problem)


def default_for_experts(problem: Problem, experts: int) -> Matvec | Matmul:
    """`problem` has one expert's rows, and the tokens of all."""
    if not problem.gpu.has_matmul or problem.tokens < _GROUPED_FROM * experts * (
        8 if problem.is_float32 else 1
    ):
        return default_matvec(problem)
    return default_matmul(replace(problem, tokens=problem.tokens // experts))


def default_matvec(problem: Problem) -> Matvec:
    """The fewest warps that fill the GPU, since each pays for a sum across its threads.

    The batch has no say, as each number of warps is a kernel to compile.
    """
    programs, units = -(-problem.rows // PANEL_ROWS), problem.cols // UNIT
    for warps in (1, 2):
        if programs * warps >= _WARPS_PER_PROCESSOR * problem.gpu.processors or warps * WARP >= units:
            return Matvec(warps)
    return Matvec(4)


def default_matmul(problem: Problem) -> Matmul:
    if problem.is_float32:
        return Matmul(warps=1, tokens=8, stages=2, programs=8)  # more tokens spill registers
    tokens = next((tokens for tokens in (16, 32) if problem.tokens <= tokens), 64)
    if tokens == 64 and not problem.gpu.is_hopper:
        return Matmul(warps=8, tokens=64, stages=2, programs=1)  # with four, registers spill
    return Matmul(warps=4, tokens=tokens, stages=3, programs=3 if tokens == 16 else 2)


def fallbacks(problem: Problem, config: Config) -> list[Config]:
    """What may stand in for a kernel that gives wrong results, best first."""
    is_small = isinstance(config, Matmul) and problem.tokens <= _MOST_MATVEC_TOKENS
    return [*[default_matvec(problem)] * is_small, Decode()]


def candidates(problem: Problem) -> list[Config]:
    """The default comes first."""
    found: list[Config] = [default(problem)]
    if problem.tokens <= (2 if problem.has_tensor_cores else 2 * _MOST_MATVEC_TOKENS):
        found += [Matvec(1), Matvec(2), Matvec(4), Matvec(4, panels=2)]
    if not problem.has_tensor_cores:
        found += [default_matmul(problem)] * (problem.gpu.has_matmul and problem.tokens > 4)
    else:
        tokens = default_matmul(problem).tokens
        shapes = [(4, 3, 2), (4, 3, 3)]
        if tokens == 16:
            shapes += [(4, 4, 2), (4, 4, 3), (2, 4, 4), (2, 4, 6)]
        if tokens == 64 and problem.gpu.is_hopper:
            shapes += [(8, 2, 1)]
        elif tokens == 64:
            tokens = 32
        found += [Matmul(warps, tokens, stages, programs) for warps, stages, programs in shapes]
    found += [Decode()] * (problem.tokens > (16 if problem.gpu.has_matmul else 4))
    return list(dict.fromkeys(found))

"""Random weights that need no encoder, for benchmarks and for tuning."""

from __future__ import annotations

import numpy as np

from qbench_kernels.formats.format import Format
from qbench_kernels.planes import Levels, Planes, Scheme, scale_values


def random_planes(scheme: Scheme, rows: int, cols: int, random: np.random.Generator) -> Planes:
    """Uniform codes and group factors, under scales that make weights of about unit size."""
    planes = Planes.zeros(scheme, rows, cols)
    for name in ("codes", "group_scales", "group_mins"):
        if levels := getattr(scheme, name):
            planes[name][...] = random.integers(1 << levels.bits, size=planes[name].shape, dtype=np.uint8)
    _draw_scales(planes, random)
    return planes


def random_blocks(fmt: Format, count: int, random: np.random.Generator) -> np.ndarray:
    """The same as GGUF bytes in their canonical form, uint8 (count, block bytes)."""
    planes = fmt.to_planes(random.integers(256, size=(1, count * fmt.block_bytes), dtype=np.uint8))
    _draw_scales(planes, random)
    return fmt.from_planes(planes).reshape(count, fmt.block_bytes)


def _draw_scales(planes: Planes, random: np.random.Generator) -> None:
    scheme = planes.scheme

    def draw(name: str, exponent: int, size: float) -> None:
        values = scale_values(scheme.scale_type, exponent)
        near = np.flatnonzero((values > 0.5 / size) & (values < 1.5 / size))
        planes[name][...] = random.choice(near, planes[name].shape)

    draw("block_scales", scheme.exponent, _typical(scheme.codes) * _typical(scheme.group_scales))
    if scheme.min_sign:
        draw("block_mins", 0, _typical(scheme.group_mins))


def _typical(levels: Levels | None) -> float:
    return float(np.sqrt(np.square(levels.values).mean())) if levels else 1.0

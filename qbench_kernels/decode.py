"""Planes to float32: the one decoder, which serves every format."""

from __future__ import annotations

import numpy as np

from qbench_kernels.codegen import memory, native
from qbench_kernels.codegen.isa import portable
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import F32, I8, I32, Function, Value
from qbench_kernels.planes import Levels, Planes, scale_values


def decode(planes: Planes, out: np.ndarray) -> None:
    """Write the weights to `out`, a contiguous float32 array of the planes' shape."""
    scheme = planes.scheme
    scales = _factors(planes, "scales", scheme.group_scales, scheme.exponent)
    if scheme.min_sign:
        mins = _factors(planes, "mins", scheme.group_mins, 0) * np.float32(scheme.min_sign)
    else:
        mins = scales  # which the kernel does not read
    codes = np.ascontiguousarray(planes["codes"])
    if not (out.flags.c_contiguous and out.dtype == np.float32 and out.size == codes.size):
        raise ValueError(f"the weights need a contiguous float32 array of shape {planes.shape}")
    kernel = native.function(_decode, portable.ISA, scheme.codes, scheme.group_size, bool(scheme.min_sign))
    kernel(*map(memory.address, (codes, scales, mins, out)), len(scales))


def _factors(planes: Planes, kind: str, levels: Levels | None, exponent: int) -> np.ndarray:
    """Each group's scale or min. The products are exact."""
    factors = scale_values(planes.scheme.scale_type, exponent).take(planes[f"block_{kind}"])
    if levels is None:
        return factors.repeat(planes.scheme.groups)
    with np.errstate(invalid="ignore"):
        return (factors * np.array(levels.values, np.float32).take(planes[f"group_{kind}"])).reshape(-1)


def _decode(
    f: Function,
    isa: Isa,
    levels: Levels,
    size: int,
    has_mins: bool,
    *,
    codes: Value,
    scales: Value,
    mins: Value,
    out: Value,
    groups: Value,
) -> None:
    with f.range(groups) as group:
        stored = (codes + group * size).load(I8 * size)
        if levels.table:
            values = isa.lookup(levels.table, stored).view(I8).to(I32)
        else:
            values = stored.to(I32, signed=False) - levels.offset
        weights = values.to(F32) * (scales + group * 4).load(F32).splat(size)
        if has_mins:
            weights += (mins + group * 4).load(F32).splat(size)
        (out + group * (4 * size)).store(weights)

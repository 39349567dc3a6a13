"""torch's int4 weight-only kernel, with the bfloat16 activations and scales that its fast path needs."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np

from qbench.peers import blocks
from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights, placed

_ROW_MULTIPLE = 16


def load(weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack) -> list[Layout]:
    """`threads` is torch's own count, which the caller has set."""
    if weights.format not in ("q4_0", "q4_1"):
        raise Unavailable(f"has no {weights.format}")
    if weights.shape[0] % _ROW_MULTIPLE:
        raise Unavailable(f"needs a multiple of {_ROW_MULTIPLE} rows")
    import torch

    from qbench._torch.private import int4_functions

    codes, scales, minimums = blocks.split(weights)
    # Its weight is scale * (code - 8) + zero.
    zeros = np.zeros_like(scales) if minimums is None else minimums + 8 * scales
    factors = torch.from_numpy(np.stack([scales.T, zeros.T], -1)).bfloat16().contiguous()
    try:
        pack, multiply = int4_functions("cpu")
        unpacked = torch.from_numpy(codes.reshape(weights.shape)).int()
        packed = pack(unpacked, 1)
    except (AttributeError, RuntimeError) as error:
        raise Unavailable(f"refuses this case: {error}") from error

    def duplicate(tensor: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(placed(tensor.view(torch.uint8).numpy())).view(tensor.dtype)

    nbytes = packed.nbytes + factors.nbytes
    count = copies(nbytes)
    turns = itertools.cycle([(duplicate(packed), blocks.BLOCK, duplicate(factors)) for _ in range(count)])

    def bind(x: np.ndarray) -> Call:
        rounded = torch.from_numpy(x).bfloat16()

        def run() -> torch.Tensor:
            return multiply(rounded, *next(turns))

        return Call(run, lambda: run().float().numpy(), count)

    return [Layout("", nbytes, bind)]

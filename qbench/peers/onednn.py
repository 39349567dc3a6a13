"""oneDNN's int8 GEMM, as torch has it. With no block scales to apply, it marks what the instructions allow.

Its weights have one scale for each row, and its activations one for the whole call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights

if TYPE_CHECKING:
    import torch

    from qbench._torch.private import OnednnMatmul

_ROUNDER = 2.0**23  # adding it rounds to the nearest integer, and leaves that in a float32's low bits
_TEST_SIZE = 64
_MADV_COLLAPSE = 25  # of Linux 6.1; an older one refuses it


def load(weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack) -> list[Layout]:
    """`threads` is torch's own count, which the caller has set."""
    if weights.format != "q8_0":  # the only one of its size
        raise Unavailable(f"has no {weights.format}")
    import torch

    from qbench._torch import private

    if not torch.backends.mkldnn.is_available():
        raise Unavailable("this build of torch has no oneDNN")
    codes, scales = map(torch.from_numpy, _requantize(weights))
    nbytes = codes.nbytes + scales.nbytes
    # On AVX2 its matmul packs the weights again in every call, and its 1x1 convolution does not.
    kinds = {"matmul": private.OnednnMatmul, "conv": private.OnednnConvolution}
    return [
        Layout(name, nbytes, _binder(kind, codes, scales, copies(nbytes), stack))
        for name, kind in kinds.items()
    ]


def _requantize(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes, and a float32 scale for each row."""
    floats = weights.tensor().dequantize()
    peaks = np.maximum(floats.max(1), -floats.min(1))
    scales = np.where(peaks > 0, peaks / 127, np.float32(1))
    floats /= scales[:, None]
    return np.rint(floats, out=floats).astype(np.int8), scales


def _binder(
    kind: type[OnednnMatmul],
    codes: torch.Tensor,
    scales: torch.Tensor,
    count: int,
    stack: contextlib.ExitStack,
) -> Callable[[np.ndarray], Call]:
    import torch

    @functools.lru_cache(2)  # a case's batch, and the larger one of its check
    def packed(batch: int) -> list[OnednnMatmul]:
        """oneDNN chooses the packing by the batch."""
        products = [kind(codes, scales, batch) for _ in range(count)]
        for product in products:
            _move_to_huge_pages(product.address, codes.nbytes)
        return products

    def bind(x: np.ndarray) -> Call:
        activations = torch.zeros(x.shape, dtype=torch.uint8)
        operand = kind.operand(activations)
        try:
            quantize = _quantizer(torch.from_numpy(x), activations, _top_code(kind))
            products = packed(len(x))
        except (AttributeError, RuntimeError) as error:
            raise Unavailable(f"refuses this case: {str(error).splitlines()[0]}") from error
        turns, latest = itertools.cycle(products), [torch.empty(0)]

        def run() -> None:
            latest[0] = next(turns)(operand, *quantize())

        return Call(run, lambda: kind.matrix(latest[0]).numpy(), count)

    stack.callback(packed.cache_clear)
    return bind


def _quantizer(x: torch.Tensor, out: torch.Tensor, top: int) -> Callable[[], tuple[float, int]]:
    """What fills `out` with codes from 0 to `top`, and gives their scale and zero point."""
    import torch

    rounded = torch.empty_like(x)
    bits, offsets = (
        rounded.view(torch.int32),
        torch.arange(top + 1, dtype=torch.float32).add(_ROUNDER).unbind(),
    )

    def quantize() -> tuple[float, int]:
        least, most = torch.aminmax(x)
        low, high = min(least.item(), 0), max(most.item(), 0)
        scale = (high - low) / (top - 1) or 1.0  # the spare code saves a pass to clamp
        zero = math.ceil(-low / scale)
        torch.add(offsets[zero], x, alpha=1 / scale, out=rounded)
        out.copy_(bits)  # keeps the low byte, several times as fast as a conversion from float
        return scale, zero

    return quantize


def _top_code(kind: type[OnednnMatmul]) -> int:
    """Without VNNI, pairs of products are added in int16, which saturates unless activations have 7 bits.

    A trial tells, where the CPU's features would not: ONEDNN_MAX_CPU_ISA can rule VNNI out.
    """
    import torch

    codes, scales = torch.full((_TEST_SIZE, _TEST_SIZE), 127, dtype=torch.int8), torch.ones(_TEST_SIZE)
    for batch in (1, _TEST_SIZE):
        x = kind.operand(torch.full((batch, _TEST_SIZE), 255, dtype=torch.uint8))
        if (kind(codes, scales, batch)(x, 1.0, 1) != 254 * 127 * _TEST_SIZE).any():
            return 127
    return 255


def _move_to_huge_pages(address: int, nbytes: int) -> None:
    """Our own weights have them. oneDNN has already filled its memory, so plain advice is too late."""
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        size = max(0, nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size), _MADV_COLLAPSE)

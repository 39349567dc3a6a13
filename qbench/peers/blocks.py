"""GGML's simplest blocks as plain codes and scales, for peers that have a packing of their own."""

from __future__ import annotations

import numpy as np

from qbench.peers.interface import Weights

BLOCK = 32


def split(weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Unsigned codes (rows, blocks, 32), and float32 scales and minimums (rows, blocks).

    A weight is `scale * (code - 8)` in Q4_0, `scale * code + minimum` in Q4_1 and
    `scale * (code - 128)` in Q8_0.
    """
    rows, cols = weights.shape
    blocks = weights.raw.reshape(rows, cols // BLOCK, -1)
    header = 4 if weights.format == "q4_1" else 2
    halves = blocks[..., :header].view(np.float16).astype(np.float32)
    payload = blocks[..., header:]
    codes = payload ^ 0x80 if weights.format == "q8_0" else np.concatenate([payload & 15, payload >> 4], -1)
    return codes, halves[..., 0], halves[..., 1] if header == 4 else None

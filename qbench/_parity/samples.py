"""Seeded weights and activations that show a kernel's faults."""

from __future__ import annotations

import numpy as np

from qbench._parity.bound import SMALLEST_BLOCK, TOP_CODE


def exact_activations(batch: int, cols: int, seed: int = 0) -> np.ndarray:
    """Dense float32 tokens that int8 holds exactly, whatever its blocks: each has the code 127 or -127."""
    random = np.random.default_rng(seed)
    codes = random.integers(-TOP_CODE, TOP_CODE + 1, (batch, cols // SMALLEST_BLOCK, SMALLEST_BLOCK))
    places = random.integers(SMALLEST_BLOCK, size=(*codes.shape[:2], 1))
    np.put_along_axis(codes, places, random.choice([-TOP_CODE, TOP_CODE], places.shape), axis=2)
    return (codes.reshape(batch, cols) / 64).astype(np.float32)

"""Convolution by quantized weights, as a `qmatmul` over patches."""

from __future__ import annotations

import math

import numpy as np

import qbench
from qbench_kernels.cpu import patches

_CHUNK_BYTES = 4 << 20  # of gathered lines: they are still in cache when the matmul reads them


def output_size(size: int, kernel: int, stride: int, padding: int) -> int:
    return (size + 2 * padding - kernel) // stride + 1


def check_shapes(x: tuple[int, ...], weights: tuple[int, ...], stride: int, padding: int) -> None:
    if len(x) != len(weights) or len(x) not in (3, 4) or min(*x, *weights) < 1:
        raise ValueError(f"a convolution takes two shapes of 3 or of 4 positive sizes, not {x} and {weights}")
    if x[1] != weights[1]:
        raise ValueError(f"the input {x} has {x[1]} channels, but the weights {weights} take {weights[1]}")
    if stride < 1 or padding < 0:
        raise ValueError(f"stride must be positive and padding not negative, unlike {stride} and {padding}")
    if any(output_size(*pair, stride, padding) < 1 for pair in zip(x[2:], weights[2:], strict=True)):
        raise ValueError(f"the kernel {weights[2:]} is larger than the padded input {x[2:]}")


class QuantizedConvolution:
    """Like torch's conv1d or conv2d without bias, from and to contiguous float32 with channels first."""

    def __init__(self, weights: np.ndarray, format_name: str, *, stride: int = 1, padding: int = 0) -> None:
        self._shape, self._stride, self._padding = weights.shape, stride, padding
        filters = weights[:, :, None] if weights.ndim == 3 else weights
        outputs, channels, height, width = self._filters = filters.shape
        # Zeros make a patch a whole number of blocks.
        block = qbench.FORMATS[format_name].block_size
        self._depth = height * channels + -height * channels % (block // math.gcd(block, width))
        matrix = np.zeros((outputs, width, self._depth), np.float32)
        matrix[..., : height * channels] = filters.transpose(0, 3, 2, 1).reshape(outputs, width, -1)
        self.matrix = qbench.quantize(matrix.reshape(outputs, -1), format_name)

    def dequantize(self) -> np.ndarray:
        outputs, channels, height, width = self._filters
        matrix = self.matrix.dequantize().reshape(outputs, width, -1)[..., : height * channels]
        filters = matrix.reshape(outputs, width, height, channels).transpose(0, 3, 2, 1)
        return np.ascontiguousarray(filters).reshape(self._shape)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        stride, depth, (outputs, _, kernel_height, kernel_width) = self._stride, self._depth, self._filters
        check_shapes(x.shape, self._shape, stride, self._padding)
        images = np.ascontiguousarray(x[:, :, None] if x.ndim == 3 else x, np.float32)
        top, left = self._padding * (x.ndim == 4), self._padding
        height = output_size(images.shape[2], kernel_height, stride, top)
        width = output_size(images.shape[3], kernel_width, stride, left)
        y = np.empty((len(images), outputs, height, width), np.float32)

        # The patches run on from each line into the next. The few that straddle two are thrown away.
        pitch = -(-(images.shape[3] + 2 * left) // stride)
        total = len(images) * height
        chunks = min(total, -(-total * pitch * stride * depth * 4 // _CHUNK_BYTES))
        step = -(-total // chunks)
        lines = np.zeros((step, pitch * stride, depth), np.float32)
        products = np.empty((step, pitch, outputs), np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(lines.reshape(-1), kernel_width * depth)
        for first in range(0, total, step):
            count = min(step, total - first)
            tokens = (count - 1) * pitch + width
            patches.gather(images, lines[:count], first, height, kernel_height, stride, (top, left))
            out = products.reshape(-1, outputs)[:tokens]
            qbench.qmatmul(windows[:: stride * depth][:tokens], self.matrix, out=out)
            patches.scatter(products[:count], y, first)
        return y[:, :, 0] if x.ndim == 3 else y

"""The data movement that turns a convolution into a matmul.

A line is one output row of one image. `gather` stores, for each input column of a line, all channels
of the kernel's rows side by side. Each patch is then one contiguous run that overlaps its neighbours,
so a matmul reads the patches through a row stride, and nothing is copied once for each kernel column.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from qbench_kernels.operators.tasks import Task, floats_at

_BLOCK = 16  # columns that are transposed together: one cache line of the images


def gather(
    images: np.ndarray,
    lines: np.ndarray,
    first_line: int,
    lines_per_image: int,
    kernel_height: int,
    stride: int,
    padding: tuple[int, int],
) -> None:
    """From contiguous (images, channels, height, width) into contiguous (lines, padded width, depth).

    Depth beyond kernel_height * channels is left as it is.
    """
    count, width, depth = lines.shape
    geometry = (*images.shape[1:], width, depth, first_line, lines_per_image, kernel_height, stride, *padding)
    _gather.run(count * -(-width // _BLOCK), lines.size, images, lines, *geometry)


def scatter(products: np.ndarray, images: np.ndarray, first_line: int) -> None:
    """From contiguous (lines, at least width, channels) into contiguous (images, channels, height, width)."""
    count, pitch, _ = products.shape
    items = count * -(-images.shape[3] // _BLOCK)
    _scatter.run(items, products.size, products, images, *images.shape[1:], pitch, first_line)


@Task
def _gather(at: Any, item: int, _: int) -> None:
    channels, height, width, padded_width, depth = at[2], at[3], at[4], at[5], at[6]
    first_line, lines_per_image, kernel_height, stride, top, left = (
        at[7],
        at[8],
        at[9],
        at[10],
        at[11],
        at[12],
    )
    line, block = divmod(item, -(-padded_width // _BLOCK))
    image, output_row = divmod(first_line + line, lines_per_image)
    for kernel_row in range(kernel_height):
        row = output_row * stride + kernel_row - top
        for column in range(block * _BLOCK, min(padded_width, (block + 1) * _BLOCK)):
            target = floats_at(at[1], (line * padded_width + column) * depth + kernel_row * channels)
            if 0 <= row < height and 0 <= column - left < width:
                source = floats_at(at[0], (image * channels * height + row) * width + column - left)
                for channel in range(channels):
                    target[channel] = source[channel * height * width]
            else:
                for channel in range(channels):
                    target[channel] = 0


@Task
def _scatter(at: Any, item: int, _: int) -> None:
    channels, height, width, pitch, first_line = at[2], at[3], at[4], at[5], at[6]
    line, block = divmod(item, -(-width // _BLOCK))
    image, row = divmod(first_line + line, height)
    first = block * _BLOCK
    for channel in range(channels):
        source = floats_at(at[0], (line * pitch + first) * channels + channel)
        target = floats_at(at[1], ((image * channels + channel) * height + row) * width + first)
        for column in range(min(_BLOCK, width - first)):
            target[column] = source[column * channels]

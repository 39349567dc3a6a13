"""The data movement that turns a convolution into a matmul.

A line is one output row of one image. `gather` stores, for each input column of a line, all channels
of the kernel's rows side by side. Each patch is then one contiguous run that overlaps its neighbours,
so a matmul reads the patches through a row stride, and nothing is copied once for each kernel column.
"""

from __future__ import annotations

import numpy as np

from qbench_kernels.codegen import memory, native, parallel
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import Frame
from qbench_kernels.codegen.vector import F32, Function, Value
from qbench_kernels.cpu.trust import trusted_isa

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
    job = (memory.address(images), memory.address(lines), *geometry)
    isa = trusted_isa()
    parallel.run_kernel(native.address(_gather, isa), isa, job, count * -(-width // _BLOCK), 1, lines.size)


def scatter(products: np.ndarray, images: np.ndarray, first_line: int) -> None:
    """From contiguous (lines, at least width, channels) into contiguous (images, channels, height, width)."""
    count, pitch, _ = products.shape
    items = count * -(-images.shape[3] // _BLOCK)
    job = (memory.address(products), memory.address(images), *images.shape[1:], pitch, first_line)
    isa = trusted_isa()
    parallel.run_kernel(native.address(_scatter, isa), isa, job, items, 1, products.size)


def _gather(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    job = frame.named(
        "images lines channels height width padded_width depth first_line lines_per_image kernel_height "
        "stride top left"
    )
    blocks, plane = (job.padded_width + _BLOCK - 1) // _BLOCK, job.height * job.width
    line, first = frame.start // blocks, frame.start % blocks * _BLOCK
    image = (job.first_line + line) // job.lines_per_image
    output_row = (job.first_line + line) % job.lines_per_image
    with (
        f.range(job.kernel_height) as kernel_row,
        f.range((first + _BLOCK).min(job.padded_width), start=first) as column,
    ):
        row, across = output_row * job.stride + kernel_row - job.top, column - job.left
        is_inside = (row > -1) & (row < job.height) & (across > -1) & (across < job.width)
        source = job.images + (image * job.channels * plane + row * job.width + across) * 4
        target = job.lines + ((line * job.padded_width + column) * job.depth + kernel_row * job.channels) * 4
        with f.when(is_inside), f.range(job.channels) as channel:
            (target + channel * 4).store((source + channel * plane * 4).load(F32))
        with f.when(is_inside ^ 1), f.range(job.channels) as channel:
            (target + channel * 4).store(f.constant(F32, 0))


def _scatter(f: Function, isa: Isa, *, item: Value) -> None:
    frame = Frame(item)
    job = frame.named("products images channels height width pitch first_line")
    blocks = (job.width + _BLOCK - 1) // _BLOCK
    line, first = frame.start // blocks, frame.start % blocks * _BLOCK
    image, row = (job.first_line + line) // job.height, (job.first_line + line) % job.height
    with f.range(job.channels) as channel:
        source = job.products + ((line * job.pitch + first) * job.channels + channel) * 4
        target = job.images + (((image * job.channels + channel) * job.height + row) * job.width + first) * 4
        with f.range((job.width - first).min(_BLOCK)) as column:
            (target + column * 4).store((source + column * job.channels * 4).load(F32))

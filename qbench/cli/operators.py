"""`qbench conv1d`, `conv2d`, `matmul` and `softmax`: a built-in suite, with its sizes as options."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from qbench import bench
from qbench._backends import missing_device
from qbench.bench import declared
from qbench.bench.definition import Benchmark
from qbench.cli import options, recording, run
from qbench.suites import operators

Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, or cuda for torch's implementations.")]


def _sizes(flag: str, metavar: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar)


@dataclass
class _Convolution:
    stride: Annotated[int, typer.Option(min=1, metavar="N")] = 1
    padding: Annotated[int, typer.Option(min=0, metavar="N")] = 0
    formats: Annotated[str, typer.Option("--format", metavar="NAMES", help="Of our weights.")] = "q4_0"
    device: Device = "cpu"

    def parameters(self, input: str, weight: str, example: str) -> dict[str, Any]:
        shapes = (
            options.parse_sizes(input, "--input", example),
            options.parse_sizes(weight, "--weight", example),
        )
        formats = options.parse_formats(self.formats)
        for name in formats:
            operators.check_convolution(*shapes, self.stride, self.padding, name)
        steps = {"stride": self.stride, "padding": self.padding}
        return {"input": shapes[0], "weight": shapes[1], **steps, "format": formats, "device": self.device}


@options.with_groups
def conv1d(
    *,
    input: Annotated[str, _sizes("--input", "NxCxL")] = "1x384x3000",
    weight: Annotated[str, _sizes("--weight", "OxCxK")] = "384x384x3",
    layer: _Convolution,
    timing: run.Timing,
    outputs: recording.Outputs,
) -> None:
    """Time a 1-D convolution: torch, and quantized weights on our kernels."""
    _measure(operators.conv1d, timing, outputs, **layer.parameters(input, weight, "1x384x3000"))


@options.with_groups
def conv2d(
    *,
    input: Annotated[str, _sizes("--input", "NxCxHxW")] = "2x320x96x96",
    weight: Annotated[str, _sizes("--weight", "OxCxHxW")] = "320x320x3x3",
    layer: _Convolution,
    timing: run.Timing,
    outputs: recording.Outputs,
) -> None:
    """Time a 2-D convolution: torch, and quantized weights on our kernels."""
    _measure(operators.conv2d, timing, outputs, **layer.parameters(input, weight, "2x320x96x96"))


@options.with_groups
def matmul(
    *,
    shape: Annotated[str, typer.Option(metavar="MxKxN", help="An MxK by a KxN matrix.")] = "1024x1024x1024",
    device: Device = "cpu",
    timing: run.Timing,
    outputs: recording.Outputs,
) -> None:
    """Time dense matmul: NumPy, and torch in float32 and bfloat16."""
    sizes = dict(zip("MKN", options.parse_sizes(shape, "--shape", "1024x1024x1024"), strict=True))
    operators.check_matmul(**sizes)
    _measure(operators.matmul, timing, outputs, **sizes, device=device)


@options.with_groups
def softmax(
    *,
    shape: Annotated[str, typer.Option(metavar="AxBx...", help="Taken over its last axis.")] = "1x6x200x1500",
    device: Device = "cpu",
    timing: run.Timing,
    outputs: recording.Outputs,
) -> None:
    """Time softmax: composed, torch, SciPy and our fused kernel."""
    sizes = options.parse_sizes(shape, "--shape", "6x...x1500")
    operators.check_softmax(sizes)
    _measure(operators.softmax, timing, outputs, shape=sizes, device=device)


def _measure(
    suite: Benchmark, timing: run.Timing, outputs: recording.Outputs, device: str, **axes: Any
) -> None:
    device = declared.check_device(device)
    if reason := missing_device(device):
        raise ValueError(reason)
    configured = dataclasses.replace(suite, configs=tuple(bench.product(**axes, device=device)))
    run.measure(suite.name, configured.instances(), timing, outputs)


COMMANDS = (conv1d, conv2d, matmul, softmax)
GROUP = "Benchmarks"

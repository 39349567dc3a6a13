"""The load suite: three ways from a saved record to a module. Each copies the record's bytes once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import qbench
from qbench import bench
from qbench._measure import machine

Layer = Callable[[int], Any]  # makes the layer with this index


@bench.benchmark(bench.product(layers=12, width=2048, format=["float32", "q4_k"]), tags="long", samples=10)
def load(layers: int, width: int, format: str) -> dict[str, bench.Case]:
    import torch

    machine.check_memory(4 * 4 * layers * width * width)

    def build(layer: Layer, record: Mapping[str, Any] | None = None) -> torch.nn.Module:
        module = torch.nn.Sequential(*map(layer, range(layers)))
        if record:
            module.load_state_dict(record)
        return module

    ways = _float_layers if format == "float32" else functools.partial(_quantized_layers, format)
    record: dict[str, Any] = {}
    empty, initialized, from_record = ways(width, record)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        record |= build(initialized).state_dict()
    nbytes = sum(value.nbytes for value in record.values() if isinstance(value, torch.Tensor))
    case = functools.partial(bench.Case, tolerance=0, nbytes=nbytes)
    return {
        "manual": case(lambda: build(from_record)),
        "lazy": case(lambda: build(empty, record)),
        "sync": case(lambda: build(initialized, record)),
    }


def _float_layers(width: int, record: Mapping[str, Any]) -> tuple[Layer, Layer, Layer]:
    from torch import nn

    def from_record(index: int) -> nn.Module:
        layer = nn.Linear(width, width, device="meta")
        layer.weight = nn.Parameter(record[f"{index}.weight"].clone())
        layer.bias = nn.Parameter(record[f"{index}.bias"].clone())
        return layer

    return (
        lambda _: nn.utils.skip_init(nn.Linear, width, width),
        lambda _: nn.Linear(width, width),
        from_record,
    )


def _quantized_layers(format_name: str, width: int, record: Mapping[str, Any]) -> tuple[Layer, Layer, Layer]:
    from torch import nn

    from qbench.nn import QLinear

    def initialized(_: int) -> nn.Module:
        dense = nn.Linear(width, width)
        return QLinear(qbench.quantize(dense.weight.detach(), format_name), dense.bias)

    def from_record(index: int) -> nn.Module:
        weight = qbench.QTensor.from_bytes(record[f"{index}.weight"], format_name, (width, width))
        return QLinear(weight, record[f"{index}.bias"].clone())

    return lambda _: QLinear.empty(width, width, format_name), initialized, from_record


SUITES = {"load": (load,)}

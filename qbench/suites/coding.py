"""The quantize and dequantize suites. ggml gets as many threads as we do; the gguf package has only one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import qbench
from qbench import bench
from qbench._measure import machine
from qbench.peers import ggml
from qbench.peers.interface import Unavailable
from qbench.suites import workload
from qbench.suites.models import Shape
from qbench.suites.qmatmul_spec import check_columns
from qbench_kernels.codegen import threads
from qbench_kernels.formats import BY_NAME

_SHAPE = (4096, 11008)
# Two right encoders may round each weight another way, so that their errors add up.
_ENCODERS_DIFFER_BY = 3


# ggml would take minutes for each of the IQ1 to IQ3 formats.
@bench.benchmark(bench.product(shape=_SHAPE, format=list(workload.COMMON_FORMATS)), tags="long")
def quantize(shape: Shape, format: str) -> dict[str, Any]:
    import gguf

    _check(shape, format)
    weights = bench.random(shape, np.float32)

    def case(encode: Callable[[], Any]) -> bench.Case:
        counters = {"bits_per_weight": qbench.FORMATS[format].bits_per_weight}

        def decoded(encoded: Any) -> np.ndarray:
            if isinstance(encoded, np.ndarray):
                encoded = qbench.QTensor.from_bytes(encoded, format, shape)
            values = encoded.dequantize()
            counters["weight_nmse"] = workload.nmse(values, weights)
            return values

        tolerance = _ENCODERS_DIFFER_BY * workload.encoding_error(format)
        return bench.Case(
            encode, output=decoded, tolerance=tolerance, nbytes=weights.nbytes, counters=counters
        )

    def by_ggml(rows: np.ndarray) -> np.ndarray:
        return _in_chunks(
            ggml.quantize, rows, format, BY_NAME[format].row_bytes(shape[1]), np.uint8, shape[1]
        )

    return {
        "qbench": case(lambda: qbench.quantize(weights, format)),
        "gguf": _peer(lambda rows: gguf.quantize(rows, _gguf_type(format)), weights, case),
        "ggml": _peer(by_ggml, weights, case),
    }


@bench.benchmark(bench.product(shape=_SHAPE, format=list(BY_NAME)), tags="long")
def dequantize(shape: Shape, format: str) -> dict[str, Any]:
    import gguf

    _check(shape, format)
    raw = workload.random_weights(format, shape).raw

    def case(decode: Callable[[], Any]) -> bench.Case:
        return bench.Case(decode, tolerance=0, nbytes=4 * math.prod(shape))

    def by_ggml(rows: np.ndarray) -> np.ndarray:
        return _in_chunks(ggml.dequantize, rows, format, shape[1], np.float32, shape[1])

    return {
        "qbench": case(qbench.QTensor.from_bytes(raw, format, shape).dequantize),
        "gguf": _peer(lambda rows: gguf.dequantize(rows, _gguf_type(format)), raw, case),
        "ggml": _peer(by_ggml, raw, case),
    }


def _check(shape: Shape, format_name: str) -> None:
    workload.check_format(format_name)
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"a shape is rows by columns, not {shape}")
    check_columns(shape[1], format_name)
    machine.check_memory(4 * 7 * math.prod(shape))


def _peer(
    convert: Callable[[np.ndarray], Any], source: np.ndarray, case: Callable[[Callable[[], Any]], bench.Case]
) -> bench.Case | bench.Skip:
    try:
        convert(source[:1])
    except (Unavailable, ValueError) as reason:  # ggml encodes some formats only with importance
        return bench.Skip(str(reason))
    except NotImplementedError:
        return bench.Skip("lacks this format")
    return case(lambda: convert(source))


def _gguf_type(format_name: str) -> Any:
    import gguf

    try:
        return gguf.GGMLQuantizationType(BY_NAME[format_name].type_id)
    except ValueError:
        raise NotImplementedError from None


def _in_chunks(
    convert: Callable[..., Any], source: np.ndarray, format_name: str, width: int, dtype: type, cols: int
) -> np.ndarray:
    out: np.ndarray = np.empty((len(source), width), dtype)
    threads.for_each_chunk(lambda rows: convert(source[rows], format_name, out=out[rows]), len(source), cols)
    return out


SUITES = {"quantize": (quantize,), "dequantize": (dequantize,)}

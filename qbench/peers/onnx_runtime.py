"""ONNX Runtime's MatMulNBits, at the accuracy level that quantizes activations to int8."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from qbench.peers import blocks
from qbench.peers.interface import Call, CopyCount, Layout, Unavailable, Weights

_BITS = {"q4_0": 4, "q8_0": 8}  # the formats that it holds without loss, with its default zero point
_INT8_ACCURACY = 4
_DOMAIN = "com.microsoft"
# A run multiplies by every copy, which takes too long above this batch. There it gets one, hot, copy.
_LARGEST_COLD_BATCH = 16


def load(weights: Weights, threads: int, copies: CopyCount, stack: contextlib.ExitStack) -> list[Layout]:
    try:
        import onnx  # noqa: F401
        import onnxruntime
    except ImportError as error:
        raise Unavailable("not installed (pip install onnx onnxruntime)") from error
    if weights.format not in _BITS:
        raise Unavailable(f"has no {weights.format}")
    codes, scales, _ = blocks.split(weights)
    if _BITS[weights.format] == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    nbytes = codes.nbytes + scales.nbytes

    @functools.cache
    def open_session(nodes: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Its optimizer would merge the equal nodes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = _model(weights, codes, scales, nodes)
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def bind(x: np.ndarray) -> Call:
        # One session holds all the copies, as it would a model: each session spins a pool of its own.
        nodes = copies(nbytes) if len(x) <= _LARGEST_COLD_BATCH else 1
        y = np.empty((len(x), weights.shape[0]), np.float32)
        try:
            session = open_session(nodes)
            binding = session.io_binding()
            binding.bind_cpu_input("x", x)
            for node in range(nodes):
                binding.bind_output(f"y{node}", "cpu", 0, np.float32, y.shape, y.ctypes.data)
            session.run_with_iobinding(binding)
        except Exception as error:  # its errors, and protobuf's, share no other base
            raise Unavailable(f"refuses this case: {error}") from error
        return Call(functools.partial(session.run_with_iobinding, binding), y.copy, nodes, matmuls=nodes)

    stack.callback(open_session.cache_clear)
    return [Layout("", nbytes, bind)]


def _model(weights: Weights, codes: np.ndarray, scales: np.ndarray, nodes: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    rows, cols = weights.shape
    operators, constants, outputs = [], [], []
    for node in range(nodes):
        operator = helper.make_node(
            "MatMulNBits",
            ["x", f"codes{node}", f"scales{node}"],
            [f"y{node}"],
            domain=_DOMAIN,
            N=rows,
            K=cols,
            bits=_BITS[weights.format],
            block_size=blocks.BLOCK,
            accuracy_level=_INT8_ACCURACY,
        )
        operators.append(operator)
        constants.append(numpy_helper.from_array(codes, f"codes{node}"))
        constants.append(numpy_helper.from_array(scales.ravel(), f"scales{node}"))
        outputs.append(helper.make_tensor_value_info(f"y{node}", TensorProto.FLOAT, ["batch", rows]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", cols])
    graph = helper.make_graph(operators, "qmatmul", [x], outputs, constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

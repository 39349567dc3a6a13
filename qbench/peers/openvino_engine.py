"""A GGUF model as OpenVINO GenAI converts it.

Its pipelines give no logits and cannot go back to a depth, so this runs their model step by step.
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from qbench.peers.engine import SnapshotEngine
from qbench.peers.interface import Unavailable

_CHUNK_TOKENS = 512  # of a sequence in one step, as in the other engines


class OpenVino(SnapshotEngine):
    def __init__(self, path: Path, threads: int, *, precision: str) -> None:
        import openvino

        super().__init__()
        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
        options["ENABLE_HYPER_THREADING"] = True  # or it would use fewer threads than the others
        core, self._tensor = openvino.Core(), openvino.Tensor
        core.set_property({"ENABLE_MMAP": False})  # a mapped file gets no huge pages
        model = _with_last_logits_only(_converted(core, path))
        self._request = core.compile_model(model, "CPU", options).create_infer_request()
        self._length = 0

    def run(self, ids: np.ndarray, steps: int) -> np.ndarray | None:
        for start in range(0, ids.shape[1], _CHUNK_TOKENS):
            logits = self._step(ids[:, start : start + _CHUNK_TOKENS])
        for _ in range(steps - 1):
            logits = self._step(logits.argmax(-1, keepdims=True))
        return logits.copy() if steps == 1 else None

    def _step(self, ids: np.ndarray) -> np.ndarray:
        sequences, end = len(ids), self._length + ids.shape[1]
        inputs = {
            "input_ids": np.ascontiguousarray(ids),
            "attention_mask": np.ones((sequences, end), np.int64),
            "position_ids": np.tile(np.arange(self._length, end), (sequences, 1)),
            "beam_idx": np.arange(sequences, dtype=np.int32),
        }
        self._length = end
        return self._request.infer(inputs, share_inputs=True, share_outputs=True)[0][:, -1]

    def _reserve(self, sequences: int, length: int) -> None:
        """The cache grows by itself."""

    def _clear(self) -> None:
        self._request.reset_state()
        self._length = 0

    def _save(self, file: BinaryIO) -> None:
        np.save(file, self._length)
        for variable in self._request.query_state():
            np.save(file, variable.state.data)

    def _restore(self, file: BinaryIO) -> None:
        self._length = int(np.load(file))
        for variable in self._request.query_state():
            variable.state = self._tensor(np.load(file))


def _converted(core: Any, path: Path) -> Any:
    import openvino_genai

    with tempfile.TemporaryDirectory(prefix="qbench-") as folder:
        source = shutil.copy(path, Path(folder, "model.gguf"))  # it saves the result beside its source
        try:
            openvino_genai.LLMPipeline(source, "CPU", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA")
        except RuntimeError as error:
            raise Unavailable(f"cannot load this file: {str(error).strip().splitlines()[-1]}") from None
        return core.read_model(Path(folder, "openvino_model.xml"))


def _with_last_logits_only(model: Any) -> Any:
    """As GenAI's pipelines have it."""
    from openvino import opset13

    head = next(each for each in reversed(model.get_ordered_ops()) if each.get_type_name() == "MatMul")
    last = opset13.slice(head.input_value(0), [-1], [-2], [-1], [1])
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()
    return model

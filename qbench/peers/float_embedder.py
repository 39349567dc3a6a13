"""An embedder or a reranker in floats: in torch, and as the graphs that other peers run."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from qbench.nn import load_gguf
from qbench.peers.embedders import INPUTS, Peer, TextModel, padded
from qbench.peers.torch_engines import in_floats
from qbench_kernels.cpu.trust import trusted_isa


class Pooled(torch.nn.Module):
    """With the checkpoint's own weights if there is one, and else with the file's, decoded."""

    def __init__(self, model: TextModel) -> None:
        super().__init__()
        if model.checkpoint:
            transformers.logging.disable_progress_bar()
            kind = "AutoModelForSequenceClassification" if model.is_reranker else "AutoModel"
            whole = getattr(transformers, kind).from_pretrained(
                model.checkpoint, dtype=torch.float32, trust_remote_code=False
            )
        else:
            whole = in_floats(load_gguf(model.path, fuse=False))
        whole.config.use_cache = False
        self.model = whole if model.is_reranker else whole.base_model
        self._pooling = None if model.is_reranker else model.pooling
        self._has_types = getattr(whole.config, "type_vocab_size", 0) > 1
        self._dense = [torch.tensor(matrix.T) for matrix in model.dense]
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        rows = self.model(ids, attention_mask=mask, **{"token_type_ids": types} if self._has_types else {})[0]
        if self._pooling == "mean":
            rows = (mask[:, None].to(rows.dtype) @ rows)[:, 0] / mask.sum(1, keepdim=True)
        elif self._pooling == "lasttoken":
            rows = rows[torch.arange(rows.shape[0]), mask.sum(1) - 1]
        elif self._pooling == "cls":
            rows = rows[:, 0]
        return functools.reduce(torch.matmul, self._dense, rows.float())


class Torch(Peer):
    def __init__(
        self, model: TextModel, threads: int, *, in_streams: bool, in_bfloat16: bool = False
    ) -> None:
        super().__init__(model, threads, in_streams)
        torch.set_num_threads(self._batch_threads)
        self.module, self.remark = Pooled(model), "bf16" if in_bfloat16 else "f32"
        self.module.to(torch.bfloat16 if in_bfloat16 else torch.float32)

    @torch.inference_mode()
    def _run(self, batch: list[Any]) -> np.ndarray:
        return self.module(*map(torch.from_numpy, padded(batch).values())).numpy()


def export(module: Pooled, path: Path) -> None:
    """By tracing, with attention written out, since ONNX Runtime's fusions look for that form."""
    module.model.set_attn_implementation("eager")
    ids, mask = torch.zeros(2, 5, dtype=torch.int64), torch.ones(2, 5, dtype=torch.int64).tril(3)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (ids, mask, ids.clone()),
            str(path),
            dynamo=False,
            opset_version=17,
            input_names=list(INPUTS),
            output_names=["rows"],
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in INPUTS} | {"rows": {0: "texts"}},
        )


def fuse(source: Path, target: Path, config: Any) -> None:
    """ONNX Runtime's fusions for transformers, except those that slow a CPU."""
    import onnx
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.enable_skip_layer_norm = options.enable_bias_skip_layer_norm = options.enable_bias_gelu = False
    with _silence():
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimizer.optimize_by_fusion(onnx.load(source), "bert", *sizes, options)
        fused.save_model_to_file(str(target), use_external_data_format=True)


def quantize_for_onnx_runtime(fused: Path, target: Path) -> None:
    """Weights get a scale for each output, and activations one for each call."""
    import onnx
    from onnxruntime import quantization

    isa = trusted_isa().name
    with _silence():
        quantization.quantize_dynamic(
            fused,
            target,
            ["MatMul", "Attention"],
            per_channel=True,
            reduce_range=isa.startswith("avx") and "vnni" not in isa,  # where sums would saturate
            use_external_data_format=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )


def quantize_for_openvino(exported: Path, target: Path, samples: Sequence[Any]) -> None:
    """NNCF's recipe for transformers, whose activations have fixed scales from the encoded `samples`."""
    with _silence():
        import nncf
        import openvino

        model = openvino.Core().read_model(exported)
        inputs = [{each.any_name: padded([text])[each.any_name] for each in model.inputs} for text in samples]
        quantized = nncf.quantize(
            model, nncf.Dataset(inputs), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(inputs)
        )
        openvino.save_model(quantized, target, compress_to_fp16=False)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)

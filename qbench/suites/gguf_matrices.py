"""The matrices of a GGUF file, as the qmatmul suite takes them."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import qbench
from qbench.suites.models import Shape
from qbench.suites.qmatmul_spec import Matrix
from qbench_kernels.formats import BY_NAME


def read(
    path: Path, shapes: Collection[Shape], formats: Collection[str]
) -> tuple[dict[Matrix, qbench.QTensor], dict[Matrix, list[str]]]:
    """For each distinct shape and format, its first tensor and the names of all. Empty filters keep all."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    file = qbench.open_gguf(path)
    tensors, architecture = file.tensors, file.metadata.get("general.architecture")
    is_encoder = not file.metadata.get(f"{architecture}.attention.causal", True)
    is_tied = "output.weight" not in tensors and not is_encoder
    quantized = {fmt.type_id: name for name, fmt in BY_NAME.items()}
    names: dict[Matrix, list[str]] = {}
    for name, info in tensors.infos.items():
        # An embedding is only looked up, unless it serves as the output layer too.
        is_multiplied = is_tied if name == "token_embd.weight" else not name.endswith("token_embd.weight")
        if info.type_id in quantized and len(info.shape) > 1 and all(info.shape) and is_multiplied:
            names.setdefault((info.shape[-2:], quantized[info.type_id]), []).append(name)
    if not names:
        raise ValueError(f"{path} has no quantized matrix to multiply by")
    kept = {
        (shape, name): found
        for (shape, name), found in names.items()
        if shape in (shapes or [shape]) and name in (formats or [name])
    }
    if not kept:
        held = ", ".join(f"{name} {rows}x{cols}" for (rows, cols), name in names)
        raise ValueError(f"no matrix in {path} has that shape and format; it holds {held}")
    firsts = {matrix: tensors[found[0]] for matrix, found in kept.items()}
    # Of a stack of experts, the first.
    return {matrix: each[(0,) * (len(each.shape) - 2)] for matrix, each in firsts.items()}, kept

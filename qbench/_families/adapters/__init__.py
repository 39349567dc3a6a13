"""LoRA adapters, as PEFT and llama.cpp store them. One is read whole, or refused."""

from __future__ import annotations

import os

from qbench._errors import blaming
from qbench._families.adapters import llama_cpp_file, peft_folder
from qbench._families.adapters.factors import Factors
from qbench._families.weights import FileWeights
from qbench._hub import expanded, gguf_path


def read_adapter(source: str | os.PathLike[str] | None, model: FileWeights) -> dict[str, Factors]:
    """By the names of the model's modules. `source` is a PEFT folder or a llama.cpp LoRA file."""
    if source is None:
        return {}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"adapter must be the path of a folder or a file, not {type(source).__name__}")
    path = expanded(source)
    path = path.parent if path.name in peft_folder.FILES else path
    file = None if path.is_dir() else gguf_path(source)
    with blaming(f"the adapter {os.fsdecode(source)}"):
        if not (found := llama_cpp_file.read(file, model) if file else peft_folder.read(path, model)):
            raise ValueError("it changes no layer")
    return found

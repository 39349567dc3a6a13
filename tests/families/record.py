"""Compare every family with llama.cpp in both directions, and store its values in llama_cpp.json.

    PYTHONPATH=tests:$SOURCE:$SOURCE/gguf-py python tests/families/record.py [MODEL...]

It needs llama-cpp-python, and llama.cpp's folder as SOURCE. Of the file that llama.cpp's converter writes,
the tests get the metadata, and each tensor's shape and checksum. With a MODEL, nothing is stored.
"""

import json
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import numpy as np
from family_models import (
    IDS,
    MODELS,
    PROMPT,
    VOCABULARY,
    checksum,
    family_model,
    outputs,
    sample,
    save_checkpoint,
)
from gguf_samples import run
from llama_cpp_runner import run_in_llama_cpp
from oracle import nmse

import qbench
from qbench.nn import load_gguf


def convert_with_llama_cpp(model, folder, path, options):
    class WithoutVocabulary(conversion.get_model_class(type(model).__name__)):
        """The converter takes only the tokenizers that it knows."""

        model_arch = conversion.get_model_class(type(model).__name__).model_arch
        no_mtp = True

    converter = WithoutVocabulary(folder, gguf.LlamaFileType.ALL_F32, path, **options)
    converter = getattr(converter, "impl", converter)

    def set_vocab():
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(VOCABULARY)
        converter.gguf_writer.add_token_type_count(2)

    converter.set_vocab = set_vocab
    converter.write()


def record(name, folder):
    exact, theirs, ours = family_model(name), folder / "theirs.gguf", folder / "ours.gguf"
    save_checkpoint(exact, folder)
    convert_with_llama_cpp(exact, folder, theirs, MODELS[name][2])
    status, _, error = run("quantize", folder, ours, "--format=f32")
    assert not status, error
    wanted = outputs(exact, cached=False).numpy()
    found = [
        run_in_llama_cpp(path, IDS[0].tolist(), PROMPT, pooled=name == "bert") for path in (theirs, ours)
    ]
    found += [outputs(load_gguf(path, precision="float")).numpy() for path in (theirs, ours)]
    print(f"| {name} |", *(f"{nmse(each, wanted):.0e} |" for each in found), flush=True)
    file = qbench.open_gguf(theirs)
    architecture = file.metadata["general.architecture"]
    return {
        "outputs": np.round(sample(found[0]).astype(float), 4).tolist(),
        "metadata": {
            key: np.asarray(value).tolist()
            for key, value in file.metadata.items()
            if key.startswith((f"{architecture}.", "general.architecture"))
        },
        "tensors": {key: [*each.shape, round(checksum(each), 3)] for key, each in file.tensors.items()},
    }


if __name__ == "__main__":
    print("NMSE against transformers: their file and ours in llama.cpp, and then both in qbench")
    lines = []
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            parts = [f'"{key}": {json.dumps(value)}' for key, value in record(name, Path(folder)).items()]
        lines.append(f'"{name}": {{\n ' + ",\n ".join(parts) + "\n}")
    if not sys.argv[1:]:
        Path(__file__).with_name("llama_cpp.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Converted tokenizers beside their checkpoints, and beside llama.cpp if it is installed, on random texts.

python bench/tokenizers_beside_their_sources.py CHECKPOINT...
"""

import importlib.util
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import vocabularies

import qbench
from qbench._families.tokens.codec import Codec
from qbench._families.tokens.differences import llama_cpp_differences
from qbench._families.tokens.pipeline import without_pipeline
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.source_tokenizer import source_tokenizer
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.nn import load_tokenizer

TEXTS = 3000


def seconds_to_build(metadata):
    start = time.process_time()
    Codec(metadata)
    return time.process_time() - start


def compare(name, path):
    folder = ModelFolder(name)
    metadata = tokenizer_metadata(folder, folder.read_json("config.json")["vocab_size"], None)
    qbench.save_gguf(path, {}, metadata | {"general.architecture": "llama"})
    source = source_tokenizer(folder)
    texts = vocabularies.texts(TEXTS, source.all_special_tokens[:6])
    wanted = list(map(source.encode, texts))
    readers = {"Engine": Codec(metadata), "load_tokenizer": load_tokenizer(path)}
    if importlib.util.find_spec("llama_cpp"):
        readers["llama.cpp"] = vocabularies.LlamaCpp(path)
    print(name, *llama_cpp_differences(metadata), sep="\n  ")
    for label, reader in readers.items():
        wrong = sum(reader.encode(text) != ids for text, ids in zip(texts, wanted, strict=True))
        print(f"  {label} differs on {wrong} of {TEXTS} texts")
    times = [min(seconds_to_build(keys) for _ in range(3)) for keys in (metadata, without_pipeline(metadata))]
    print("  built in {:.2f} s, and without qbench's keys in {:.2f} s".format(*times))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for number, model in enumerate(sys.argv[1:]):
            compare(model, Path(scratch, f"{number}.gguf"))

"""Compare load_tokenizer with llama.cpp: ids, decoded text and end tokens. Needs llama-cpp-python.

python bench/vocabularies_beside_llama_cpp.py [FOLDER] [--texts N]

With a folder, on each GGUF file in it, and on the texts and ids in FILE.inp and FILE.out where they exist.
Without one, on the tests' small vocabularies, which have every pre-tokenizer.
"""

from __future__ import annotations

import argparse
import random
import re
import sys
import tempfile
import time
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

import qbench
import qbench.nn._gguf.file_tokenizer  # so that importing transformers is not timed
from qbench._families.tokens import special_ids
from qbench.nn import load_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import vocabularies


def stored_cases(path: Path) -> list[tuple[str, list[int]]]:
    if not (inputs := Path(f"{path}.inp")).exists():
        return []
    texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=False)]


def any_characters(count: int) -> list[str]:
    """From those that Unicode 3.2 had, whose classes every library's tables agree on."""
    known = [chr(n) for n in range(1, 0x10000) if unicodedata.ucd_3_2_0.category(chr(n)) not in ("Cn", "Cs")]
    return random.Random(0).sample(known[:0x2800], count) + random.Random(0).sample(known, count // 4)


def is_known(text: str, metadata: dict[str, Any]) -> bool:
    """Whether the text has one of the differences that docs/tokenizers.md lists."""
    strips = "phi" in metadata.get("general.name", "").lower() or "<mask>" in text
    if strips and re.search(r"[>\]]\s*[^\S\t-\r ]|[^\S\t-\r ]\s*<mask>", text):
        return True
    if metadata["tokenizer.ggml.model"] == "t5":
        return any(unicodedata.category(each) in ("Mn", "Mc", "Me", "Cf") for each in text)
    return metadata["tokenizer.ggml.model"] == "bert" and "\u2581" in text


def compare(name: str, path: Path, count: int) -> bool:
    start = time.perf_counter()
    ours = load_tokenizer(path)
    seconds, theirs = time.perf_counter() - start, vocabularies.LlamaCpp(path)
    metadata = qbench.open_gguf(path).metadata
    tokens, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    texts = vocabularies.texts(count - count // 4, vocabularies.markers_of(tokens, types), seed=2)
    texts += vocabularies.texts(count // 4, any_characters(2000), seed=3)
    cases = stored_cases(path)
    failed = [text for text, ids in cases if ours.encode(text, add_special_tokens=False) != ids]
    wanted = list(map(theirs.encode, texts))
    differ = [text for text, a, b in zip(texts, ours(texts).input_ids, wanted, strict=True) if a != b]
    unexplained = [text for text in differ if not is_known(text, metadata)]
    # llama.cpp's pieces keep the space before the first word, and WordPiece's before punctuation.
    garbled = [
        text
        for text, ids in zip(texts, wanted, strict=True)
        if metadata["tokenizer.ggml.model"] != "bert"
        and theirs.pieces(ids, special=False).lstrip(" ")
        != ours.decode(ids, skip_special_tokens=True).lstrip(" ")
    ]
    ends = sorted(
        filter(lambda at: at is not None, np.ravel(special_ids(metadata, len(tokens))["eos_token_id"]))
    )
    print(
        f"{name:32} {len(tokens):7,} tokens in {seconds:4.2f} s; "
        f"stored {len(cases) - len(failed)}/{len(cases)}, "
        f"random {count - len(differ)}/{count}, decoded {count - len(garbled)}/{count}, "
        f"ends {'agree' if ends == theirs.ends() else 'DIFFER'}",
        *(f"\n    {min(found, key=len)!a}" for found in (failed, unexplained, garbled) if found),
    )
    return not (failed or unexplained or garbled) and ends == theirs.ends()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--texts", type=int, default=4000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder:
            files = {path.stem: path for path in sorted(options.folder.glob("*.gguf"))}
        else:
            samples = vocabularies.samples().items()
            files = {name: vocabularies.write(Path(scratch, name), sample) for name, sample in samples}
        agreed = [compare(name, path, options.texts) for name, path in files.items()]
    print(f"{sum(agreed)} of {len(agreed)} vocabularies agree, apart from the known differences")


if __name__ == "__main__":
    main()

"""Published tokenizers on thousands of random texts, beside their checkpoints and beside llama.cpp.

QBENCH_TEST_CHECKPOINTS has folders or Hub names, separated by commas. QBENCH_TEST_VOCABULARIES names a folder
of GGUF files, such as llama.cpp's models/. FILE.inp and FILE.out there may have texts and their ids.
"""

import os
import random
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import vocabularies

import qbench
from qbench._families.tokens import special_ids
from qbench._families.tokens.codec import Codec
from qbench._families.tokens.differences import cut_words_as_llama_cpp
from qbench._families.tokens.vocabulary import Vocabulary
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.source_tokenizer import source_tokenizer
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.nn import load_tokenizer

pytestmark = pytest.mark.thorough

CHECKPOINTS = list(filter(None, os.environ.get("QBENCH_TEST_CHECKPOINTS", "").split(",")))
FOLDER = os.environ.get("QBENCH_TEST_VOCABULARIES")
FILES = sorted(Path(FOLDER).glob("*.gguf")) if FOLDER else []
SAMPLES = vocabularies.samples()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_converted_tokenizer_gives_its_checkpoints_ids(name, tmp_path):
    folder = ModelFolder(name)
    metadata = tokenizer_metadata(folder, folder.read_json("config.json")["vocab_size"], None)
    qbench.save_gguf(path := tmp_path / "m.gguf", {}, metadata | {"general.architecture": "llama"})
    source, readers = source_tokenizer(folder), (Codec(metadata), load_tokenizer(path))
    for text in vocabularies.texts(3000, source.all_special_tokens[:6]):
        assert [each.encode(text) for each in readers] == [source.encode(text)] * 2, text


@pytest.mark.parametrize(
    "path", [each for each in FILES if Path(f"{each}.inp").exists()], ids=os.path.basename
)
def test_the_stored_texts_get_their_ids(path):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines, tokenizer = Path(f"{path}.out").read_text().splitlines(), load_tokenizer(path)
    for text, line in zip(texts, lines, strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text


def any_characters(count):
    """From those that Unicode 3.2 had, whose classes every library's tables agree on."""
    known = [chr(n) for n in range(1, 0x10000) if unicodedata.ucd_3_2_0.category(chr(n)) not in ("Cn", "Cs")]
    return random.Random(0).sample(known[:0x2800], count) + random.Random(0).sample(known, count // 4)


def has_documented_difference(text, metadata):
    strips = "phi" in metadata.get("general.name", "").lower() or "<mask>" in text
    if strips and re.search(r"[>\]]\s*[^\S\t-\r ]|[^\S\t-\r ]\s*<mask>", text):
        return True
    if metadata["tokenizer.ggml.model"] == "t5":
        return any(unicodedata.category(each) in ("Mn", "Mc", "Me", "Cf") for each in text)
    return metadata["tokenizer.ggml.model"] == "bert" and "\u2581" in text


@pytest.mark.parametrize("source", [*FILES, *SAMPLES], ids=os.path.basename)
def test_ids_decoded_texts_and_end_tokens_are_llama_cpps(source, tmp_path):
    pytest.importorskip("llama_cpp")
    path = vocabularies.write(tmp_path / "m.gguf", SAMPLES[source]) if source in SAMPLES else source
    ours, theirs, metadata = (
        load_tokenizer(path),
        vocabularies.LlamaCpp(path),
        qbench.open_gguf(path).metadata,
    )
    if metadata["tokenizer.ggml.model"] == "bert":  # we cut words by BERT's own rules; test_ids.py has those
        cut_words_as_llama_cpp(ours.backend_tokenizer, Vocabulary(metadata))
    tokens, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    ends = np.ravel(special_ids(metadata, len(tokens))["eos_token_id"])
    assert sorted(each for each in ends if each is not None) == theirs.ends()

    texts = vocabularies.texts(3000, vocabularies.markers_of(tokens, types), seed=2)
    texts += vocabularies.texts(1000, any_characters(2000), seed=3)
    for text, ids in zip(texts, ours(texts).input_ids, strict=True):
        wanted = theirs.encode(text)
        assert ids == wanted or has_documented_difference(text, metadata), text
        # llama.cpp's pieces keep the space before the first word, and WordPiece's before punctuation.
        if metadata["tokenizer.ggml.model"] != "bert":
            decoded = ours.decode(wanted, skip_special_tokens=True)
            assert decoded.lstrip(" ") == theirs.pieces(wanted, special=False).lstrip(" "), text

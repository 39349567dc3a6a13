"""load_tokenizer gives llama.cpp's ids and end tokens, which llama_cpp.json holds. WordPiece has BERT's.

Run as a script, with llama-cpp-python and with tests/ on the path, this file writes that one anew.
"""

import json
import tempfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import transformers
import vocabularies
from vocabularies import CONTROL, NORMAL, USER

import qbench
from qbench._families.tokens import special_ids
from qbench._families.tokens.differences import cut_words_as_llama_cpp
from qbench._families.tokens.vocabulary import Vocabulary
from qbench.nn import load_tokenizer

SAMPLES = vocabularies.samples()
STORED = Path(__file__).with_name("llama_cpp.json")
PHRASE = " It's 12345 théâtres,\n\n  中文🙂</s>Z"
# Where docs/tokenizers.md says that we differ.
LEFT_OUT = {"WordPiece": "▁", "Phi-3": "\u00a0\u3000\u2028\x85"}


def texts_for(name):
    sample = SAMPLES[name]
    texts = vocabularies.texts(100, vocabularies.markers_of(sample["tokens"], sample["token_type"]), seed=5)
    left_out = {ord(each): None for key, some in LEFT_OUT.items() if name.startswith(key) for each in some}
    return ["", *(text.translate(left_out) for text in texts)]


def summary(name, tokenizer, ends):
    """The ids of one phrase, to read, and a checksum of those of many texts."""
    ids = [tokenizer.encode(text) for text in texts_for(name)]
    return {"ends": ends, "phrase": tokenizer.encode(PHRASE), "texts": zlib.crc32(json.dumps(ids).encode())}


@pytest.mark.parametrize("name", SAMPLES)
def test_ids_and_end_tokens_are_llama_cpps(name, tmp_path):
    metadata = {"general.name": SAMPLES[name].get("name", "")}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in SAMPLES[name].items()}
    qbench.save_gguf(tmp_path / "m.gguf", {}, metadata)
    tokenizer, size = load_tokenizer(tmp_path / "m.gguf"), len(SAMPLES[name]["tokens"])
    if name.startswith("WordPiece"):
        cut_words_as_llama_cpp(tokenizer.backend_tokenizer, Vocabulary(metadata))
    ends = sorted(np.ravel(special_ids(metadata, size)["eos_token_id"]).tolist())
    assert summary(name, tokenizer, ends) == json.loads(STORED.read_text())[name]
    assert sorted(tokenizer.get_vocab().values()) == list(range(size))


@pytest.mark.parametrize(("capitals", "stated"), [("", None), ("AB", None), ("AB", True), ("", False)])
def test_wordpiece_from_llama_cpps_converter_gives_berts_own_ids(tmp_path, capitals, stated):
    texts = [*vocabularies.texts(100), "a" * 100, "a" * 101, "A covid B"]
    letters = sorted({*unicodedata.normalize("NFD", "".join(texts).lower()), *capitals} - {"▁"})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    lowercase = not capitals if stated is None else stated
    source = transformers.BertTokenizer({text: at for at, text in enumerate(pieces)}, do_lower_case=lowercase)
    source.add_tokens(["covid"])
    keys = vocabularies.wordpiece(**{} if stated is None else {"normalizer.lowercase": stated})
    keys["tokens"] = [*pieces[:5], *(f"▁{each}" for each in letters), *letters, "▁covid"]
    keys["token_type"] = np.array([CONTROL] * 5 + [NORMAL] * 2 * len(letters) + [USER], np.int32)
    qbench.save_gguf(tmp_path / "m.gguf", {}, {f"tokenizer.ggml.{key}": each for key, each in keys.items()})
    assert load_tokenizer(tmp_path / "m.gguf")(texts).input_ids == source(texts).input_ids


@pytest.mark.parametrize("name", ["SentencePiece", "Gemma 4", "gpt-oss", "infilling"])
def test_control_tokens_can_be_plain_text_and_are_skipped_as_in_llama_cpp(name, tmp_path):
    pytest.importorskip("llama_cpp")
    path = vocabularies.write(tmp_path / "m.gguf", SAMPLES[name])
    ours, theirs = load_tokenizer(path), vocabularies.LlamaCpp(path)
    for text in texts_for(name):
        assert ours.encode(text, split_special_tokens=True) == theirs.encode(text, split_special_tokens=True)
        ids = theirs.encode(f"a{text}")
        assert ours.decode(ids, skip_special_tokens=True) == theirs.pieces(ids, special=False).lstrip(" ")


if __name__ == "__main__":
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, sample in SAMPLES.items():
            theirs = vocabularies.LlamaCpp(vocabularies.write(Path(folder, name), sample))
            lines.append(f"{json.dumps(name)}: {json.dumps(summary(name, theirs, theirs.ends()))}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""A converted tokenizer gives its source's ids, also where GGUF's keys cannot say how."""

import json

import numpy as np
import pytest
import transformers
import vocabularies
from gguf_samples import PROSE, WORDS, save_tokenizer
from tokenizers import AddedToken, Regex, processors
from tokenizers import normalizers as change
from tokenizers import pre_tokenizers as cut

import qbench
from qbench._families.tokens import limits
from qbench._families.tokens.codec import Codec
from qbench._families.tokens.differences import llama_cpp_differences
from qbench._families.tokens.pipeline import MERGES, PIPELINE, is_bounded, without_pipeline
from qbench._families.tokens.pre_tokenizers import PRE_TOKENIZERS
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.nn import load_tokenizer
from qbench.nn._gguf.tokenizer import metadata_of

TEXTS = [PROSE, *vocabularies.texts(150, ["<s>", "</s>", "[MASK]", "<gap>", "NEW", "new", "a" * 120], seed=4)]
PIECES = [*"aeBé中文字\u1112\u1161\u11ab", "the", "The", "중", "中文"]
BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES, *(f"##{piece}" for piece in PIECES)]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def converted(folder, size=400, **config):
    write(folder, config=config)
    return tokenizer_metadata(ModelFolder(str(folder)), size, None)


def loaded(folder, metadata):
    qbench.save_gguf(folder / "m.gguf", {}, metadata)
    return load_tokenizer(folder / "m.gguf")


def assert_same_ids(folder, metadata, source):
    """From the file, without transformers, and after an export."""
    wanted, tokenizer = source(TEXTS).input_ids, loaded(folder, metadata)
    assert tokenizer(TEXTS).input_ids == wanted == list(map(Codec(metadata).encode, TEXTS))
    assert tokenizer("a", "e").input_ids == source("a", "e").input_ids
    assert list(map(Codec(without_pipeline(metadata)).encode, TEXTS)) != wanted
    exported = metadata_of(tokenizer, len(tokenizer))
    np.testing.assert_equal(exported, {key: metadata[key] for key in metadata.keys() - {"general.name"}})


def twice_framed(made):
    names = [("<s>", 1), ("</s>", 2)]
    made.post_processor = processors.TemplateProcessing("<s> </s> $A", "<s> $A </s> </s> $B", names)


def after_specials_no_space(made):
    made.normalizer, made.pre_tokenizer = None, cut.Metaspace(prepend_scheme="first", split=False)


@pytest.mark.parametrize(
    ("kind", "edit", "note"),
    [
        ("qwen2", lambda made: setattr(made, "normalizer", change.NFC()), "not in NFC"),
        ("gpt-2", lambda made: made.add_tokens([AddedToken("<gap>", lstrip=True)]), "beside added tokens"),
        ("gpt-2", lambda made: made.add_tokens([AddedToken("new", single_word=True)]), "beside added tokens"),
        ("llama-bpe", twice_framed, "most texts"),
        ("sentencepiece", after_specials_no_space, "beside added tokens"),
        (
            "sentencepiece",
            lambda made: made.add_tokens([AddedToken("▁▁", normalized=False)]),
            "runs of blanks",
        ),
    ],
)
def test_a_bpe_keeps_what_gguf_cannot_say(tmp_path, kind, edit, note):
    edit(made := save_tokenizer(tmp_path, kind))
    made.save(str(tmp_path / "tokenizer.json"))
    metadata, source = converted(tmp_path), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert_same_ids(tmp_path, metadata, source)
    assert_same_ids(tmp_path, metadata_of(source, 400), source)
    assert note in llama_cpp_differences(metadata)[0]
    assert (MERGES in metadata) == (kind == "sentencepiece")


@pytest.mark.parametrize(
    ("options", "note"),
    [({}, "Korean"), ({"tokenize_chinese_chars": False, "do_lower_case": False}, "Chinese")],
)
def test_a_bert_keeps_its_settings_and_its_length(tmp_path, options, note):
    vocabulary = {
        text: at
        for at, text in enumerate([*BERT, *(f"##{jamo}" for jamo in "\u1100\u116e\u11a8\u110b\u1165")])
    }
    source = transformers.BertTokenizer(vocabulary, model_max_length=9, **options)
    source.add_tokens(["NEW"])
    source.save_pretrained(tmp_path)
    metadata = converted(tmp_path, 50)
    assert_same_ids(tmp_path, metadata, source)
    assert note in llama_cpp_differences(metadata)[0]
    assert loaded(tmp_path, metadata)(TEXTS, truncation=True) == source(TEXTS, truncation=True)


def test_sentence_transformers_settings_count(tmp_path):
    source = transformers.BertTokenizer({text: at for at, text in enumerate(BERT)}, do_lower_case=False)
    source.save_pretrained(tmp_path)
    write(tmp_path, sentence_bert_config={"do_lower_case": True, "max_seq_length": 4})
    metadata = converted(tmp_path, len(BERT))
    assert loaded(tmp_path, metadata).encode("THE É a", truncation=True) == source.encode("the é")
    assert Codec(without_pipeline(metadata)).encode("THE É") == source.encode("the é")  # llama.cpp's too


def test_a_step_that_transformers_class_drops_is_kept(tmp_path):
    made = save_tokenizer(tmp_path, "smollm")
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    metadata = converted(tmp_path, model_type="llama")
    assert Codec(metadata).encode("a\n\n  1") == made.encode("a\n\n  1").ids
    assert not llama_cpp_differences(metadata)


def test_a_file_without_the_key_truncates_at_its_context_and_gets_one_if_its_tokenizer_changes(tmp_path):
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabularies.bpe("qwen2").items()}
    tokenizer = loaded(tmp_path, keys | {"general.architecture": "llama", "llama.context_length": 5})
    assert len(tokenizer.encode(PROSE, truncation=True)) == 5
    assert PIPELINE not in metadata_of(tokenizer, len(tokenizer))
    tokenizer.backend_tokenizer.normalizer = change.Lowercase()
    assert Codec(metadata_of(tokenizer, len(tokenizer))).encode("THE") == tokenizer.encode("the")


def test_a_later_edit_of_ggufs_keys_counts(tmp_path):
    save_tokenizer(tmp_path, "llama-bpe")
    metadata = converted(tmp_path)
    edited = metadata | {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.pre": "of-next-year"}
    assert [1, *Codec(edited).encode(PROSE)] == Codec(metadata).encode(PROSE)


def test_end_tokens_past_llama_cpps_three_are_named(tmp_path):
    save_tokenizer(tmp_path)
    (note,) = llama_cpp_differences(converted(tmp_path, eos_token_id=[67, 68, 69]))
    assert note == "llama.cpp will not stop at 'c'."


def splitting(pattern):
    return {
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Isolated",
            "invert": False,
        }
    }


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "its version is 2"),
        ({"added": 3}, "malformed"),
        ({"spellings": [[400, "a"]]}, "not among the file's 400"),
        ({"spellings": [[5, "a"]]}, "spelled alike"),
        ({"options": {"dropout": 0.5}}, "slow or random"),
        ({"normalizer": {"type": "Unheard"}}, "cannot build"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 11}}, "out of proportion"),
        ({"post_processor": {"type": "BertProcessing", "sep": ["a", 400], "cls": ["b", 1]}}, "not among"),
        *((splitting(each), "out of proportion") for each in ("(a+)+b", "(?:a|a){9}", r"(a)\1", ".*.*.*b")),
    ],
)
def test_a_damaged_key_says_why(tmp_path, changes, message):
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabularies.bpe("qwen2").items()}
    keys |= {key: keys[key][:400] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    held = {"version": 1, "options": {}, "spellings": [], "added": [], "frame": [None, None], "max_length": 8}
    with pytest.raises(ValueError, match=message):
        Codec(keys | {PIPELINE: json.dumps(held | changes)})


def test_the_patterns_of_real_models_pass_as_bounded():
    ways = {name: way.patterns for name, way in PRE_TOKENIZERS.items()} | {"as published": [WORDS % "{1,3}"]}
    refused = {name for name, patterns in ways.items() if not all(map(is_bounded, map(splitting, patterns)))}
    assert refused == {"exaone-moe"}


def test_a_pattern_that_no_reader_would_run_gives_way_to_llama_cpps(tmp_path):
    made = save_tokenizer(tmp_path, "qwen2")
    nested = Regex((WORDS % "").replace(r"\p{L}+", r"(?:\p{L}+)+"))
    made.pre_tokenizer = cut.Sequence([cut.Split(nested, "isolated"), made.pre_tokenizer[1]])
    made.normalizer = change.NFC()
    made.save(str(tmp_path / "tokenizer.json"))
    codec = Codec(converted(tmp_path))
    assert list(map(codec.encode, TEXTS)) == [made.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("pre", "text", "message"),
    [
        ("llama-bpe", ("a", "\n", 1_000_001), "run of blanks .* 1,000,000"),
        ("gpt-4o", ("1", "Ж", 1_000_001), "run of letters"),
        ("gpt-2", ("", "ab ", 17_000_000), "characters is past the limit of 50,000,000"),
        ("tekken-num3", ("a", "1²", 5001), "run of digits .* 10,000"),
        ("superbpe", ("", "7", 10_001), "run of digits"),
    ],
)
def test_a_text_past_a_limit_is_refused(tmp_path, pre, text, message):
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabularies.bpe(pre).items()}
    tokenizer, text = loaded(tmp_path, keys), text[0] + text[1] * text[2]
    for call in (
        Codec(keys).encode,
        tokenizer.encode,
        tokenizer.tokenize,
        lambda text: tokenizer(text=["a", text]),
    ):
        with pytest.raises(ValueError, match=message):
            call(text)


@pytest.mark.parametrize(
    ("pre", "text"), [("qwen2", "7" * 20_000), ("afmoe", "a " + "7" * limits.LONGEST_NUMBER)], ids=len
)
def test_a_text_within_the_limits_comes_back(pre, text):
    codec = Codec({f"tokenizer.ggml.{key}": value for key, value in vocabularies.bpe(pre).items()})
    assert codec.decode(codec.encode(text)) == text

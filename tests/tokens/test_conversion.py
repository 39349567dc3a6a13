"""A checkpoint's tokenizer, converted and loaded again, against the library that it came from."""

import io
import json

import numpy as np
import pytest
import tokenizers
import transformers
import vocabularies
from gguf_samples import PROSE, WORDS, run, save_model, save_tokenizer
from tokenizers import normalizers
from tokenizers import pre_tokenizers as steps

import qbench
from qbench._families.tokens import special_ids
from qbench._families.tokens.backend import cuts_of, normalizer_of
from qbench._families.tokens.pre_tokenizers import PRE_TOKENIZERS
from qbench._families.tokens.recognition import _words
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.nn import load_tokenizer

TEXTS = [PROSE, *(text.replace("▁", "") for text in vocabularies.texts(80, seed=9))]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def convert(folder, size=400):
    """The keys without their prefix, the tokenizer that they give, and the end tokens."""
    if not (folder / "config.json").exists():
        write(folder, config={})
    metadata = tokenizer_metadata(ModelFolder(str(folder)), size, None)
    qbench.save_gguf(folder / "m.gguf", {}, metadata)
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    return keys, load_tokenizer(folder / "m.gguf"), special_ids(metadata, size)["eos_token_id"]


def split(*patterns, behavior="isolated", invert=False):
    cuts = [steps.Split(tokenizers.Regex(pattern), behavior, invert) for pattern in patterns]
    return steps.Sequence([*cuts, steps.ByteLevel(add_prefix_space=False, use_regex=False)])


def cased(contraction, digits):
    upper, lower, lead = (
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
        r"[^\r\n\p{L}\p{N}]?",
    )
    words = f"{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


WITH_MARKS = (WORDS % "").replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("name", "cuts", "takes_words"),
    [
        ("qwen35", split(WITH_MARKS), False),
        ("dbrx", split(WORDS % "{1,3}", behavior="removed", invert=True), False),  # Phi-4 and Granite 4
        ("llama-bpe", split(WORDS % "{1,3}"), True),
        ("gpt-4o", split(cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}")), True),
        ("tekken", split(cased("", "")), True),
        ("deepseek-v3", split(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK), False),
        (None, split(WORDS % "{1,2}"), False),
    ],
)
def test_a_way_of_cutting_is_known_as_checkpoints_spell_it(tmp_path, name, cuts, takes_words):
    made = save_tokenizer(tmp_path)
    made.normalizer, made.pre_tokenizer, made.model.ignore_merges = normalizers.NFC(), cuts, takes_words
    made.save(str(tmp_path / "tokenizer.json"))
    if name is None:
        with pytest.raises(ValueError, match="--pre-tokenizer"):
            convert(tmp_path)
    else:
        keys, tokenizer, _ = convert(tmp_path)
        assert keys["pre"] == name and tokenizer.encode(PROSE) == made.encode(PROSE).ids


def test_the_probe_tells_all_ways_of_cutting_apart():
    ways = {(way.patterns, way.replacements): way for way in PRE_TOKENIZERS.values()}.values()
    cut = {tuple(_words(normalizer_of(way), steps.Sequence(cuts_of(way)))) for way in ways}
    assert len(cut) == len(ways)


@pytest.mark.parametrize(("has_prefix", "rule"), [(True, "identity"), (False, "identity"), (True, "nfkc_cf")])
def test_tokenizer_model_is_enough(tmp_path, has_prefix, rule):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE] * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name=rule,
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        user_defined_symbols=[] if has_prefix else ["<table>", "▁▁", "▁▁▁"],  # as in Gemma
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    if rule != "identity":
        save_model(whole := tmp_path / "whole")
        (whole / "tokenizer_config.json").unlink()
        (whole / "tokenizer.json").unlink()
        (whole / "tokenizer.model").write_bytes(model.getvalue())
        status, printed, _ = run("quantize", whole, whole / "m.gguf", "--format=f16")
        assert status == 0 and "llama.cpp will give other tokens" in printed
    write(tmp_path, added_tokens={"<|stop|>": 340, "extra": 342})
    _, tokenizer, ends = convert(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = [*TEXTS, "a<table>the"] if rule == "identity" else [PROSE, "THE \ufb01ne \uff57eather"]
    assert tokenizer(texts).input_ids == theirs.encode(texts, add_bos=True)
    assert tokenizer.encode("<|stop|>extra") == [1, 340, 342] and ends == 2


def test_a_tokenizer_model_of_another_kind_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"tokenizer\.model is no SentencePiece model"):
        convert(tmp_path)


@pytest.mark.parametrize(("model_type", "kind"), [("gemma3_text", "llama"), ("gemma4_text", "gemma4")])
def test_gemmas_tokenizers(tmp_path, model_type, kind):
    made = save_tokenizer(tmp_path, "sentencepiece")
    made.normalizer = normalizers.Replace(" ", "▁")
    made.add_special_tokens(["<|tool_call>", "<image>"])
    made.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"text_config": {"model_type": model_type, "eos_token_id": [2, 300]}})
    with pytest.warns(UserWarning, match="past the model's .* embeddings: '<image>'"):
        keys, tokenizer, ends = convert(tmp_path, made.get_vocab_size() - 1)
    assert (keys["model"], ends) == (kind, [2, 300])
    assert keys["token_type"][-1] == (vocabularies.USER if kind == "gemma4" else vocabularies.CONTROL)
    lines = "".join(TEXTS).split("\n")  # no token of Gemma's own goes past a line's end
    assert tokenizer(lines).input_ids == [made.encode(line).ids for line in lines]


@pytest.mark.parametrize("lowercase", [True, False])
def test_berts_word_list(tmp_path, lowercase):
    words = ["the", "The", "é", "##re", "#", "###", ",", *"aehtor", *(f"##{letter}" for letter in "aehtorâé")]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    write(tmp_path, tokenizer_config={"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase})
    keys, tokenizer, _ = convert(tmp_path, len(tokens))
    assert keys["tokens"][4:12] == ["[MASK]", "▁the", "▁The", "▁é", "re", "▁#", "#", "▁,"]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(f"{PROSE}[MASK] #é") == theirs(f"{PROSE}[MASK] #é")
    assert (tokenizer.pad_token_id, tokenizer.mask_token_id) == (0, 4)


def test_no_added_token_or_end_token_is_lost(tmp_path):
    size = save_tokenizer(tmp_path).get_vocab_size()
    names = ["<one>", "<two>", "<|im_end|>", "<three>", "<four>"]
    added = {size + at: {"content": name, "special": True} for at, name in enumerate(names)}
    write(
        tmp_path,
        tokenizer_config={"eos_token": "<one>", "added_tokens_decoder": added},
        config={"eos_token_id": size + 1},
        generation_config={"eos_token_id": list(added)[2:], "suppress_tokens": [9, 4000]},
    )
    keys, tokenizer, ends = convert(tmp_path)
    assert tokenizer.encode("".join(names)) == list(added)
    assert np.array_equal(sorted(ends), [2, *added])
    assert [keys[f"{role}_token_id"] - size for role in ("eos", "eot", "eom")] == [0, 1, 3]
    assert keys["suppress_tokens"].tolist() == [9]


def test_a_command_prints_a_warning_as_one_line(tmp_path):
    save_model(tmp_path)
    write(tmp_path, added_tokens={"<image>": 384})
    status, _, error = run("quantize", tmp_path, tmp_path / "m.gguf", "--format=f16")
    assert status == 0
    assert "Warning: leaving out the added tokens past the model's 384 embeddings: '<image>'" in error.split(
        "\n"
    )


def test_an_embedder_converts_and_cannot_generate(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=6, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    assert run("quantize", tmp_path, tmp_path / "m.gguf", "--format=f16")[0] == 0
    status, _, error = run("generate", tmp_path / "m.gguf", "--prompt=a")
    assert status == 2 and "is an embedding model" in error

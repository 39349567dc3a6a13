"""A file's tokenizer as a transformers tokenizer, and its way back into a file."""

import copy
import pickle

import numpy as np
import pytest
import transformers
import vocabularies
from vocabularies import CONTROL, NORMAL, UNUSED, USER, bpe, sentencepiece, wordpiece

import qbench
from qbench._evaluate.generating import encode_prompt
from qbench._families.tokens import special_ids
from qbench.nn import load_tokenizer
from qbench.nn._gguf.tokenizer import metadata_of

TEXTS = vocabularies.texts(60, ["</s>", "<|user|>", "né"], seed=7)
EXTRA = [("<|user|>", CONTROL), ("né", USER), ("[PAD1]", UNUSED)]
KINDS = {
    "bytes": bpe("tekken", EXTRA),
    "Gemma 4": bpe("gemma4", [*EXTRA, ("<turn|>", CONTROL)], model="gemma4"),
    "SentencePiece": sentencepiece(EXTRA),
    "WordPiece": wordpiece(),
    "Unigram": sentencepiece(model="t5", unknown_token_id=0, eos_token_id=2, remove_extra_whitespaces=True),
}


def keys_of(vocabulary):
    prefixes = {"name": "general.", "chat": "tokenizer."}
    return {prefixes.get(key[:4], "tokenizer.ggml.") + key: value for key, value in vocabulary.items()}


@pytest.fixture
def reload(tmp_path):
    def from_keys(metadata):
        qbench.save_gguf(tmp_path / "m.gguf", {}, {key: v for key, v in metadata.items() if v is not None})
        return load_tokenizer(tmp_path / "m.gguf")

    return from_keys


@pytest.fixture
def load(reload):
    return lambda vocabulary: reload(keys_of(vocabulary))


@pytest.mark.parametrize("kind", [*KINDS, "Phi-3"])
def test_copies_of_every_sort_give_the_same_ids_and_text(load, kind, tmp_path):
    tokenizer = load(KINDS.get(kind) or sentencepiece(EXTRA, name="phi3"))
    tokenizer.save_pretrained(tmp_path / "saved")
    transformers.LlamaConfig().save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    wanted = tokenizer(TEXTS, padding=True)
    for other in (saved, pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert other(TEXTS, padding=True) == wanted and len(other) == len(tokenizer)
        assert other.decode(wanted.input_ids) == tokenizer.decode(wanted.input_ids)


@pytest.mark.parametrize("kind", ["bytes", "Gemma 4", "SentencePiece"])
def test_text_comes_back_and_padding_does_not(load, kind):
    tokenizer = load(KINDS[kind])
    for text in vocabularies.texts(60, seed=8):
        ids = [*tokenizer.encode(text := text.replace("▁", "")), tokenizer.convert_tokens_to_ids("[PAD1]")]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_added_tokens_are_plain_text_in_any_script(load):
    added = ["café", "你好", "new word", "    ", "(é+)", "<\uff5cbegin▁of: text\uff5c>"]
    first = len(bpe("qwen2")["tokens"])
    tokenizer = load(
        bpe("qwen2", [(text, USER) for text in added], bos_token_id=first + 5, add_bos_token=True)
    )
    ids = tokenizer.encode("".join(added[:5]))
    assert ids == [first + 5, *range(first, first + 5)]
    assert tokenizer.decode(ids) == added[5] + "".join(added[:5])


def test_a_role_does_not_make_a_plain_token_special(load):
    plain, named = (load(bpe("qwen2", padding_token_id=at)) for at in (0, 3 + ord("e")))
    assert named.pad_token == "e" and named(TEXTS) == plain(TEXTS)


def test_an_encoder_gets_pairs_with_their_types_and_pads_on_the_right(load):
    found = load(wordpiece())(["a", "a a"], ["e", "e"], padding=True)
    a, e = (wordpiece()["tokens"].index(text) for text in ("▁a", "▁e"))
    assert found.input_ids[0] == [2, a, 3, e, 3, 0] and found.token_type_ids[0] == [0, 0, 0, 1, 1, 0]


def test_templates_are_found_by_name(load):
    tokenizer = load(bpe("qwen2", **{"chat_template": "plain", "chat_template.tool_use": "tools"}))
    turn = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(turn, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(turn, tokenize=False, tools=[{"name": "f"}]) == "tools"


@pytest.mark.parametrize(("start", "adds", "count"), [("", True, 1), ("<s>", True, 1), ("", False, 0)])
def test_a_chat_prompt_has_its_bos_once(load, start, adds, count):
    tokenizer = load(sentencepiece(add_bos_token=adds, chat_template=start + "{{ messages[0].content }}"))
    wanted = [1] * count + tokenizer.encode("the", add_special_tokens=False)
    assert encode_prompt(tokenizer, [{"role": "user", "content": "the"}]) == wanted


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [
        (bpe(None), "pre-tokenizer .* is missing"),
        (sentencepiece(scores=None), "scores are all the same"),
    ],
)
def test_what_may_give_other_ids_is_warned_of(load, vocabulary, message):
    with pytest.warns(UserWarning, match=message):
        load(vocabulary)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rwkv"}, "'rwkv', and qbench knows"),
        ({"pre": "made-up"}, "'made-up', which qbench lacks"),
        ({"merges": None}, "merges is missing"),
        ({"tokens": np.arange(3)}, "tokens must be a list of texts"),
        ({"tokens": ["a", "b", "a"]}, "'a' appears more than once"),
        ({"token_type": np.ones(2, np.int32)}, "a number for each"),
        ({"add_bos_token": "yes"}, "true or false"),
        ({"chat_template": 3}, "chat_template must be text"),
        ({"metaspace.prepend_scheme": "always"}, "never or first"),
    ],
)
def test_damage_is_named(load, changes, message):
    with pytest.raises(ValueError, match=f"cannot build.*{message}"):
        load(bpe("qwen2") | changes)
    assert special_ids(keys_of(bpe("qwen2") | changes), 3)["eos_token_id"] == 2


def test_odd_tokens_merges_and_ids_do_no_harm(load):
    clean = bpe("qwen2")
    odd = bpe("qwen2", [("", NORMAL), ("\udcff", USER)], padding_token_id=10**6)
    odd["merges"] = ["", "x", "no such", *odd["merges"], *odd["merges"][::-1]]
    assert load(odd)(TEXTS, padding=True) == load(clean)(TEXTS, padding=True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_tokenizer_gives_the_files_keys(load, kind):
    vocabulary = KINDS[kind] | {"chat_template": "a", "chat_template.rag": "b", "unheard_of": 3}
    tokenizer = pickle.loads(pickle.dumps(load(vocabulary | {"name": "m"})))
    np.testing.assert_equal(metadata_of(tokenizer, len(tokenizer)), keys_of(vocabulary))


@pytest.mark.parametrize("kind", KINDS)
def test_changes_reach_the_keys(load, reload, kind):
    tokenizer = load(KINDS[kind] | {"chat_template": "a", "chat_template.b": "b", "chat_templates": ["b"]})
    size = len(tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.add_tokens(["newword"])
    tokenizer.chat_template = "new"
    with pytest.raises(ValueError, match="'newword' is past"):
        metadata_of(tokenizer, size + 1)
    again = reload(metadata := metadata_of(tokenizer, size + 8))
    assert (len(again), again.eos_token_id, again.chat_template) == (size + 8, size, "new")
    assert again.encode("<stop>newword", add_special_tokens=False) == [size, size + 1]
    assert again.tokenize("a newword, anewword") == tokenizer.tokenize("a newword, anewword")
    assert metadata["tokenizer.ggml.token_type"][size:][:3].tolist() == [CONTROL, USER, UNUSED]
    assert "tokenizer.chat_templates" not in metadata


@pytest.mark.parametrize("kind", KINDS)
def test_any_other_tokenizer_is_converted(load, reload, kind, tmp_path):
    load(KINDS[kind] | {"chat_template": "a"}).save_pretrained(tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    again = reload(metadata := metadata_of(tokenizer, len(tokenizer)))
    assert metadata["tokenizer.ggml.model"] == KINDS[kind]["model"]
    assert metadata["tokenizer.ggml.tokens"] == KINDS[kind]["tokens"]
    assert again(TEXTS) == tokenizer(TEXTS) and again.chat_template == "a"
    with pytest.raises(TypeError, match="not str"):
        metadata_of("gpt2", 3)

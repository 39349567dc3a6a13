"""The tokenizer without transformers gives what transformers gives."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import transformers
import vocabularies
from vocabularies import CONTROL, bpe, sentencepiece, wordpiece

import qbench
from qbench._families.tokens.codec import Codec, TextStream
from qbench._families.tokens.special import TokenType
from qbench.nn import load_tokenizer

EXTRA = [("<|user|>", CONTROL)]
KINDS = {"bytes": bpe("qwen2", EXTRA), "SentencePiece": sentencepiece(EXTRA), "WordPiece": wordpiece()}
TEXTS = vocabularies.texts(40, ["</s>", "<|user|>", "🙂ß", "\ufffd"], seed=3)
TURNS = [{"role": "user", "content": "hé", "name": None}, {"role": "assistant", "content": "the"}]
ROLES = "".join(f"{{{{ {role}_token }}}}," for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def metadata_of(vocabulary, template=None):
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return keys | ({"tokenizer.chat_template": template} if template else {})


def test_the_token_types_are_ggufs():
    assert {kind.name: kind.value for kind in TokenType} == {kind.name: kind.value for kind in gguf.TokenType}


@pytest.mark.parametrize("kind", KINDS)
def test_texts_and_chats_get_transformers_ids(kind, tmp_path):
    metadata = metadata_of(KINDS[kind], ROLES + "{{ messages }}{{ tools }}{{ add_generation_prompt }}")
    qbench.save_gguf(tmp_path / "m.gguf", {}, metadata)
    codec, tokenizer = Codec(metadata), load_tokenizer(tmp_path / "m.gguf")
    for text in TEXTS:
        assert codec.encode(text) == (ids := tokenizer.encode(text))
        assert codec.decode(ids) == tokenizer.decode(ids, skip_special_tokens=True)
    apply = transformers.PreTrainedTokenizerFast.apply_chat_template
    assert codec.encode_chat(TURNS) == apply(tokenizer, TURNS, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(("start", "adds", "count"), [("", True, 1), ("<s>", True, 1), ("", False, 0)])
def test_a_chat_has_its_bos_once(start, adds, count):
    codec = Codec(metadata_of(sentencepiece(add_bos_token=adds), start + "{{ messages[1].content }}"))
    assert codec.encode_chat(TURNS) == [1] * count + codec.encode("the")[adds:]


@pytest.mark.parametrize(
    ("template", "turns", "error", "message"),
    [
        (None, TURNS, ValueError, "no chat template"),
        ("{{ raise_exception('no') }}", TURNS, ValueError, "template failed: no"),
        ("{{ nothing }}", TURNS, ValueError, "gave no text"),
        ("{{ messages[0].content }}", [{"content": "\ud800"}], ValueError, "not valid UTF-8"),
        ("llama2-sys", TURNS, ValueError, "only llama.cpp's name"),
        ("mistral-v7", [{"role": "tool", "content": "a"}], ValueError, "each role must be"),
        ("a", [], ValueError, "empty"),
        ("a", ["hello"], TypeError, "must be a dict"),
    ],
)
def test_a_chat_that_cannot_be_encoded_says_why(template, turns, error, message):
    with pytest.raises(error, match=message):
        Codec(metadata_of(KINDS["bytes"], template)).encode_chat(turns)


TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("the", "find_it")]


@pytest.mark.parametrize("tools", [None, [], TOOLS[:1], TOOLS])
@pytest.mark.parametrize("key", ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"])
def test_tools_reach_the_template_that_transformers_picks(key, tools, tmp_path):
    metadata = metadata_of(KINDS["bytes"], "plain") | {key: "{{ tools | tojson }}{{ messages[1].content }}"}
    qbench.save_gguf(tmp_path / "m.gguf", {}, metadata)
    apply, tokenizer = (
        transformers.PreTrainedTokenizerFast.apply_chat_template,
        load_tokenizer(tmp_path / "m.gguf"),
    )
    assert Codec(metadata).encode_chat(TURNS, tools) == apply(tokenizer, TURNS, tools=tools).input_ids


@pytest.mark.parametrize(
    ("tools", "error", "message"),
    [
        (TOOLS, ValueError, "ignores tools"),
        (TOOLS[:1], ValueError, "ignores tools"),  # whose name is in a message
        (TOOLS[0], TypeError, "must be a list"),
        ([{"type": "function"}], TypeError, "a tool must be a dict such as"),
    ],
)
def test_tools_that_the_model_would_not_see_are_an_error(tools, error, message):
    codec = Codec(metadata_of(KINDS["bytes"], "{# no tools #}{{ messages[1].content }}"))
    with pytest.raises(error, match=message):
        codec.encode_chat(TURNS, tools)


# From llama.cpp's llama_chat_apply_template.
NAMED = {
    "mistral-v1": " [INST] S\n\nU [/INST]  A </s> [INST] V [/INST]",
    "mistral-v3": "[INST] S\n\nU[/INST] A</s>[INST] V[/INST]",
    "mistral-v3-tekken": "[INST]S\n\nU[/INST] A </s>[INST]V[/INST]",
    "mistral-v7": "[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST]  A </s>[INST] V[/INST]",
    "mistral-v7-tekken": "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST] A </s>[INST]V[/INST]",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n A "
    "<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
}


@pytest.mark.parametrize("name", NAMED)
def test_a_template_that_is_only_a_name_is_llama_cpps(name):
    said = [("system", "S"), ("user", "U"), ("assistant", " A "), ("user", "V")]
    codec = Codec(metadata_of(KINDS["SentencePiece"], name))
    assert codec.encode_chat([{"role": role, "content": text} for role, text in said]) == codec.encode(
        NAMED[name]
    )


def test_a_damaged_vocabulary_says_why():
    with pytest.raises(ValueError, match="'a' appears more than once"):
        Codec(metadata_of(KINDS["bytes"] | {"tokens": ["a", "a"]}))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_a_forked_child_get_their_own_answers():
    codec = Codec(metadata_of(KINDS["bytes"], "{{ messages[0].content }}"))

    def check(word):
        for text in (f"{word} {count}" for count in range(20)):
            assert codec.encode_chat([{"content": text}]) == codec.encode(text)

    check("first")
    child = multiprocessing.get_context("fork").Process(target=check, args=["child"])
    child.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, "abc"))
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["bytes", "SentencePiece"])
@pytest.mark.parametrize("prompt", ["", "the", "🙂ß🙂", "a" + "<|user|>" * 20])
def test_a_stream_adds_up_to_the_whole_text(kind, prompt):
    codec = Codec(metadata_of(KINDS[kind]))
    start = codec.encode(prompt)
    for text in TEXTS:
        ids, stream = codec.encode(text), codec.stream(start)
        pieces = [*map(stream.add, ids), stream.finish()]
        assert codec.decode(start) + "".join(pieces) == codec.decode(start + ids) and not stream.finish()


def test_a_stream_holds_back_only_half_a_character():
    tokens = [b"a\xc3", b"\x9fb\xe2", b"\x82", b"\xac", b"\xe2"]
    stream = TextStream(lambda ids: b"".join(tokens[at] for at in ids).decode(errors="replace"), str, [0])
    assert [*map(stream.add, range(1, 5)), stream.finish()] == ["ßb", "", "€", "", "\ufffd"]


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        (b"", b"\xf0\x9f" + "\n🦙\n".encode(), "\ufffd\n🦙\n the"),
        (b"", "🦙🦙".encode()[:5], "🦙\ufffd the"),
        ("\n\n\n🦙".encode()[:-2], "🦙".encode()[-2:], "🦙 the"),
    ],
)
def test_a_bad_byte_token_spoils_no_other(before, after, wanted):
    codec = Codec(metadata_of(KINDS["SentencePiece"]))
    word = codec.encode("the")[1:]
    stream = codec.stream([*codec.encode("the"), *(3 + byte for byte in before)])
    assert "".join(map(stream.add, [*(3 + byte for byte in after), *word])) + stream.finish() == wanted

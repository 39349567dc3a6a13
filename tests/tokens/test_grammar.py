"""Answers from random logits, against the jsonschema package."""

import contextlib
import functools
import json
import types

import jsonschema
import numpy as np
import pytest
from vocabularies import BYTES, CONTROL, NORMAL, UNUSED, USER, bpe, sentencepiece, wordpiece

from qbench._decoding.grammar import Grammars
from qbench._families.tokens.codec import Codec
from qbench_kernels.graph.masking import mask_logits

EXTRA = [("<|user|>", CONTROL), ("<think>", USER), ("[PAD1]", UNUSED), ("né", USER), ("{", NORMAL)]
KINDS = {
    "bytes": bpe("qwen2", EXTRA[:-1]),
    "SentencePiece": sentencepiece(EXTRA),
    "Gemma 4": bpe("gemma4", EXTRA, model="gemma4"),
}
ENDS, SPARE_ROWS = (2, 1), 5
PERSON = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "tags": {"type": "array", "items": {"enum": ["the", "é", None, 1.5]}, "maxItems": 3},
    },
    "required": ["the name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "integer", "minimum": -5, "maximum": 20},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "pattern": r"^[a-e]{2,5}-\d\d$"},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "format": "date"},
    {"enum": ["</s> and <|user|>", "<think>", "a▁b  🙂ß", 'e\u0301\n"\\', " the"]},
    {"anyOf": [{"type": "boolean"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]},
    {"type": "object", "additionalProperties": {"type": "null"}, "maxProperties": 2},
    {},
]


@functools.cache
def made(kind):
    codec = Codec({f"tokenizer.ggml.{key}": value for key, value in KINDS[kind].items()})
    size = len(KINDS[kind]["tokens"]) + SPARE_ROWS
    closers = [at for at, data in enumerate(codec.token_bytes()) if data in (b'"', b"}", b"]")]
    return codec, Grammars(codec, size, ENDS), size, [*closers, *ENDS]


def allowed(constraint, size):
    constraint.mask(logits := np.zeros(size, np.float32))
    return np.flatnonzero(logits == 0).tolist()


def sampled(kind, schema, seed, visit=lambda constraint, tokens: None):
    """The longer it gets, the more it leans to what closes a value."""
    _, grammars, size, closers = made(kind)
    constraint, random, tokens = grammars.compile(schema).start(), np.random.default_rng(seed), []
    while not tokens or tokens[-1] not in ENDS:
        visit(constraint, tokens)
        logits = random.standard_normal(size, np.float32)
        logits[closers] += len(tokens) / 8
        constraint.mask(logits)
        tokens.append(int(logits.argmax()))
        assert np.isfinite(logits[tokens[-1]]) and len(tokens) < 500
        constraint.advance(tokens[-1])
    assert constraint.is_complete
    return tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_answer_validates(kind, schema):
    codec, answers = made(kind)[0], set()
    for seed in range(12):
        tokens, stream = sampled(kind, schema, seed)[:-1], codec.stream(codec.encode("the" * (seed % 2)))
        text = "".join(map(stream.add, tokens)) + stream.finish()
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        assert json.loads(codec.decode(tokens)) == json.loads(text)
        answers.add(text)
    assert len(answers) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_only_text_goes_into_a_string_and_only_an_end_follows_it(kind):
    _, grammars, size, _ = made(kind)
    constraint, tokens = grammars.compile('{"type": "string"}').start(), KINDS[kind]["tokens"]
    constraint.advance(quote := tokens.index('"'))
    inside = set(allowed(constraint, size))
    never = {0, 1, 2, *(tokens.index(text) for text, _ in EXTRA[:3]), *range(len(tokens), size)}
    assert not inside & never and tokens.index("né") in inside and not constraint.is_complete
    with pytest.raises(ValueError, match="does not allow the token 2"):
        constraint.advance(2)
    constraint.advance(quote)
    assert constraint.is_complete and allowed(constraint, size) == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_forced_tokens_are_what_the_masks_allow(kind):
    size, wanted, forced = made(kind)[2], sampled(kind, PERSON, 1), []

    def visit(constraint, tokens):
        forced.append(count := len(constraint.forced))
        assert constraint.forced == wanted[len(tokens) :][:count]
        assert not count or allowed(constraint, size) == constraint.forced[:1]

    assert sampled(kind, PERSON, 1, visit) == wanted and max(forced) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_forced_text_is_in_the_tokenizers_own_tokens(kind):
    codec, grammars, _, _ = made(kind)
    wanted = codec.encode_part(' "Hello the world, 2024"' if kind == "Gemma 4" else '"Hello the world, 2024"')
    constraint = grammars.compile({"const": "Hello the world, 2024"}).start()
    constraint.advance(wanted[0])
    assert constraint.forced == wanted[1:]


@pytest.mark.parametrize(
    ("text", "fits"), [("0.125", True), ("0.0000001", True), ("0", False), ("0.24" + "9" * 20, False)]
)
def test_a_number_is_never_read_as_an_exclusive_bound(text, fits):
    _, grammars, _, _ = made("bytes")
    number = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.25}
    constraint = grammars.compile({"properties": {"enum": number}, "$ref": "#/properties/enum"}).start()
    tokens = [*map(KINDS["bytes"]["tokens"].index, text), 2]
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="does not allow"):
        for token in tokens:
            constraint.advance(token)
    assert constraint.is_complete == fits


def test_a_model_without_end_tokens_can_finish():
    codec, _, size, _ = made("bytes")
    constraint = Grammars(codec, size, ()).compile(types.MappingProxyType({"type": "null"})).start()
    for token in constraint.forced:
        constraint.advance(token)
    assert constraint.is_complete and not allowed(constraint, size)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{'type': 'string'}", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({"enum": {1, 2}}, "holds a set"),
        ({"type": "text"}, "type: text"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "no JSON fits"),
        ({"minProperties": 2}, "minProperties"),
        ({"enum": [2**60 + 1]}, "past the limit"),
    ],
)
def test_a_schema_that_cannot_be_enforced_says_why(schema, message):
    with pytest.raises(ValueError, match=f"cannot use the schema: .*{message}"):
        made("bytes")[1].compile(schema)


def test_a_text_that_no_tokens_spell_is_an_error_and_no_short_answer():
    tokens = [letter for letter in BYTES if letter != "q"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": []}
    grammars = Grammars(Codec({f"tokenizer.ggml.{key}": value for key, value in keys.items()}), 255, [0])
    with pytest.raises(ValueError, match="cannot follow the schema"):
        constraint = grammars.compile({"const": "aqa"}).start()
        for _ in range(5):
            constraint.advance(allowed(constraint, 255)[0])
    with pytest.raises(ValueError, match="WordPiece"):
        Grammars(Codec({f"tokenizer.ggml.{key}": value for key, value in wordpiece().items()}), 9, [0])


@pytest.mark.parametrize("count", [0, 31, 64, 1001])
def test_the_kernel_writes_only_forbidden_logits(count):
    random = np.random.default_rng(count)
    bits, logits = random.random(1024) < 0.9, random.standard_normal(1024, np.float32)
    bits[32:64], logits[::7] = True, np.nan
    wanted = np.where(bits | (np.arange(1024) >= count), logits, -np.inf)
    mask_logits(logits[:count], np.packbits(bits, bitorder="little").tobytes())
    np.testing.assert_array_equal(logits, wanted)
    with pytest.raises(ValueError, match="bits for only 992"):
        mask_logits(logits, bytes(127))

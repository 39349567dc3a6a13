"""A vocabulary as a `tokenizers.Tokenizer`, of stock parts alone, so that it can be saved."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qbench._families.tokens.pre_tokenizers import SPACE, PreTokenizer
from qbench._families.tokens.special import TokenType
from qbench._families.tokens.vocabulary import Vocabulary

_MATCHED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)  # in the text, before all else
_LONGEST_WORD = 1000  # for WordPiece, whose time grows with the cube of a word's length
_WORDS_ALONE = (
    r"[\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}]"
)
_LITERAL = "\ufdd0\ufdef\ufdd0"  # of characters that Unicode sets aside for a program's own use


def build(vocabulary: Vocabulary) -> Any:
    kinds = {"llama": _sentencepiece, "gpt2": _bpe, "gemma4": _bpe, "bert": _wordpiece, "t5": _unigram}
    tokenizer = kinds[vocabulary.model](vocabulary)
    added = []
    for at in vocabulary.of_types(*_MATCHED):
        text, is_hidden = tokenizer.id_to_token(at), bool(vocabulary.types[at] != TokenType.USER_DEFINED)
        added.append(AddedToken(text, normalized=False, special=is_hidden, **vocabulary.strips(text)))
    tokenizer.add_tokens(added)
    tokenizer.post_processor = _framing(vocabulary, tokenizer)
    return tokenizer


def normalizer_of(way: PreTokenizer) -> Any:
    steps: list[Any] = [normalizers.Replace(Regex(pattern), text) for pattern, text in way.replacements]
    steps += [normalizers.Lowercase()] * way.lowercase
    steps += [normalizers.Replace(" ", SPACE)] * (way.alphabet == "pieces")
    return normalizers.Sequence(steps)


def cuts_of(way: PreTokenizer) -> list[Any]:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in way.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return steps + [to_bytes] * (way.alphabet == "bytes")


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _unknown(vocabulary: Vocabulary) -> str | None:
    return vocabulary.tokens[vocabulary.roles["unk"]] if "unk" in vocabulary.roles else None


def _bpe(vocabulary: Vocabulary) -> Any:
    way, tokens, ids, merges = vocabulary.pre, vocabulary.tokens, _numbered(vocabulary.tokens), []
    for merge in dict.fromkeys(vocabulary.merges()):  # of a merge that repeats, the first counts
        cut = merge.find(" ", 1)
        try:  # the vocabulary's own strings, since copies would double the memory that merges take
            left, right = tokens[ids[merge[:cut]]], tokens[ids[merge[cut + 1 :]]]
        except KeyError:
            continue
        if cut > 0 and left + right in ids:
            merges.append((left, right))
    model = models.BPE(
        ids,
        merges,
        ignore_merges=way.ignore_merges,
        byte_fallback=way.alphabet == "pieces",
        unk_token=_unknown(vocabulary) if way.alphabet == "letters" else None,
    )
    tokenizer, scheme = Tokenizer(model), vocabulary.text("metaspace.prepend_scheme") or "never"
    if scheme not in ("never", "first"):
        raise ValueError(
            f"tokenizer.ggml.metaspace.prepend_scheme must be never or first, not {scheme!r:.40}"
        )
    adds_space = scheme == "first" and way.alphabet == "pieces"
    prefix = [pre_tokenizers.Metaspace(prepend_scheme="first", split=False)] * adds_space
    tokenizer.normalizer = normalizer_of(way)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(prefix + cuts_of(way))
    if way.alphabet == "pieces":
        tokenizer.decoder = _piece_decoder(vocabulary, adds_space)
    else:
        tokenizer.decoder = _byte_decoder(vocabulary) if way.alphabet == "bytes" else decoders.Fuse()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Any:
    ids, adds_space = _numbered(vocabulary.tokens), vocabulary.flag("add_space_prefix", True)
    merges = _merges_by_score(vocabulary.tokens, vocabulary.numbers("scores", 0.0), ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True, unk_token=_unknown(vocabulary)))
    # A normalizer sees each stretch between special tokens, and so each gets its space.
    prefix = [normalizers.Prepend(SPACE)] * adds_space
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = _piece_decoder(vocabulary, adds_space)
    return tokenizer


def _merges_by_score(tokens: list[str], scores: np.ndarray, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores highest, and of several such pairs the leftmost.

    Ranks cannot say "leftmost". But what ties in a trained vocabulary is runs of one character, and those
    grow from the left if a longer run goes first.
    """
    lengths = set(map(len, tokens))
    cuts = functools.cache(lambda size: sorted((n for n in lengths if size - n in lengths), reverse=True))
    runs = [len(text) * (not text.strip(text[0])) for text in tokens]
    merges = [
        (tokens[ids[text[:cut]]], tokens[ids[text[cut:]]])
        for text in map(tokens.__getitem__, np.lexsort((np.negative(runs), -scores.astype(float))).tolist())
        for cut in cuts(len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    if len(merges) > 1 and scores[ids["".join(merges[0])]] == scores[ids["".join(merges[-1])]]:
        warnings.warn(
            "the tokenizer's scores are all the same. qbench joins pieces in the order of their ids, as "
            "SentencePiece ranks them, and llama.cpp from left to right, so their tokens can differ",
            stacklevel=5,
        )
    return merges


def _wordpiece(vocabulary: Vocabulary) -> Any:
    # GGUF marks the pieces that start a word, and the library those that go on with one.
    matched = set(vocabulary.of_types(*_MATCHED))
    tokens = [
        text if at in matched else text[1:] if text[0] == SPACE and text[1:] else f"##{text}"
        for at, text in enumerate(vocabulary.tokens)
    ]
    if len(ids := _numbered(tokens)) < len(tokens) or "unk" not in vocabulary.roles:
        raise ValueError("a WordPiece vocabulary needs an unknown token, and no two pieces alike")
    unknown = tokens[vocabulary.roles["unk"]]
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown, max_input_chars_per_word=_LONGEST_WORD))
    steps: list[Any] = [normalizers.Replace(Regex(r"[\p{Cc}\p{Cf}\p{Co}\ufffd&&\S]"), "")]
    lowercase = vocabulary.flag("normalizer.lowercase", True)
    if vocabulary.flag("normalizer.strip_accents", lowercase):
        # llama.cpp keeps the first part of what it decomposes: of a Korean syllable, one of 19 consonants.
        for at, start in enumerate(range(0xAC00, 0xD7A4, 588)):
            steps.append(normalizers.Replace(Regex(f"[{chr(start)}-{chr(start + 587)}]"), chr(0x1100 + at)))
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if lowercase:
        steps += [normalizers.Replace("\u0130", "i"), normalizers.Lowercase()]  # which would add a dot
    tokenizer.normalizer = normalizers.Sequence(steps)
    alone = pre_tokenizers.Split(Regex(_WORDS_ALONE), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), alone])
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _unigram(vocabulary: Vocabulary) -> Any:
    pieces = list(zip(vocabulary.tokens, vocabulary.numbers("scores", 0.0).tolist(), strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.roles.get("unk")))
    steps: list[Any] = [normalizers.NFC()] * vocabulary.flag("normalizer.nfc", False)
    if table := vocabulary.data("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(table))
    if squeezes := vocabulary.flag("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    adds_space = squeezes or vocabulary.flag("add_space_prefix", False)
    steps += [normalizers.Prepend(SPACE)] * adds_space
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = _piece_decoder(vocabulary, adds_space)
    return tokenizer


def _at_start_of(tokens: Iterable[str]) -> str:
    return rf"\A(?=(?:{'|'.join(map(re.escape, tokens))})\z)"


def _without_unused(vocabulary: Vocabulary) -> list[Any]:
    """The tokens that pad a vocabulary decode to nothing."""
    unused = [vocabulary.tokens[at] for at in vocabulary.of_types(TokenType.UNUSED)]
    return [decoders.Replace(Regex(_at_start_of(unused) + ".+"), "")] if unused else []


def _piece_decoder(vocabulary: Vocabulary, adds_space: bool) -> Any:
    steps = [*_without_unused(vocabulary), decoders.Replace(SPACE, " "), decoders.ByteFallback()]
    return decoders.Sequence([*steps, decoders.Fuse(), *[decoders.Replace(Regex(r"\A "), "")] * adds_space])


def _byte_decoder(vocabulary: Vocabulary) -> Any:
    """An added token such as "café" is plain text, which ByteLevel sees only if a character is no byte's."""
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    added = (vocabulary.tokens[at] for at in vocabulary.of_types(*_MATCHED))
    steps: list[Any] = [decoders.ByteLevel()]
    if mistaken := [text for text in added if not text.isascii() and letters.issuperset(text)]:
        mark = decoders.Replace(Regex(_at_start_of(mistaken)), _LITERAL)
        steps = [mark, *steps, decoders.Replace(_LITERAL, "")]
    return decoders.Sequence(_without_unused(vocabulary) + steps)


def _framing(vocabulary: Vocabulary, tokenizer: Any) -> Any:
    """The template calls its tokens by their place, since it would misread a text with a colon or a space."""
    frame = {"first": vocabulary.first, "last": vocabulary.last}
    tokens = [
        {"id": place, "ids": [at], "tokens": [tokenizer.id_to_token(at)]}
        for place, at in frame.items()
        if at is not None
    ]
    first, last = ([place] * (at is not None) for place, at in frame.items())
    single, second = [*first, "$A", *last], [*first * (vocabulary.model != "bert"), "$B", *last]
    return processors.TemplateProcessing(single, single + [f"{part}:1" for part in second], tokens)

"""A vocabulary as a `tokenizers.Tokenizer`, of stock parts alone, so that it can be saved."""

from __future__ import annotations

import functools
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qbench._families.tokens.limits import without_panics
from qbench._families.tokens.pipeline import PIPELINE
from qbench._families.tokens.pre_tokenizers import SPACE, PreTokenizer
from qbench._families.tokens.special import TokenType
from qbench._families.tokens.vocabulary import Vocabulary

MATCHED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)  # in the text, before all else
_LONGEST_BERT_WORD = 100  # characters. A longer word is the unknown token
_LITERAL = "\ufdd0\ufdef\ufdd0"  # of characters that Unicode sets aside for a program's own use


@without_panics()
def build(vocabulary: Vocabulary) -> Any:
    """As llama.cpp reads the file, apart from WordPiece's words and what the file's pipeline says."""
    kinds = {"llama": _sentencepiece, "gpt2": _bpe, "gemma4": _bpe, "bert": _wordpiece, "t5": _unigram}
    tokens, pipeline = spelled(vocabulary), vocabulary.pipeline
    tokenizer = kinds[vocabulary.model](vocabulary, tokens)
    tokenizer.post_processor = _framing(vocabulary, tokenizer)
    stages = dict(pipeline.stages)
    if pipeline.frame != (vocabulary.first, vocabulary.last):
        stages.pop("post_processor", None)
    parsed = stages_from(stages)
    for name in stages:
        setattr(tokenizer, name, getattr(parsed, name))
    tokenizer.add_tokens([AddedToken(tokens[at], **flags) for at, flags in _added(vocabulary).items()])
    if "post_processor" in stages and max(tokenizer.encode("", "").ids, default=0) >= len(tokens):
        raise ValueError(f"{PIPELINE} puts a token around each text that is not among the file's")
    return tokenizer


def stages_from(stages: dict[str, Any]) -> Any:
    """A tokenizer without tokens, which has these parts of a tokenizer.json."""
    return Tokenizer.from_str(json.dumps(stages | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))


def spelled(vocabulary: Vocabulary) -> list[str]:
    """The tokens as the library has them."""
    tokens = list(vocabulary.tokens)
    if vocabulary.model == "bert":  # GGUF marks the pieces that start a word, and the library the others
        matched = set(vocabulary.of_types(*MATCHED))
        tokens = [
            text[1:] if text[0] == SPACE and text[1:] else text if at in matched else f"##{text}"
            for at, text in enumerate(tokens)
        ]
    for at, text in vocabulary.pipeline.spellings.items():
        tokens[at] = text
    return tokens


def _added(vocabulary: Vocabulary) -> dict[int, dict[str, bool]]:
    """The flags of the tokens that are matched in a text, before all else."""
    added = {
        at: {"normalized": False, "special": bool(vocabulary.types[at] != TokenType.USER_DEFINED)}
        | vocabulary.strips(vocabulary.tokens[at])
        for at in vocabulary.of_types(*MATCHED)
        if at not in vocabulary.pipeline.added
    }
    return {at: flags for at, flags in sorted((added | vocabulary.pipeline.added).items()) if flags}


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
    if len(ids := dict(zip(tokens, range(len(tokens)), strict=True))) < len(tokens):
        raise ValueError("two of its tokens are spelled alike")
    return ids


def _unknown(vocabulary: Vocabulary, tokens: list[str]) -> str | None:
    return tokens[vocabulary.roles["unk"]] if "unk" in vocabulary.roles else None


def listed_merges(vocabulary: Vocabulary, tokens: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in dict.fromkeys(vocabulary.merges()):  # of a merge that repeats, the first counts
        cut = merge.find(" ", 1)
        try:  # the vocabulary's own strings, since copies would double the memory that merges take
            left, right = tokens[ids[merge[:cut]]], tokens[ids[merge[cut + 1 :]]]
        except KeyError:
            continue
        if cut > 0 and left + right in ids:
            merges.append((left, right))
    return merges


def _bpe_model(vocabulary: Vocabulary, tokens: list[str], **options: Any) -> Any:
    ids, pipeline = _numbered(tokens), vocabulary.pipeline
    if pipeline.merges is not None:
        merges = list(
            zip(*(map(tokens.__getitem__, side) for side in pipeline.merges.T.tolist()), strict=True)
        )
    elif vocabulary.model == "llama":
        merges = _merges_by_score(tokens, vocabulary.numbers("scores", 0.0), ids)
    else:
        merges = listed_merges(vocabulary, tokens, ids)
    given = {name: value for name, value in (options | pipeline.options).items() if value is not None}
    return models.BPE(ids, merges, **given)


def _bpe(vocabulary: Vocabulary, tokens: list[str]) -> Any:
    way = vocabulary.pre
    model = _bpe_model(
        vocabulary,
        tokens,
        ignore_merges=way.ignore_merges,
        byte_fallback=way.alphabet == "pieces",
        unk_token=_unknown(vocabulary, tokens) if way.alphabet == "letters" else None,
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
        tokenizer.decoder = _byte_decoder(vocabulary, tokens) if way.alphabet == "bytes" else decoders.Fuse()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, tokens: list[str]) -> Any:
    adds_space, unknown = vocabulary.flag("add_space_prefix", True), _unknown(vocabulary, tokens)
    tokenizer = Tokenizer(_bpe_model(vocabulary, tokens, byte_fallback=True, unk_token=unknown))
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
            stacklevel=6,
        )
    return merges


def _wordpiece(vocabulary: Vocabulary, tokens: list[str]) -> Any:
    """By BERT's own rules, with which such models are trained. llama.cpp's lose most of a Korean word."""
    if (unknown := _unknown(vocabulary, tokens)) is None:
        raise ValueError("a WordPiece vocabulary needs an unknown token")
    options = {"unk_token": unknown, "max_input_chars_per_word": _LONGEST_BERT_WORD}
    tokenizer = Tokenizer(models.WordPiece(ids := _numbered(tokens), **options | vocabulary.pipeline.options))
    # Older files do not say. Only a cased model has a token for a capital letter.
    lowercase = vocabulary.flag("normalizer.lowercase", "A" not in ids)
    strips_accents = vocabulary.flag("normalizer.strip_accents", lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(tokenizer.model.continuing_subword_prefix)
    return tokenizer


def _unigram(vocabulary: Vocabulary, tokens: list[str]) -> Any:
    pieces = list(zip(tokens, vocabulary.numbers("scores", 0.0).tolist(), strict=True))
    options: dict[str, Any] = {"unk_id": vocabulary.roles.get("unk")} | vocabulary.pipeline.options
    tokenizer = Tokenizer(models.Unigram(pieces, **options))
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


def _byte_decoder(vocabulary: Vocabulary, tokens: list[str]) -> Any:
    """An added token such as "café" is plain text, which ByteLevel sees only if a character is no byte's."""
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    added = map(tokens.__getitem__, _added(vocabulary))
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
    if vocabulary.architecture == "bert" and vocabulary.model != "bert":  # RoBERTa's pairs, all of one type
        return processors.TemplateProcessing(
            single, [*single, *(f"{part}:0" for part in (*last, "$B", *last))], tokens
        )
    return processors.TemplateProcessing(single, single + [f"{part}:1" for part in second], tokens)

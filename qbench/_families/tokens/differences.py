"""Where llama.cpp, which reads only GGUF's keys, will treat a file's text otherwise than qbench."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from qbench._errors import import_for_models
from qbench._families.tokens.pipeline import LONGEST_WORD, PIPELINE, Pipeline, without_pipeline
from qbench._families.tokens.pre_tokenizers import SPACE
from qbench._families.tokens.special import ALL_ENDS, PREFIX, SpecialTokens
from qbench._families.tokens.vocabulary import Vocabulary

_SAMPLES = {
    "plain text": ["the quick brown fox, and it's gone.", "a"],
    "capital letters": ["The QUICK Brown fOx DON'T camelCase"],
    "numbers": ["in 1969, 1234567 of 3.14", "list:\n\n1. a\n   23 b", "x² ½ ٣٤ २०"],
    "runs of blanks": [" a  b ", "a\n\n    b\t\tc\r\n", "a" + " " * 37 + "b\n\n\n\n\n"],
    "signs": ["a+b=$5 <x> {y} ~z^ `q` a_b ... ://", "€5 ± “a” — b… ©"],
    "accented letters": ["café Über naïve señor İstanbul straße Việt"],
    "capitals outside ASCII": ["ÉCOLE élÈve ПриВет МИР ΟΔΟΣ ΛόΓος"],
    "text that is not in NFC": ["cafe\u0301 u\u0308ber \u212b \u1112\u1161\u11ab"],
    "compatibility characters": ["\ufb01ne \uff21\uff42\uff11 ㎏ ™"],
    "Chinese or Japanese": ["山川 中文字。", "かなとカナー、ですが", "\U00020000\U0002b820"],
    "Korean": ["한국어 안녕하세요"],
    "scripts with combining marks": ["हिन्दी भाषा", "مَرْحَبًا", "ภาษาไทยที่", "தமிழ்", "שָׁלוֹם"],
    "emoji": ["a🙂b 👩\u200d🚀 ❤\ufe0f"],
    "invisible characters": ["a\u00a0b\u3000c\u2028d", "a\u200cb\ufeffc\u00add\x01e\x85f"],
    "the character ▁": ["a▁b ▁▁c"],
    "very long words": ["ab" * 80],
}
_SAMPLED_TOKENS = 16  # from each end of the added ones
_WORDS_ALONE = (
    r"[\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}]"
)


def llama_cpp_differences(metadata: Mapping[str, Any]) -> list[str]:
    """Sentences for a user. The tokens are compared on a sample of each kind of text."""
    notes = []
    if PIPELINE in metadata and (kinds := _texts_that_differ(metadata)):
        listed = "most texts" if "plain text" in kinds else ", ".join(kinds)
        notes.append(f"llama.cpp will give other tokens than the source and qbench for {listed}.")
    if named := Pipeline.read(metadata, len(metadata.get(f"{PREFIX}tokens", ()))).named:
        notes.append(f"llama.cpp may give the chat template another {' and '.join(named)} than the source.")
    if (key := PREFIX + ALL_ENDS) in metadata:
        tokens, theirs = metadata[f"{PREFIX}tokens"], {k: v for k, v in metadata.items() if k != key}
        ends = SpecialTokens(theirs, len(tokens)).ends
        if missed := [tokens[at] for at in SpecialTokens(metadata, len(tokens)).ends if at not in ends]:
            notes.append(f"llama.cpp will not stop at {', '.join(map(repr, missed))}.")
    if "bert.classifier.output_labels" in metadata and metadata.get(f"{PREFIX}model") == "bert":
        notes.append("llama.cpp ignores token types, so its scores for pairs will be wrong.")
    return notes


def _texts_that_differ(metadata: Mapping[str, Any]) -> list[str]:
    import_for_models("tokenizers")
    from qbench._families.tokens import backend

    vocabulary = Vocabulary(metadata)
    if not vocabulary.has_known_pre_tokenizer:  # a newer llama.cpp's, of which nothing can be said
        return []
    ours = backend.build(vocabulary)
    with warnings.catch_warnings(action="ignore"):
        theirs = backend.build(Vocabulary(without_pipeline(metadata)))
    if vocabulary.model == "bert":
        cut_words_as_llama_cpp(theirs, vocabulary)
    matched = sorted({*ours.get_added_tokens_decoder(), *theirs.get_added_tokens_decoder()})
    markers = map(ours.id_to_token, {*matched[:_SAMPLED_TOKENS], *matched[-_SAMPLED_TOKENS:]})
    beside = [text for each in markers for text in (f"a{each}a", f"a {each} a", f"{each}\n{each.upper()}")]
    space = (
        " " if vocabulary.model == "bert" else SPACE
    )  # there llama.cpp starts a word, and `theirs` does not
    return [
        kind
        for kind, texts in (_SAMPLES | {"text beside added tokens": beside}).items()
        if any(ours.encode(text).ids != theirs.encode(text.replace(SPACE, space)).ids for text in texts)
    ]


def cut_words_as_llama_cpp(tokenizer: Any, vocabulary: Vocabulary) -> None:
    """Changes a WordPiece `tokenizers.Tokenizer`, which has BERT's own rules."""
    from tokenizers import Regex, normalizers, pre_tokenizers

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
    tokenizer.model.max_input_chars_per_word = LONGEST_WORD

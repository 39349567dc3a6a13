"""How BPE vocabularies cut text into words. A file holds only llama.cpp's name for its way.

The patterns cut as llama.cpp does, which is not always as a model's own tokenizer.json does: there, only
ASCII letters have a case.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

SPACE = "\u2581"  # SentencePiece's sign for a space


@dataclass(frozen=True)
class PreTokenizer:
    # Each in turn cuts every piece so far, before and after each of its matches.
    patterns: tuple[str, ...]
    # What tokens are spelled in: GPT-2's letters for "bytes", or "pieces" with SPACE, or plain "letters".
    alphabet: str = "bytes"
    ignore_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # unless the file says
    lowercase: bool = False
    replacements: tuple[tuple[str, str], ...] = ()  # patterns and texts, before any cut


def _cuts(*patterns: str) -> PreTokenizer:
    return PreTokenizer(patterns)


def _either(*patterns: str) -> str:
    return "|".join(filter(None, patterns))


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
_DIGIT, _NUMBER, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three from the right
_AFTER_THOUSANDS = rf"\P{{N}}*+{_THOUSANDS}|\P{{N}}+"  # the first group stays with the text before it
_GPT_2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"
_NEWLINES = r"[^\n]+|\n+"
_JAPANESE = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_3 = rf"{_DEEPSEEK_WORD}[\r\n]*|{_LINES}"
_DEEPSEEK_LETTER = (
    r"[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    r"\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    r"\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    r"\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    r"\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4"
    r"\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107"
    r"\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    r"\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17"
    r"\uff21-\uff3a\uff41-\uff5a\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}"
    r"\x{10cc0}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}]"
)
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN = r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}]"
_YOUTU_ASIAN = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    rf"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_JAPANESE}"
)
_AFMOE_ASIAN = (
    r"[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\u8c48-\ufaff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    r"\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_JAIS_BLANKS = _either(*(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")


def _gpt_4(
    digits: str,
    word: str = r"\p{L}+",
    signs: str = rf"{_SIGNS}[\r\n]*",
    blanks: str = _LINES,
    contraction: str = _CONTRACTION,
) -> str:
    return _either(contraction, _LEAD + word, digits, signs, blanks)


def _gpt_4o(
    digits: str, *, cased: bool = True, contractions: bool = True, signs: str = rf"{_SIGNS}[\r\n/]*"
) -> str:
    """With `cased`, a capital after a small letter starts a word."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}]]" for other in ("a-z", "A-Z"))
    word = f"(?:{upper}*{lower}+|{upper}+{lower}*)" if cased else r"[\p{L}\p{M}]+"
    return _gpt_4(digits, word + f"(?:{_CONTRACTION})?" * contractions, signs, contraction="")


_LLAMA_3 = _cuts(_gpt_4(_THREE_DIGITS))
_O200K = _cuts(_gpt_4o(_THREE_DIGITS))
_TEKKEN = PreTokenizer((_gpt_4o(_DIGIT, contractions=False),), ignore_merges=True, adds_bos=True)
_PIECES = PreTokenizer((_NEWLINES,), "pieces")

# Of the names for one way of cutting, the converter writes the first.
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
    "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _cuts(_GPT_2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _cuts(_DIGIT, _GPT_2),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge "
    "bailingmoe bailingmoe2 llada-moe": _cuts(_gpt_4(_DIGIT)),
    "qwen35": _cuts(_gpt_4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": replace(
        _LLAMA_3, ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA_3,
    "glm4 glm5": replace(_LLAMA_3, ignore_merges=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _O200K,
    "inkling2 granite-embed-multi-97m": replace(_O200K, ignore_merges=True),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, patterns=(_gpt_4o(_THOUSANDS, contractions=False),)),
    "nemotron-3.5-embed": replace(_TEKKEN, replacements=((r"(?<=[\[<])\u200c", ""),)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _cuts(_THREE_DIGITS, _JAPANESE, _DEEPSEEK_3),
    "deepseek-llm": _cuts(
        r"[\r\n]",
        rf"\s?{_DEEPSEEK_LETTER}+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
        r"\s+\z",
        _DEEPSEEK_ASIAN,
        _NUMBER,
    ),
    "deepseek-coder": _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT),
    "falcon": _cuts(r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}"),
    "default": _cuts(r"[\p{P}$+<=>^~|]+", _GPT_2, _NUMBER, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _cuts(_BLOOM),
    "viking": _cuts(_BLOOM, _DIGIT),
    "seed-coder": _cuts(_gpt_4(_DIGIT, signs=_SIGNS)),
    "ufakzeka": _cuts(_gpt_4(_DIGIT, contraction="")),
    "laguna": _cuts(_NEWLINES, _gpt_4(_DIGIT)),
    "exaone-moe": _cuts(_gpt_4(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", rf"{_SIGNS}[\r\n/]?")),
    "jais-2": _cuts(_gpt_4(_THREE_DIGITS, blanks=rf"\s*[\r\n]+|{_JAIS_BLANKS}")),
    "k2-horizon": _cuts(_gpt_4(_THREE_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _gpt_4(_NUMBER)), ignore_merges=True),
    "kimi-k2": _cuts(
        _either(
            f"{_HAN}+",
            _gpt_4(_THREE_DIGITS, rf"[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?", contraction=""),
        )
    ),
    "tiny_aya cohere2moe": _cuts(_AFTER_THOUSANDS, _gpt_4o(_THREE_DIGITS, cased=False)),
    "youtu": PreTokenizer((_YOUTU_ASIAN, _gpt_4o(_DIGIT, cased=False)), ignore_merges=True),
    "flint": _cuts(_THREE_DIGITS, _JAPANESE, _gpt_4o("", cased=False, signs=r" ?[\p{P}\p{S}]+[\r\n]*")),
    "spark2_5": _cuts(_THREE_DIGITS, _JAPANESE, rf"{_DEEPSEEK_WORD}|[\r\n]|{_BLANKS}", _DIGIT),
    "afmoe": _cuts(_AFTER_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK_3),
    "superbpe": _cuts(_NUMBER, r"(?=(?:[0-9]{3})+(?![0-9]))"),
    "zonos3": _cuts(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}$+<=>^~|`]", _GPT_2),
        adds_bos=True,
    ),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": _PIECES,
    "mmbert": PreTokenizer(
        (_NEWLINES, f"{SPACE}[^{SPACE}]*"), "pieces", replacements=((rf"(?<![^\n])(?=[^\n {SPACE}])", " "),)
    ),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+"), "letters", lowercase=True, replacements=((r"\s+", " "),)
    ),
}
PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
# These get a BOS even if the file says otherwise, as early files of Gemma 4 do by mistake.
ALWAYS_BOS = ("gemma4", "granite-embed-multi-311m")

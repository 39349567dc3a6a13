"""Random texts, and small vocabularies whose tokens span every place where such a text could be cut."""

import collections
import ctypes
import functools
import random

import gguf
import numpy as np

from qbench._families.tokens.pre_tokenizers import PRE_TOKENIZERS

_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTES = [chr(256 + _UNPRINTABLE.index(n) if n in _UNPRINTABLE else n) for n in range(256)]
NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)

PARTS = [
    *"aeBZ      \n\n\r\t'''.,/-_$`<[(|~\"#0179",
    *("the", "Hello", " world", "HTTP", "camelCase", "'s", "'T", "'ll", "'RE", "\r\n", "\n\n", "...", "://"),
    *("12", "2024", "1234567", "3.14", "²", "½", "٣٤", "२०", "Ⅷ", "  ", "    ", " " * 19, "\n" * 5),
    *("é", "É", "e\u0301", "ß", "İ", "ǅ", "ª", "Привет", "λόγος", "שלום", "مَرْحَبًا", "हिन्दी", "ไทย", "ខ្មែរ"),
    *("中文", "字", "\U00020000", "かな", "カナー", "한국어", "ㄱ", "。", "\uff0c", "…", "“", "€", "±", "▁"),
    *("🙂", "👩\u200d🚀", "❤\ufe0f", "🇩🇪", "\u00a0", "\u3000", "\u2028", "\x85", "\u200c", "\ufeff", "\x01"),
]


def texts(count, more=(), seed=0):
    chance, parts = random.Random(seed), [*PARTS, *more]
    return ["".join(chance.choices(parts, k=1 + index % 24)) for index in range(count)]


@functools.cache
def _pieces(in_bytes):
    """The commonest runs of two to four letters, in a random order."""
    text = "".join(texts(600, seed=1))
    text = "".join(BYTES[byte] for byte in text.encode()) if in_bytes else text.replace(" ", "▁")
    counts = collections.Counter(text[at : at + n] for n in (2, 3, 4) for at in range(len(text) - 3))
    runs = [run for run, _ in counts.most_common(2500)]
    random.Random(0).shuffle(runs)
    return (BYTES if in_bytes else sorted(set(text) - set("🙂ß"))), runs


def _vocabulary(model, listed, **more):
    tokens, types = zip(*listed, strict=True)
    return {"model": model, "tokens": list(tokens), "token_type": np.array(types, np.int32), **more}


def _first(has_bytes):
    bytes_ = [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    return [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), *bytes_ * has_bytes]


def bpe(pre, extra=(), **more):
    """Every tenth run is a token that no merge makes."""
    in_bytes = pre not in PRE_TOKENIZERS or PRE_TOKENIZERS[pre].alphabet == "bytes"
    letters, runs = _pieces(in_bytes)
    known = {*letters, *runs}
    made = [run for at, run in enumerate(runs) if at % 10 or not run.strip("\n")]
    pairs = [(run[:cut], run[cut:]) for run in made for cut in range(1, len(run))]
    merges = [" ".join(pair) for pair in pairs if known.issuperset(pair)]
    listed = [*_first(not in_bytes), *((text, NORMAL) for text in letters + runs), *extra]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _vocabulary("gpt2", listed, pre=pre, merges=merges, **ids) | more


def sentencepiece(extra=(), model="llama", **more):
    """As in Llama 2, runs of spaces share the lowest score."""
    letters, runs = _pieces(False)
    runs = [run for run in runs if set(letters).issuperset(run) and run.strip("▁")]
    pieces = runs + letters + ["▁" * count for count in (2, 4, 8, 5, 6, 3, 7)]
    listed = [*_first(model == "llama"), *((text, NORMAL) for text in pieces), *extra]
    scores = [-(at**0.5) if text.strip("▁") else -100 for at, (text, _) in enumerate(listed)]
    return _vocabulary(model, listed, scores=np.array(scores, np.float32)) | more


def wordpiece(**more):
    letters, runs = _pieces(False)
    inner = [run for run in dict.fromkeys([*letters, *"bhiptz\u1112\u1100\u110b", *runs]) if "▁" not in run]
    listed = [(f"[{name}]", CONTROL) for name in ("PAD", "UNK", "CLS", "SEP", "MASK")]
    listed += [(start + text, NORMAL) for text in inner for start in ("▁", "")]
    roles = ("padding", "unknown", "bos", "seperator", "mask")
    return _vocabulary("bert", listed, **{f"{role}_token_id": at for at, role in enumerate(roles)}) | more


def _markers(kind, *names):
    return [(name, kind) for name in names]


def samples():
    """By name: a vocabulary for each pre-tokenizer, and for each flag or token that llama.cpp looks for."""
    turns = _markers(CONTROL, "<|endoftext|>", "<|user|>") + _markers(USER, "<|end|>", "   ", "né")
    harmony = _markers(CONTROL, "<|start|>", "<|end|>", "<|return|>", "<|call|>", "<|message|>")
    gemma = _markers(NORMAL, "<eos>", "<turn|>") + _markers(USER, "<|tool_response>")
    infill = _markers(NORMAL, "<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|im_end|>")
    return {name: bpe(name) for name in PRE_TOKENIZERS} | {
        "SentencePiece": sentencepiece(turns + _markers(UNUSED, "[PAD1]")),
        "SentencePiece, other flags": sentencepiece(
            add_space_prefix=False, add_bos_token=False, add_eos_token=True
        ),
        "Phi-3": sentencepiece(turns[:3], name="Phi 3 or phi-3"),
        "Gemma 4": bpe("gemma4", gemma, model="gemma4", add_bos_token=False, eos_token_id=0),
        "a space before the first word": bpe("sarvam-moe", **{"metaspace.prepend_scheme": "first"}),
        "gpt-oss": bpe("gpt-4o", harmony),
        "infilling": bpe("qwen2", infill + turns, eot_token_id=40, eom_token_id=41),
        "Llama 3 without BOS": bpe("llama-bpe", add_bos_token=False),
        "WordPiece": wordpiece(),
        "WordPiece, cased": wordpiece(**{"normalizer.lowercase": False}),
        "WordPiece with accents": wordpiece(**{"normalizer.strip_accents": False}),
        "Unigram": sentencepiece(
            model="t5", unknown_token_id=0, eos_token_id=2, remove_extra_whitespaces=True
        ),
    }


def write(path, vocabulary):
    """A file that holds only this vocabulary, and that llama.cpp opens with vocab_only."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in vocabulary.items():
        key = {"name": "general.", "chat": "tokenizer."}.get(key[:4], "tokenizer.ggml.") + key
        if isinstance(value, list | np.ndarray):
            writer.add_array(key, value if isinstance(value, list) else value.tolist())
        else:
            {int: writer.add_uint32, bool: writer.add_bool, str: writer.add_string}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def markers_of(tokens, types):
    """Some of the tokens that are matched in a text, and of those that look as if they were."""
    found = [
        text
        for text, kind in zip(tokens, types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER) or (kind == NORMAL and text[:1] + text[-1:] == "<>" and text[4:])
    ]
    return found[:8] + found[8:][-4:]


class LlamaCpp:
    def __init__(self, path):
        import llama_cpp

        self._owner = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        self._api, self._model = llama_cpp, self._owner._model

    def encode(self, text, add_special_tokens=True, split_special_tokens=False):
        data = text.encode()
        ids = (self._api.llama_token * (3 * len(data) + 8))()
        flags = add_special_tokens, not split_special_tokens
        return ids[: self._api.llama_tokenize(self._model.vocab, data, len(data), ids, len(ids), *flags)]

    def pieces(self, ids, special=True):
        buffer, pieces = ctypes.create_string_buffer(4096), []
        for at in ids:
            length = self._api.llama_token_to_piece(self._model.vocab, at, buffer, len(buffer), 0, special)
            pieces.append(buffer[:length])
        return b"".join(pieces).decode(errors="replace")

    def ends(self):
        is_end = functools.partial(self._api.llama_vocab_is_eog, self._model.vocab)
        return list(filter(is_end, range(self._model.n_vocab())))

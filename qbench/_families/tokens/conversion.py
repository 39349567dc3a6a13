"""A Hugging Face tokenizer as GGUF's metadata. It comes as what tokenizer.json holds, and its settings."""

from __future__ import annotations

import base64
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qbench._families.tokens.pipeline import steps_of
from qbench._families.tokens.pre_tokenizers import SPACE
from qbench._families.tokens.recognition import pre_tokenizer_name
from qbench._families.tokens.special import ALL_ENDS, END_TEXTS, PREFIX, ROLES, TokenType
from qbench._families.tokens.vocabulary import TEMPLATE

PADDING_SCORE = -10000.0
# Fine-tunes often add such markers without calling them special.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
# Special in Gemma 4, but a reader of its answers needs to see them.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def metadata_from(
    tokenizer: dict[str, Any],
    settings: Mapping[str, Any],
    size: int,
    *,
    configs: Iterable[Mapping[str, Any]] = (),
    pre_tokenizer: str | None = None,
) -> dict[str, Any]:
    """For a model with `size` rows of embeddings, whose `configs` may name token ids too."""
    configs = list(configs)
    kind = _kind(tokenizer, configs)
    tokens, types = _tokens(tokenizer, size, kind)
    values: dict[str, Any] = {"model": kind, "pre": "default", "tokens": tokens, "token_type": types}
    values |= _special_tokens(tokenizer, settings, configs, tokens)
    if kind != "bert" and (closing := frame(tokenizer.get("post_processor")).get("eos")) is not None:
        # llama.cpp's server then puts it twice between a query and a document, as RoBERTa's pairs have it.
        is_doubled = values.get("seperator_token_id") == closing
        values |= {"add_sep_token": True} if is_doubled else {}
    model = tokenizer["model"]
    if kind == "bert":
        values |= _wordpiece(tokenizer, tokens, types)
    elif kind == "t5":
        values |= _unigram(tokenizer, size)
    elif kind == "llama":
        values |= {"scores": _scores(model, tokens), "add_space_prefix": _adds_space(tokenizer, settings)}
    else:
        values["pre"] = "gemma4" if kind == "gemma4" else pre_tokenizer or pre_tokenizer_name(tokenizer)
        values["merges"] = [" ".join(pair) for pair in _merges(model)]
    return {PREFIX + key: value for key, value in values.items()} | templates(settings.get("chat_template"))


def templates(given: str | Mapping[str, str] | None) -> dict[str, Any]:
    named = {"default": given} if isinstance(given, str) else dict(given or {})
    if not all(isinstance(template, str) for template in named.values()):
        raise ValueError("a chat template must be text")
    values: dict[str, Any] = {TEMPLATE: named.pop("default")} if "default" in named else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): template for name, template in named.items()}
    values |= {f"{TEMPLATE}.{name}": template for name, template in named.items()}
    return values | ({f"{TEMPLATE}s": list(named)} if named else {})


def added_token(text: str, is_special: bool, kind: str) -> tuple[str, TokenType]:
    if (is_special or _MARKER.fullmatch(text)) and not (kind == "gemma4" and _SHOWN.fullmatch(text)):
        return text, TokenType.CONTROL
    # llama.cpp looks for it in the text as that is given, where a space is still a space.
    return text.replace(SPACE, " ") if kind == "llama" else text, TokenType.USER_DEFINED


def padding_token(index: int) -> tuple[str, TokenType]:
    return f"[PAD{index}]", TokenType.UNUSED


def frame(post_processor: dict[str, Any] | None) -> dict[str, int]:
    """By role, the tokens that go before and after a text."""
    found: dict[str, int] = {}
    for step in steps_of(post_processor):
        if "cls" in step:  # BERT's and RoBERTa's
            found |= {"bos": step["cls"][1], "eos": step["sep"][1]}
        for role, part in zip(
            ("bos", "eos"), (single := step.get("single", []))[:1] + single[-1:], strict=False
        ):
            if "SpecialToken" in part:
                found[role] = step["special_tokens"][part["SpecialToken"]["id"]]["ids"][0]
    return found


def _kind(tokenizer: dict[str, Any], configs: list[Mapping[str, Any]]) -> str:
    """tokenizer.ggml.model. Old files do not state their model's type."""
    model = tokenizer["model"]
    stated = model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else None)
    if stated != "BPE":
        if not (kind := {"WordPiece": "bert", None: "bert", "Unigram": "t5"}.get(stated)):
            raise ValueError(f"it is of the type {stated}, and qbench converts BPE, WordPiece and Unigram")
        return kind
    if not model.get("byte_fallback"):
        return "gpt2"
    is_gemma_4 = any(str(config.get("model_type")).startswith("gemma4") for config in configs)
    return "gemma4" if "merges" in model and (is_gemma_4 or "<turn|>" in model["vocab"]) else "llama"


def _tokens(tokenizer: dict[str, Any], size: int, kind: str) -> tuple[list[str], np.ndarray]:
    model = tokenizer["model"]
    ids = {text: at for at, (text, _) in enumerate(model["vocab"])} if kind == "t5" else dict(model["vocab"])
    known = {
        at: (
            text,
            TokenType.BYTE if model.get("byte_fallback") and _BYTE.fullmatch(text) else TokenType.NORMAL,
        )
        for text, at in ids.items()
    }
    beyond = {}
    for added in tokenizer.get("added_tokens") or ():
        text, at = added["content"], added["id"]
        entry = added_token(text, added.get("special"), kind)
        if kind in ("llama", "t5") and (text == model.get("unk_token") or at == model.get("unk_id")):
            entry = text, TokenType.UNKNOWN
        if ids.get(entry[0], at) != at:  # "▁" where " " is a token too
            entry = text, entry[1]
        known[at] = entry
        if at >= size:  # such as Gemma 3's token for images, in its model for text alone
            beyond[at] = known.pop(at)[0]
    if (last := max(known, default=0)) >= size:
        raise ValueError(
            f"its token {known[last][0]!r} has the id {last}, but the model has {size} embeddings"
        )
    if size > 2 * len(known) + (1 << 16):
        raise ValueError(f"it has {len(known):,} tokens, far too few for the model's vocab_size of {size:,}")
    if beyond:
        names = ", ".join(map(repr, list(beyond.values())[:5])) + ", ..." * (len(beyond) > 5)
        warnings.warn(
            f"leaving out the added tokens past the model's {size} embeddings: {names}", stacklevel=2
        )
    listed = [known.get(index) or padding_token(index) for index in range(size)]
    if len(last_ids := {text: at for at, (text, _) in enumerate(listed)}) < size:
        text = next(text for at, (text, _) in enumerate(listed) if last_ids[text] != at)
        raise ValueError(f"its token {text!r} has more than one id")
    return [text for text, _ in listed], np.array([kind for _, kind in listed], np.int32)


def _special_tokens(
    tokenizer: dict[str, Any],
    settings: Mapping[str, Any],
    configs: list[Mapping[str, Any]],
    tokens: list[str],
) -> dict[str, Any]:
    framed, found = frame(tokenizer.get("post_processor")), {}
    for role in ROLES:
        text = settings.get(f"{role}_token")
        text = text["content"] if isinstance(text, dict) else text
        ids = [framed.get(role), tokens.index(text) if text and text in tokens else None]
        for given in (config.get(f"{role}_token_id") for config in configs):
            ids += given if isinstance(given, list) else [given]
        found[role] = list(dict.fromkeys(at for at in ids if type(at) is int and 0 <= at < len(tokens)))
    values: dict[str, Any] = {f"{ROLES[role]}_token_id": ids[0] for role, ids in found.items() if ids}
    unknown_ends = [at for at in found["eos"][1:] if tokens[at] not in END_TEXTS]
    values |= dict(zip(("eot_token_id", "eom_token_id"), unknown_ends, strict=False))
    if len(unknown_ends) > 2:
        values[ALL_ENDS] = np.array(found["eos"], np.int32)
    suppressed = [at for config in configs for at in config.get("suppress_tokens") or ()]
    if suppressed := [at for at in dict.fromkeys(suppressed) if 0 <= at < len(tokens)]:
        values["suppress_tokens"] = np.array(suppressed, np.int32)
    for role in ("bos", "eos"):  # always stated, since llama.cpp's default depends on the kind of tokenizer
        is_added = role in framed or settings.get(f"add_{role}_token") is True
        values[f"add_{role}_token"] = is_added and bool(found[role])
    return values


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _scores(model: dict[str, Any], tokens: list[str]) -> np.ndarray:
    if "scores" in model:  # from tokenizer.model
        return np.array((model["scores"] + [PADDING_SCORE] * len(tokens))[: len(tokens)], np.float32)
    # llama.cpp joins the pair whose result scores highest, where BPE takes the first merge that fits.
    merges = _merges(model)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)


def _adds_space(tokenizer: dict[str, Any], settings: Mapping[str, Any]) -> bool:
    if isinstance(stated := settings.get("add_prefix_space"), bool):
        return stated
    return any(
        step.get("prepend") == SPACE
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for stage in ("normalizer", "pre_tokenizer")
        for step in steps_of(tokenizer.get(stage))
    )


def _wordpiece(tokenizer: dict[str, Any], tokens: list[str], types: np.ndarray) -> dict[str, Any]:
    steps = {step["type"]: step for step in steps_of(tokenizer.get("normalizer"))}
    bert, inner = steps.get("BertNormalizer", {}), tokenizer["model"].get("continuing_subword_prefix", "##")
    strips_accents = bert.get("lowercase") if bert.get("strip_accents") is None else bert["strip_accents"]
    framed = frame(tokenizer.get("post_processor"))
    return {
        "tokens": [
            text
            if kind != TokenType.NORMAL
            else text[len(inner) :]
            if text[:-1].startswith(inner)
            else SPACE + text
            for text, kind in zip(tokens, types.tolist(), strict=True)
        ],
        "unknown_token_id": tokens.index(tokenizer["model"]["unk_token"]),
        **({"seperator_token_id": framed["eos"]} if "eos" in framed else {}),
        "normalizer.lowercase": bool(bert.get("lowercase")) or "Lowercase" in steps,
        "normalizer.strip_accents": bool(strips_accents) or "StripAccents" in steps,
    }


def _unigram(tokenizer: dict[str, Any], size: int) -> dict[str, Any]:
    steps = [step for stage in ("normalizer", "pre_tokenizer") for step in steps_of(tokenizer.get(stage))]
    tables = [
        base64.b64decode(step["precompiled_charsmap"]) for step in steps if step["type"] == "Precompiled"
    ]
    scores = [score for _, score in tokenizer["model"]["vocab"]]
    return {
        "scores": np.array((scores + [PADDING_SCORE] * size)[:size], np.float32),
        "unknown_token_id": tokenizer["model"]["unk_id"],
        "add_space_prefix": _adds_space(tokenizer, {}),
        "remove_extra_whitespaces": any(
            step["type"] == "WhitespaceSplit" or " " in step.get("pattern", {}).get("Regex", "")
            for step in steps
        ),
        **({"precompiled_charsmap": np.frombuffer(tables[0], np.uint8)} if tables else {}),
    }

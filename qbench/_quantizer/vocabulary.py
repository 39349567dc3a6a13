"""A Hugging Face tokenizer as GGUF's metadata: byte-level BPE, or SentencePiece's BPE."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
from gguf import TokenType

from qbench._errors import import_for_models
from qbench._families.tokens import PRE_TOKENIZERS
from qbench._quantizer.folder import ModelFolder

_SPECIAL_KEYS = {"unk": "unknown", "pad": "padding", "bos": "bos", "eos": "eos"}
# Fine-tunes often add such markers without calling them special.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\u2581"


def tokenizer_metadata(folder: ModelFolder, size: int, pre_tokenizer: str | None) -> dict[str, Any]:
    """For a model with `size` rows of embeddings."""
    tokenizer = folder.read_json("tokenizer.json") or _converted(folder)
    settings = folder.read_json("special_tokens_map.json") | folder.read_json("tokenizer_config.json")
    try:
        values = _vocabulary(tokenizer, size, pre_tokenizer)
        values |= _special_ids(values["tokens"], settings, folder.read_json("config.json"))
        # Always stated, since llama.cpp's default depends on the kind of tokenizer.
        values |= {f"add_{end}_token": _adds_token(end, tokenizer, settings) for end in ("bos", "eos")}
        if values["model"] == "llama":
            values["add_space_prefix"] = _adds_space(tokenizer, settings)
        templates = _chat_templates(folder, settings)
    except ValueError as error:
        raise ValueError(f"the tokenizer in {folder.path}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the tokenizer in {folder.path} is malformed: {error!r}") from None
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | templates


def _converted(folder: ModelFolder) -> dict[str, Any]:
    """What tokenizer.json would hold, from the files that came before it."""
    if not any((folder.path / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise ValueError(
            f"{folder.path} has no tokenizer.json; save the tokenizer there with save_pretrained"
        )
    loader = import_for_models("transformers").AutoTokenizer
    try:
        loaded = loader.from_pretrained(folder.path, trust_remote_code=False)
        return json.loads(loaded.backend_tokenizer.to_str())
    except Exception as error:  # the tokenizers package raises plain Exceptions
        raise ValueError(
            f"{folder.path} has no tokenizer.json, and transformers made none: {error}"
        ) from None


def _vocabulary(tokenizer: dict[str, Any], size: int, pre_tokenizer: str | None) -> dict[str, Any]:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"it is of the type {model['type']}, and qbench converts only BPE")
    pieces = bool(model.get("byte_fallback"))
    tokens, types = _tokens(tokenizer, size, pieces)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if pieces:
        # llama.cpp joins the pair whose result scores highest, where BPE takes the first merge that fits.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)
        return {"model": "llama", "pre": "default", "tokens": tokens, "scores": scores, "token_type": types}
    return {
        "model": "gpt2",
        "pre": pre_tokenizer or _pre_tokenizer_name(tokenizer),
        "tokens": tokens,
        "token_type": types,
        "merges": [" ".join(pair) for pair in merges],
    }


def _tokens(tokenizer: dict[str, Any], size: int, pieces: bool) -> tuple[list[str], np.ndarray]:
    model = tokenizer["model"]
    known = {
        index: (text, TokenType.BYTE if pieces and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, index in model["vocab"].items()
    }
    for added in tokenizer.get("added_tokens") or ():
        text = added["content"]
        if pieces and text == model.get("unk_token"):
            kind = TokenType.UNKNOWN
        else:
            kind = (
                TokenType.CONTROL
                if added.get("special") or _MARKER.fullmatch(text)
                else TokenType.USER_DEFINED
            )
        known[added["id"]] = text, kind
    if (last := max(known, default=0)) >= size:
        raise ValueError(
            f"its token {known[last][0]!r} has the id {last}, but the model has {size} embeddings"
        )
    if size > 2 * len(known) + (1 << 16):
        raise ValueError(f"it has {len(known):,} tokens, far too few for the model's vocab_size of {size:,}")
    listed = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    return [text for text, _ in listed], np.array([kind for _, kind in listed], np.int32)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a normalizer, a pre-tokenizer or a post-processor."""
    if stage and stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
        return [step for part in inner for step in _steps(part)]
    return [stage] if stage else []


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    steps = _steps(tokenizer.get("pre_tokenizer"))
    cuts = []
    for step in steps:
        if step["type"] == "Split":
            cuts.append(step["pattern"].get("Regex"))
        elif step.get("add_prefix_space") or step.get("individual_digits") is False:
            cuts.append("unknown")
        elif step.get("use_regex", True):
            cuts.append(step["type"])
    name = PRE_TOKENIZERS.get(tuple(cuts))
    if not name or not any(step["type"] == "ByteLevel" for step in steps):
        raise ValueError(
            "it cuts text into words in a way that qbench does not know. "
            "Give llama.cpp's name for that way (tokenizer.ggml.pre) with --pre-tokenizer"
        )
    # llama-bpe also takes a word whole if that is a token. smaug-bpe is the same without that.
    return "smaug-bpe" if name == "llama-bpe" and not tokenizer["model"].get("ignore_merges", True) else name


def _adds_space(tokenizer: dict[str, Any], settings: dict[str, Any]) -> bool:
    if isinstance(stated := settings.get("add_prefix_space"), bool):
        return stated
    return any(
        step.get("prepend") == _SPACE
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for stage in ("normalizer", "pre_tokenizer")
        for step in _steps(tokenizer.get(stage))
    )


def _adds_token(end: str, tokenizer: dict[str, Any], settings: dict[str, Any]) -> bool:
    if isinstance(stated := settings.get(f"add_{end}_token"), bool):
        return stated
    templates = [step["single"] for step in _steps(tokenizer.get("post_processor")) if "single" in step]
    return any("SpecialToken" in template[0 if end == "bos" else -1] for template in templates)


def _special_ids(tokens: list[str], settings: dict[str, Any], config: dict[str, Any]) -> dict[str, int]:
    ids = {}
    for kind, key in _SPECIAL_KEYS.items():
        text = settings.get(f"{kind}_token")
        text = text["content"] if isinstance(text, dict) else text
        index = tokens.index(text) if text in tokens else config.get(f"{kind}_token_id")
        index = index[0] if isinstance(index, list) and index else index
        if type(index) is int and 0 <= index < len(tokens):
            ids[f"{key}_token_id"] = index
    return ids


def _chat_templates(folder: ModelFolder, settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("chat_template") or folder.read_json("chat_template.json").get("chat_template") or ()
    named = {"default": given} if isinstance(given, str) else {one["name"]: one["template"] for one in given}
    files = {path.stem: path for path in sorted(folder.path.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder.path / "chat_template.jinja"
    named |= {name: path.read_text("utf-8-sig") for name, path in files.items() if path.exists()}
    if not all(isinstance(template, str) for template in named.values()):
        raise ValueError("a chat template must be text")
    values: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): template for name, template in named.items()}
    values |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    return values | ({"tokenizer.chat_templates": list(named)} if named else {})

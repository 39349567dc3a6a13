"""The tokenizer of a Hugging Face folder, from whichever files hold it, as GGUF's metadata."""

from __future__ import annotations

import json
from typing import Any

from qbench._errors import import_for_models
from qbench._families.tokens.pipeline import state_of
from qbench._families.tokens.pre_tokenizers import SPACE
from qbench._families.tokens.vocabulary import fitting_name
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.source_tokenizer import source_tokenizer


def tokenizer_metadata(folder: ModelFolder, size: int, pre_tokenizer: str | None) -> dict[str, Any]:
    """For a model with `size` rows of embeddings. It has the model's name too, which affects the tokens."""
    import_for_models("tokenizers")
    from qbench._families.tokens.conversion import metadata_from
    from qbench._families.tokens.fidelity import with_pipeline

    config = folder.read_json("config.json")
    configs = [config, config.get("text_config") or {}, folder.read_json("generation_config.json")]
    settings = folder.read_json("special_tokens_map.json") | folder.read_json("tokenizer_config.json")
    if not (tokenizer := folder.read_json("tokenizer.json")):
        read = _from_sentencepiece if (folder.path / "tokenizer.model").exists() else _from_word_lists
        tokenizer, defaults = read(folder)
        settings = defaults | settings
    try:
        tokenizer["added_tokens"] = _added_tokens(folder, tokenizer, settings)
        settings["chat_template"] = _chat_templates(folder, settings)
        name = fitting_name(
            folder.name, {each["content"]: each["rstrip"] for each in tokenizer["added_tokens"]}
        )
        if (source := source_tokenizer(folder)) is not None:
            tokenizer |= _stages_for_llama_cpp(source.backend_tokenizer)
        found = metadata_from(tokenizer, settings, size, configs=configs, pre_tokenizer=pre_tokenizer)
        metadata = {"general.name": name} | found
        if source is None:
            return metadata
        return with_pipeline(
            metadata, source.backend_tokenizer, source.model_max_length, source.special_tokens_map
        )
    except ValueError as error:
        raise ValueError(f"the tokenizer in {folder.path}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the tokenizer in {folder.path} is malformed: {error!r}") from None


def _stages_for_llama_cpp(backend: Any) -> dict[str, Any]:
    """Those that a tokenizer's settings or its class may have changed, in ways that GGUF's keys can say."""
    names = ["post_processor", *["normalizer"] * (type(backend.model).__name__ == "WordPiece")]
    return {name: state_of(getattr(backend, name)) for name in names}


def _from_sentencepiece(folder: ModelFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """What tokenizer.json would hold, with scores in place of merges, and the settings that it implies."""
    import_for_models("sentencepiece")
    path, proto = folder.path / "tokenizer.model", import_for_models("sentencepiece.sentencepiece_model_pb2")
    try:
        model = proto.ModelProto.FromString(path.read_bytes())
    except Exception as error:  # protobuf's classes are its own
        raise ValueError(f"{path} is no SentencePiece model: {error}") from None
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    trainer, types = model.trainer_spec, model.SentencePiece
    if not pieces or trainer.model_type != trainer.BPE:
        raise ValueError(f"{path} is no BPE model; save its tokenizer.json there with save_pretrained")
    tokenizer = {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: at for at, (text, _, _) in enumerate(pieces)},
            "scores": [score for _, score, _ in pieces],
            "unk_token": next((text for text, _, kind in pieces if kind == types.UNKNOWN), None),
        },
        "added_tokens": [
            {"id": at, "content": text, "special": kind != types.USER_DEFINED}
            for at, (text, _, kind) in enumerate(pieces)
            if kind in (types.UNKNOWN, types.CONTROL, types.USER_DEFINED)
        ],
        "normalizer": {"type": "Prepend", "prepend": SPACE}
        if model.normalizer_spec.add_dummy_prefix
        else None,
    }
    named = {f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "unk", "pad")}
    return tokenizer, named | {"add_bos_token": True}


def _from_word_lists(folder: ModelFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The content of a tokenizer.json and the special tokens, from the older vocab.json or vocab.txt."""
    if not any((folder.path / name).exists() for name in ("vocab.json", "vocab.txt")):
        raise ValueError(
            f"{folder.path} has no tokenizer.json; save the tokenizer there with save_pretrained"
        )
    loader = import_for_models("transformers").AutoTokenizer
    try:
        loaded = loader.from_pretrained(folder.path, trust_remote_code=False)
        return json.loads(loaded.backend_tokenizer.to_str()), loaded.special_tokens_map
    except Exception as error:  # the tokenizers package raises plain Exceptions
        raise ValueError(
            f"{folder.path} has no tokenizer.json, and transformers made none: {error}"
        ) from None


def _added_tokens(folder: ModelFolder, tokenizer: dict[str, Any], settings: dict[str, Any]) -> list[Any]:
    """Any of three files may hold one that the others lack, and the settings may rename one."""
    added = {at: {"content": text} for text, at in folder.read_json("added_tokens.json").items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    added |= {int(at): token for at, token in (settings.get("added_tokens_decoder") or {}).items()}
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or ()
        named += more.values() if isinstance(more, dict) else more
    special = [token["content"] if isinstance(token, dict) else token for token in named]
    return [
        {
            "id": at,
            "content": token["content"],
            "special": token.get("special", token["content"] in special),
            "rstrip": bool(token.get("rstrip")),
        }
        for at, token in added.items()
    ]


def _chat_templates(folder: ModelFolder, settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("chat_template") or folder.read_json("chat_template.json").get("chat_template") or ()
    named = {"default": given} if isinstance(given, str) else {one["name"]: one["template"] for one in given}
    files = {path.stem: path for path in sorted(folder.path.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder.path / "chat_template.jinja"
    return named | {name: path.read_text("utf-8-sig") for name, path in files.items() if path.exists()}

"""The metadata of a model that is being exported: that of its file or its config, with every later change."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from qbench import _families
from qbench._families import configs, pooled, rope
from qbench._families.family import Family
from qbench._families.settings import Config
from qbench._families.tokens.special import ALL_ENDS, PREFIX, SpecialTokens
from qbench._families.tokens.vocabulary import fitting_name
from qbench.nn._gguf.load import transformers_config
from qbench.nn._gguf.origin import Origin
from qbench.nn._gguf.tokenizer import metadata_of

_END_KEYS = [f"{PREFIX}{role}_token_id" for role in ("eos", "eot", "eom")]


class Description(NamedTuple):
    family: Family
    config: Config
    metadata: dict[str, Any]
    tables: dict[str, np.ndarray | None]  # tensors that follow from the config. None removes the file's


def describe(model: Any, origin: Origin | None, tokenizer: Any) -> Description:
    size, kind = len(model.get_input_embeddings().weight), {"architectures": [type(model).__name__]}
    if origin:
        family, config, metadata, tables = _of_file(origin, model.config.to_dict(), kind)
        config["vocab_size"] = size
        if size != origin.config["vocab_size"]:
            if tokenizer is None:
                raise ValueError("its vocabulary has another size than its file's, so pass its tokenizer")
            metadata[f"{family.architecture}.vocab_size"] = size
    elif tokenizer is None:
        raise ValueError("a model that is not from load_gguf needs its tokenizer")
    else:
        family, given = _families.of_checkpoint(model.config.to_dict())
        config = configs.from_checkpoint(family, given | kind)
        metadata, tables = configs.metadata(family, config), dict(family.tables(config))
    if tokenizer is not None:
        own = ("tokenizer.ggml.token_type_count",)  # the model's, whatever its name says
        metadata = {key: v for key, v in metadata.items() if key in own or not key.startswith("tokenizer.")}
        metadata |= metadata_of(tokenizer, size)
        added = {each.content: each.rstrip for each in tokenizer.added_tokens_decoder.values()}
        if name := fitting_name(str(metadata.get("general.name", "")), added):
            metadata["general.name"] = name
    if not (family.is_embedder or pooled.is_reranker(config)):
        _add_generation(metadata, model, size, has_own_tokenizer=tokenizer is not None)
    return Description(family, config, metadata, tables)


def _of_file(origin: Origin, now: Config, kind: Config) -> Description:
    metadata = origin.metadata()
    family, config = _families.of_file(metadata), dict(origin.config)
    try:
        old = configs.from_checkpoint(family, transformers_config(origin.config).to_dict() | kind)
    except ValueError:  # a file can hold RoPE that no checkpoint of its family has
        old = {}
    try:
        new = configs.from_checkpoint(family, now | kind)
    except ValueError:
        if old:
            raise
        new = {}  # the file's metadata stays, and the proof refuses a change
    if not (changed := {name: value for name, value in new.items() if value != old.get(name)}):
        return Description(family, config, metadata, {})
    before, after = configs.metadata(family, old) if old else {}, configs.metadata(family, new)
    tables: dict[str, np.ndarray | None] = {}
    if "rope_parameters" in changed:
        metadata = {key: value for key, value in metadata.items() if ".rope." not in key}
        tables = dict.fromkeys(rope.TABLES) | family.tables(new)
    # A key that the file lacks has a default, which may follow from one that has changed.
    metadata = after | {key: value for key, value in metadata.items() if before.get(key) == after.get(key)}
    return Description(family, config | changed, metadata, tables)


def _add_generation(metadata: dict[str, Any], model: Any, size: int, *, has_own_tokenizer: bool) -> None:
    """The tokens at which the model stops, and those that it never writes."""
    settings = getattr(model, "generation_config", None)

    def ids(holder: Any, name: str) -> list[int]:
        given = getattr(holder, name, None)
        return [int(at) for at in np.ravel([] if given is None else given) if 0 <= at < size]

    ends, stated = ids(settings, "eos_token_id"), ids(model.config.get_text_config(), "eos_token_id")
    before = SpecialTokens(metadata, size).ends
    ends += [] if ends and stated == before else stated  # a config that is as the file was says nothing new
    if ends and set(ends) != set(before):
        first = [int(metadata[key]) for key in _END_KEYS[:1] if key in metadata]
        ends = first + ends if has_own_tokenizer or set(first) <= set(ends) else ends
        for key in (*_END_KEYS, PREFIX + ALL_ENDS):
            metadata.pop(key, None)
        metadata[_END_KEYS[0]] = ends[0]
        known = SpecialTokens(metadata, size).ends  # with those that llama.cpp knows by their text
        others = [at for at in dict.fromkeys(ends) if at not in known]
        metadata |= dict(zip(_END_KEYS[1:], others, strict=False))
        if len(others) > len(_END_KEYS[1:]):
            metadata[PREFIX + ALL_ENDS] = np.array([ends[0], *others], np.int32)
    key, suppressed = f"{PREFIX}suppress_tokens", ids(settings, "suppress_tokens")
    if set(suppressed) != {at for at in np.ravel(metadata.get(key, [])) if 0 <= at < size}:
        metadata[key] = np.array(suppressed, np.int32)

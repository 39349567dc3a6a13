"""A family's config: from a file, from a checkpoint, and as a file's metadata."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from qbench._families import rope
from qbench._families.family import WINDOW, Family
from qbench._families.parts import EMBEDDING, OUTPUT
from qbench._families.pooled import CLASSIFIER, NORMALIZE
from qbench._families.settings import Config, ConfigKeys, MetadataKeys

POOLINGS = ("none", "mean", "cls", "lasttoken")  # by pooling_type, in sentence-transformers' words
_RANK, _LABELS = len(POOLINGS), "classifier.output_labels"  # a reranker's pooling_type, and its logits' names
_MOST_LAYERS, _MOST_LABELS = 1 << 12, 1 << 20


def from_file(family: Family, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> Config:
    """transformers has a reader of its own, but that drops Qwen 3's head size and all RoPE scaling."""
    if "prism.hadamard.version" in metadata:
        raise ValueError("its weights need a Hadamard transform (prism.hadamard), which qbench cannot apply")
    if f"{EMBEDDING}.weight" not in tensors or len(table := tensors[f"{EMBEDDING}.weight"].shape) != 2:
        raise ValueError(f"it lacks the matrix '{EMBEDDING}.weight'")
    keys = MetadataKeys(metadata, family.architecture)
    config = _settings(family, keys)
    if config["num_hidden_layers"] > len(tensors):
        raise keys.refusal("block_count", f"within the reach of its {len(tensors)} tensors")
    config |= {"vocab_size": table[0], "tie_word_embeddings": f"{OUTPUT}.weight" not in tensors}
    for flag, stems in family.biases.items():
        config[flag] = f"blk.0.{stems.split()[-1]}.bias" in tensors
    config |= _pooling_in_file(family, keys, tensors)
    config |= family.from_file(keys, config, tensors)
    if (experts := keys.size("expert_count", 0, least=0)) and keys.size("expert_used_count") > experts:
        raise keys.refusal("expert_used_count", f"at most {experts}")
    keys.check_all_applied(family.idle_keys, family.implied(config))
    return _checked(config | dict(family.fixed))


def from_checkpoint(family: Family, given: Mapping[str, Any]) -> Config:
    """`given` is that of the text model."""
    present = {name: value for name, value in given.items() if value is not None}
    if experts := present.get("num_experts") or present.get("num_local_experts"):  # synonyms in transformers
        present |= {"num_experts": experts, "num_local_experts": experts}
    present |= {WINDOW.name: None} if given.get(WINDOW.name, 0) is None else {}  # no window, not the default
    keys = ConfigKeys({**family.config_defaults, **present})
    activation = keys.get("hidden_activation") or keys.get("hidden_act", family.activations[0])
    if activation not in family.activations:
        raise ValueError(
            f"GGUF's {family.architecture} has the activation {family.activations[0]}, not {activation!r:.40}"
        )
    is_bidirectional = (
        keys.get("use_bidirectional_attention") in (True, "all") or keys.get("is_causal") is False
    )
    generates = "ForCausalLM" in str(keys.get("architectures")) and not keys.get("pooling")
    if is_bidirectional and (generates or not family.is_embedder):
        raise ValueError("its attention is bidirectional, which qbench converts only for EmbeddingGemma")
    for name, value in family.fixed.items():
        if keys.get(name, value) != value:
            raise ValueError(f"GGUF's {family.architecture} has {name} = {value}, not {keys.get(name)!r:.40}")
    config = _settings(family, keys)
    if config["num_hidden_layers"] > _MOST_LAYERS:
        raise ValueError(f"{config['num_hidden_layers']:,} layers are past the limit of {_MOST_LAYERS:,}")
    config |= {flag: bool(keys.get(flag)) for flag in ("tie_word_embeddings", *family.biases)}
    config["vocab_size"] = keys.size("vocab_size")
    config |= _pooling_in_checkpoint(family, keys)
    config |= family.from_checkpoint(keys, config)
    if (window := family.unwritten_window(keys, config)) and window < rope.longest_text(config):
        raise ValueError(f"GGUF's {family.architecture} has no sliding window, which this model uses")
    return _checked(config)


def metadata(family: Family, config: Config) -> dict[str, Any]:
    values = {setting.key: config[setting.name] for setting in family.settings}
    values |= {"vocab_size": config["vocab_size"], **family.to_file(config)}
    values["pooling_type"] = (*POOLINGS, "rank").index(config["pooling"]) if "pooling" in config else None
    values[_LABELS] = list(config["id2label"].values()) if "id2label" in config else None
    values[NORMALIZE] = config.get("normalize_embeddings")
    return {"general.architecture": family.architecture, "general.type": "model"} | {
        key if key.startswith(("tokenizer.", "qbench.")) else f"{family.architecture}.{key}": value
        for key, value in values.items()
        if value is not None
    }


def _settings(family: Family, keys: MetadataKeys | ConfigKeys) -> Config:
    config: Config = {"model_type": family.model_type}
    for setting in family.settings:
        config[setting.name] = setting.read(keys, config)
    return config


def _pooling_in_file(family: Family, keys: MetadataKeys, tensors: Mapping[str, Any]) -> Config:
    """llama.cpp's converter gives a cross-encoder no pooling_type, so its head has to tell."""
    number, head = keys.get("pooling_type", 0), tensors.get(f"{CLASSIFIER}.weight")
    if family.ranks and (number == _RANK or head is not None or "cls.weight" in tensors):
        count, labels = 1 if head is None else math.prod(head.shape[:-1]), keys.get(_LABELS, [])
        is_named = isinstance(labels, list) and len(labels) == count
        return _ranking(labels if is_named else [f"LABEL_{n}" for n in range(count)])
    if number not in range(len(POOLINGS)):
        if family.is_embedder:
            raise keys.refusal("pooling_type", f"below {len(POOLINGS)}, as an embedder's is")
        number = 0
    return _pooled(family, POOLINGS[int(number)], keys.metadata.get(NORMALIZE))


def _pooling_in_checkpoint(family: Family, keys: ConfigKeys) -> Config:
    """Where nothing says how an encoder pools, sentence-transformers takes the plain mean."""
    pooling, normalizes = keys.get("pooling"), keys.get("normalize_embeddings")
    has_head = "ForSequenceClassification" in str(keys.get("architectures"))
    if family.ranks and has_head and pooling in (None, "rank"):
        labels = {str(n): label for n, label in keys.object("id2label").items()}
        count = len(labels) or keys.size("num_labels", 2)
        return _ranking([labels.get(str(n), f"LABEL_{n}") for n in range(min(count, _MOST_LABELS))])
    if pooling in (None, "rank"):
        pooling, normalizes = "mean" if family.is_embedder else "none", False
    if pooling not in POOLINGS:
        raise ValueError(f"GGUF's pooling is {', '.join(POOLINGS)}, and not {pooling!r:.40}")
    return _pooled(family, pooling, normalizes)


def _ranking(labels: list[Any]) -> Config:
    return {"pooling": "rank", "id2label": dict(enumerate(map(str, labels)))}


def _pooled(family: Family, pooling: str, normalizes: object) -> Config:
    """A decoder has the setting only if it was trained as an embedder."""
    found: Config = {"pooling": pooling} if family.is_embedder or pooling != "none" else {}
    return found | ({"normalize_embeddings": normalizes} if found and isinstance(normalizes, bool) else {})


def _checked(config: Config) -> Config:
    heads = config["num_attention_heads"]
    for name in ("num_key_value_heads", "num_global_key_value_heads"):
        if heads % (shared := config.get(name, 1)):
            raise ValueError(
                f"the number of key-value heads must be a divisor of the {heads} heads, unlike {shared}"
            )
    return config

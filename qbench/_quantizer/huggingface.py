"""A Hugging Face model as a Source, without loading it. Only a pickled one needs torch."""

from __future__ import annotations

from pathlib import Path

from qbench import _families
from qbench._errors import blaming
from qbench._families import checkpoint, configs, pooled
from qbench._families.family import Family
from qbench._quantizer import adapter, prequantized, prompts, reranking, weight_files
from qbench._quantizer.folder import ModelFolder
from qbench._quantizer.pooling import Steps
from qbench._quantizer.source import Source
from qbench._quantizer.vocabulary import tokenizer_metadata
from qbench.gguf._lazy import LazyTensor


def from_huggingface(source: str, pre_tokenizer: str | None = None) -> Source:
    folder = ModelFolder(source)
    whole, of_adapter = folder.read_json("config.json"), f"the adapter in {source}"
    of_config = f"config.json of {source if folder.base_path == folder.own_path else folder.base_path}"
    with blaming(of_config):
        family, given = _families.of_checkpoint(whole)
        unpacked = prequantized.unpacker(family, whole, given)
    with blaming(source):
        if pooling := (steps := Steps(folder)).pooling(family):
            # A decoder that embeds is saved without its head, in whose place a file has the embedding.
            given |= pooling | {"tie_word_embeddings": True}
        if (
            answers := family.ranks
            and not family.is_embedder
            and reranking.answers_with_a_token(folder, steps, given)
        ):
            given |= {
                "architectures": ["ForSequenceClassification"],
                "id2label": dict(enumerate(pooled.ANSWERS)),
            }
    changes: list[LazyTensor] = []
    if folder.has_adapter:
        with blaming(of_adapter):
            adapter.check_settings(folder.adapter_config)
            changes = list(_stored(folder, folder.adapter_files()).values())
        given |= {"vocab_size": size} if (size := adapter.vocabulary_size(changes)) else {}
    with blaming(of_config):
        config = configs.from_checkpoint(family, given)
    metadata = configs.metadata(family, config)
    metadata |= tokenizer_metadata(folder, config["vocab_size"], pre_tokenizer)
    with blaming(source):
        if pooled.is_pooled(config) and _cuts_the_start(folder):
            raise ValueError("GGUF has no truncation_side; remove it, and long texts will lose their end")
        if pooled.is_reranker(config):
            metadata |= prompts.for_reranker(metadata, steps, answers)
        elif pooled.is_pooled(config):
            metadata |= prompts.for_embedder(metadata, steps)
    stored = _stored(folder, files := folder.weight_files())
    with blaming(source):
        _check_not_rearranged_by_mlx(family, files[0], stored)
        weights = checkpoint.of_text_model(family, config, unpacked(stored).values())
    if folder.has_adapter:
        with blaming(of_adapter):
            weights = adapter.merged(family, config, weights, changes, folder.adapter_config)
    with blaming(source):
        if answers:
            weights = reranking.with_answers_alone(weights, steps, metadata)
        for stem, place in zip(pooled.DENSE, steps.places("Dense"), strict=False):
            own = _stored(folder, folder.step_files(place))
            weights |= {name.replace("linear", stem): tensor for name, tensor in own.items()}
        tensors = checkpoint.arranged_for_file(family, config, weights)
    folder.watched.check()
    tensors[:0] = checkpoint.tables_for_file(family, config)
    return Source(metadata, tensors, folder.watched.paths, (folder.own_path, folder.base_path, folder.path))


def _cuts_the_start(folder: ModelFolder) -> bool:
    return folder.read_json("tokenizer_config.json").get("truncation_side") == "left"


def _stored(folder: ModelFolder, files: list[Path]) -> dict[str, LazyTensor]:
    tensors = (tensor for path in files for tensor in weight_files.stored_tensors(path))
    return {tensor.name: folder.watched.guarded(tensor) for tensor in tensors}


def _check_not_rearranged_by_mlx(family: Family, file: Path, stored: dict[str, LazyTensor]) -> None:
    """Most models that MLX saves in floats are as transformers has them."""
    if any(".switch_" in name for name in stored):
        raise ValueError("its experts are in MLX's layout; convert the model that it was made from")
    # MLX has a convolution as (channels, taps, 1), which tells where the file's label is gone.
    is_turned = any("conv1d" in name and each.shape[1:-1] > each.shape[-1:] for name, each in stored.items())
    if family.mlx_shifts_norms and (is_turned or weight_files.is_from_mlx(file)):
        raise ValueError(
            "it was saved by MLX, which shifts its norms; convert the model that it was made from"
        )

"""A checkpoint as transformers or sentence-transformers loads it. None of qbench's converters take part."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from qbench._errors import import_for_models
from qbench._families.json_files import parsed, read_object
from qbench.nn._gguf.proof.by_layer import loading_by_layer
from qbench.nn._gguf.proof.original import UncheckedError, asking

_EMBEDDING = re.compile(r"\.embed_tokens(\.base_layer|\.token_adapter)*\.weight$")
_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Stated, since a config.json can name kernels on the Hub for transformers to download and run.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}


class Checkpoint:
    """`folder` is the one that was named. An adapter's may have its base and its tokenizer elsewhere."""

    has_tokenizer = True

    def __init__(self, folder: Path, base: Path, tokenizer: Path) -> None:
        self._folder, self._base, self._tokenizer = folder, base, tokenizer
        self._transformers = import_for_models("transformers")
        self._loaded_steps: Any = None
        self._tokenizer_by_class = functools.cache(self._load_tokenizer)
        with_steps = [each for each in (folder, base) if _step_types(each)]
        self._steps = with_steps[0] if with_steps else base
        self.is_embedder = any(kind.endswith(".Pooling") for kind in _step_types(self._steps))

    def tokenizers(self) -> Iterator[Any]:
        yield (loaded := self._tokenizer_by_class())
        # transformers' classes cut words in their own way, and so drop a step of SmolLM2's, for one.
        if (file := self._tokenizer / "tokenizer.json").exists():
            with asking("loading its tokenizer.json"):
                saved = self._transformers.PreTrainedTokenizerFast.from_pretrained(file.parent, **_LOCAL)
            ways = {repr(_stage(each, "pre_tokenizer")) for each in (saved, loaded)}
            kinds = {type(_stage(each, "model")) for each in (saved, loaded)}
            if len(kinds) > 1 or (len(ways) > 1 and "ByteLevel" in "".join(ways)):
                yield saved
        elif file.with_suffix(".model").exists() and not file.with_name("tokenizer_config.json").exists():
            # With only a tokenizer.model, transformers leaves out the BOS that such models are trained with.
            with asking("loading its tokenizer"):
                loader = self._transformers.AutoTokenizer
                with_bos = loader.from_pretrained(self._tokenizer, add_bos_token=True, **_LOCAL)
            yield with_bos

    def stated_ids(self) -> dict[str, int]:
        saved, settings, older = (
            read_object(self._tokenizer / f"{name}.json")
            for name in ("tokenizer", "tokenizer_config", "added_tokens")
        )
        added = {each["id"]: each for each in saved.get("added_tokens") or ()}
        added |= settings.get("added_tokens_decoder") or {}
        return older | {each["content"]: int(at) for at, each in added.items()}

    def config(self) -> Any:
        return self._config().get_text_config()

    def generation_config(self) -> Any:
        kind = self._transformers.GenerationConfig
        with asking("loading its generation config"):
            for folder in (self._folder, self._base):
                if (folder / "generation_config.json").exists():
                    return kind.from_pretrained(folder)
            settings, stated = kind.from_model_config(self._config()), read_object(self._base / "config.json")
        if not any("eos_token_id" in each for each in (stated, stated.get("text_config") or {})):
            settings.eos_token_id = None  # the class's default is from another vocabulary
        return settings

    def pooling(self) -> str:
        if not self.is_embedder:  # what sentence-transformers makes of a model that lists no such step
            return "rank" if self._is_of("ForSequenceClassification", "ForCausalLM") else "mean"
        modes = [step.pooling_mode for step in self._pipeline() if hasattr(step, "pooling_mode")]
        return " and ".join(mode if isinstance(mode, str) else " and ".join(mode) for mode in modes) or "none"

    def dense_steps(self) -> list[Any]:
        key, steps = (
            "sentence_embedding",
            [each.float() for each in self._pipeline() if hasattr(each, "linear")],
        )
        return [lambda x, step=step: step({key: x})[key] for step in steps]

    def answers(self) -> list[int]:
        for step in _listed_steps(self._steps):
            if step["type"].endswith(".LogitScore") and (
                ids := read_object(self._steps / step["path"] / "config.json")
            ):
                return [ids[key] for key in ("true_token_id", "false_token_id") if ids.get(key) is not None]
        return self._tokenizer_by_class().convert_tokens_to_ids(["yes", "no"])

    def model(self) -> Any:
        has_adapter = (self._folder / "adapter_config.json").exists()
        if has_adapter and not importlib.util.find_spec("peft"):
            raise UncheckedError("its adapter needs the peft package")
        try:
            return self._pipeline()[0].auto_model
        except UncheckedError:
            kind = self._model_class()
        with asking("loading it in transformers"):
            # transformers' own way with an adapter drops DoRA's magnitudes, so it is sent where none is.
            options = self._options() | {"adapter_kwargs": {"subfolder": "no adapter"}}
            if has_adapter and (size := _vocabulary_of_adapter(self._folder)):
                options.setdefault("config", self._config()).get_text_config().vocab_size = size
            with loading_by_layer():
                model = kind.from_pretrained(self._base, **options, **_LOCAL)
            if has_adapter:
                _add_adapter(model, str(self._folder))
        return model.eval()

    def _load_tokenizer(self) -> Any:
        with asking("loading its tokenizer"):
            try:
                return self._pipeline()[0].tokenizer
            except UncheckedError:
                if _lowers_case(self._steps):  # which sentence-transformers does, and the tokenizer does not
                    raise
                tokenizer = self._transformers.AutoTokenizer.from_pretrained(self._tokenizer, **_LOCAL)
            # A model that takes images may keep its template where only its processor looks.
            of_processor = read_object(self._tokenizer / "chat_template.json").get("chat_template")
            tokenizer.chat_template = tokenizer.chat_template or of_processor
            return tokenizer

    def _config(self) -> Any:
        with asking("loading its config in transformers"):
            return self._transformers.AutoConfig.from_pretrained(self._base, **_LOCAL)

    def _model_class(self) -> Any:
        transformers, kind = self._transformers, type(self._config())
        if not self.is_embedder and self._is_of("ForSequenceClassification"):
            return transformers.AutoModelForSequenceClassification
        if self.is_embedder or kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return transformers.AutoModel
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _is_of(self, *kinds: str) -> bool:
        return any(name.endswith(kinds) for name in self._config().architectures or ())

    def _options(self) -> dict[str, Any]:
        """Packed weights are to become floats, also where a GPU could run them as they are."""
        config, options = self._config(), {"dtype": torch.float32, **_PLAIN}
        packing = (
            getattr(config, "quantization_config", None)
            or getattr(config.get_text_config(), "quantization_config", None)
            or {}
        )
        if (method := packing.get("quant_method")) in (None, "qbench"):
            return options
        # Of the several ways to store FP8, transformers needs other packages for all but its own.
        schemes = [group.get("weights") or {} for group in (packing.get("config_groups") or {}).values()]
        blocks = [packing.get("weight_block_size"), *(each.get("block_structure") for each in schemes)]
        fp8 = {"quant_method": "fp8", "weight_block_size": next(filter(None, blocks), None)}
        config.quantization_config = (packing if method == "mxfp4" else fp8) | {"dequantize": True}
        return options | {"config": config}

    def _pipeline(self) -> Any:
        """sentence-transformers' steps."""
        if not self.is_embedder or not importlib.util.find_spec("sentence_transformers"):
            raise UncheckedError("its steps need the sentence-transformers package and a modules.json")
        # Older versions import whatever class the list names.
        if not all(kind.startswith("sentence_transformers.") for kind in _step_types(self._steps)):
            raise UncheckedError("its modules.json names code that is not sentence-transformers' own")
        if self._steps != self._folder:
            raise UncheckedError("sentence-transformers does not find the steps of an adapter's base")
        if self._loaded_steps is None:
            with asking("loading it in sentence-transformers"), loading_by_layer():
                self._loaded_steps = import_for_models("sentence_transformers").SentenceTransformer(
                    str(self._folder), device="cpu", model_kwargs=self._options(), **_LOCAL
                )
        return self._loaded_steps.eval()


def _vocabulary_of_adapter(folder: Path) -> int | None:
    """One that was trained with further tokens holds the whole embedding, and PEFT resizes no base."""
    tensors = import_for_models("peft").load_peft_weights(str(folder), "cpu")
    return next((len(each) for name, each in tensors.items() if _EMBEDDING.search(name)), None)


def _add_adapter(model: Any, folder: str) -> None:
    peft = import_for_models("peft")
    wrapped = peft.PeftModel(model, peft.PeftConfig.from_pretrained(folder))
    if lost := wrapped.load_adapter(folder, "default", torch_device="cpu").unexpected_keys:
        raise UncheckedError(f"PEFT finds no place for {min(lost)}")


def _listed_steps(folder: Path) -> Any:
    return parsed(path) if (path := folder / "modules.json").exists() else []


def _step_types(folder: Path) -> list[str]:
    return [step["type"] for step in _listed_steps(folder)]


def _lowers_case(folder: Path) -> bool:
    return bool(read_object(folder / "sentence_bert_config.json").get("do_lower_case"))


def _stage(tokenizer: Any, name: str) -> Any:
    return getattr(getattr(tokenizer, "backend_tokenizer", None), name, None)

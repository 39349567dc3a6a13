"""A checkpoint's tokenizer as its model gets it, which is the oracle for a converted file."""

from __future__ import annotations

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qbench._errors import MissingExtraError, import_for_models
from qbench._families.tokens.pipeline import state_of, steps_of
from qbench._quantizer.folder import ModelFolder

_TEXT_FILES = ("*config.json", "tokenizer.json", "*tokens*.json", "vocab.*", "merges.txt", "chat_template.*")


def source_tokenizer(folder: ModelFolder) -> Any:
    """As transformers or sentence-transformers loads it, or None if they cannot."""
    try:
        transformers = import_for_models("transformers")
    except MissingExtraError:  # the proof then says that the tokens were not checked
        return None
    saved = folder.read_json("tokenizer.json")
    is_bare = (folder.path / "tokenizer.model").exists() and not (
        saved or folder.read_json("tokenizer_config.json")
    )
    with _without_marks(folder.path) as path:
        # Without any settings transformers adds no BOS, which SentencePiece's models are trained with.
        tokenizer = _loaded(transformers.AutoTokenizer, path, **{"add_bos_token": True} if is_bare else {})
        if saved and (tokenizer is None or _loses_steps(tokenizer.backend_tokenizer, saved)):
            tokenizer = _loaded(transformers.PreTrainedTokenizerFast, path)
    if tokenizer is not None:
        settings = folder.read_json("sentence_bert_config.json")
        calls = settings.get("processing_kwargs") or {}
        lengths = [(calls.get(kind) or {}).get("max_length") for kind in ("common", "text")]
        if length := next(filter(None, [*lengths, settings.get("max_seq_length")]), None):
            tokenizer.model_max_length = length
        if settings.get("do_lower_case"):
            backend, steps = tokenizer.backend_tokenizer, import_for_models("tokenizers").normalizers
            rest = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = steps.Sequence([steps.Lowercase(), *rest])
    return tokenizer


def _loaded(loader: Any, path: Path, **settings: Any) -> Any:
    try:
        tokenizer = loader.from_pretrained(path, trust_remote_code=False, **settings)
    except Exception:  # of any kind, such as for a class that only the checkpoint's own code has
        return None
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") else None


def _loses_steps(backend: Any, saved: dict[str, Any]) -> bool:
    """transformers' classes keep only the vocabulary of a tokenizer.json, and build the rest as they know it.

    So GPT2Tokenizer drops the step that sets SmolLM2's digits apart, with which that model was trained.
    Only a byte-level tokenizer is judged: those of SentencePiece have several right spellings.
    """
    built, kind = state_of(backend.pre_tokenizer), type(backend.model).__name__
    if saved["model"].get("type", kind) != kind:
        return True
    kept, given = (
        {step["type"] for step in steps_of(stage)} for stage in (built, saved.get("pre_tokenizer"))
    )
    return "ByteLevel" in kept | given and not (given <= kept and "ByteLevel" in given)


@contextlib.contextmanager
def _without_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a copy if a file starts with a byte order mark, which transformers cannot read."""
    files = {path: path.read_bytes() for pattern in _TEXT_FILES for path in folder.glob(pattern)}
    if not any(data.startswith(codecs.BOM_UTF8) for data in files.values()):
        yield folder
        return
    files |= {path: path.read_bytes() for path in folder.glob("tokenizer.model")}
    with tempfile.TemporaryDirectory() as copy:
        for path, data in files.items():
            Path(copy, path.name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)

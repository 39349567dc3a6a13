"""How an embedder pools, from the files in which sentence-transformers lists its steps."""

from __future__ import annotations

from pathlib import Path

from qbench._families.family import Family
from qbench._families.settings import Config
from qbench._quantizer.folder import parsed, read_object

_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}


def pooling_in(folder: Path, family: Family) -> Config:
    """As settings for the config, and empty if it does not pool. A step that no file holds is an error."""
    # A decoder that reranks reads its score from the logits, which the file gives.
    kept = ("Transformer", "Pooling", "Normalize", *["LogitScore"] * (not family.is_embedder))
    modes: list[object] = []
    for kind, place in (steps := _steps(folder)):
        if kind not in kept:
            raise ValueError(f"GGUF's embedders only pool, and this one has the step {kind!r:.40}")
        if kind == "Pooling":
            if not (config := read_object(place / "config.json")):
                raise ValueError(f"{place / 'config.json'}, which says how it pools, is missing or empty")
            flags = [
                key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on
            ]
            named = config.get("pooling_mode") or [_OLDER_NAMES.get(flag, flag) for flag in flags] or "mean"
            modes += named if isinstance(named, list) else [named]
    found = {"pooling": " and ".join(map(str, modes)), "normalize_embeddings": "Normalize" in dict(steps)}
    return found if modes else {}


def _steps(folder: Path) -> list[tuple[str, Path]]:
    """Each one's kind and folder. Without the list, the folders' names have their numbers and kinds."""
    if not (listing := folder / "modules.json").exists():
        places = [config.parent for config in sorted(folder.glob("[0-9]_[A-Z]*/config.json"))]
        return [(place.name.partition("_")[2], place) for place in places]
    try:
        return [(step["type"].rpartition(".")[2], folder / step["path"]) for step in parsed(listing)]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{listing} must be a list of steps, each with a type and a path") from None

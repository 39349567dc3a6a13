"""Names of models: paths on this machine, and repositories on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from qbench._errors import import_for_models
from qbench._repository import Repository, files_in

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.IGNORECASE)
_GGUF_NAME = re.compile(
    rf"(?P<repository>{REPOSITORY.pattern})(?::(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE
)
_SPLIT = re.compile(r"-\d{5}(?=-of-(?P<count>\d{5})\.gguf$)", re.IGNORECASE)
# What lies beside a model: vision encoders, drafts, and importance matrices, whose names state no format.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|^(?!.*q\d_).*imatrix", re.IGNORECASE)
_CHECKPOINT = re.compile(r"model[^/]*\.safetensors|pytorch_model[^/]*\.bin")


class NotFoundError(FileNotFoundError, ValueError):
    """As `open` raises it, and a ValueError like every other mistake."""


def expanded(name: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. Path.expanduser raises RuntimeError for a name such as ~draft.gguf."""
    return Path(os.path.expanduser(os.fsdecode(name)))  # noqa: PTH111


def gguf_path(name: str | os.PathLike[str]) -> Path:
    """The file that a path, `org/repo:Q4_K_M`, `org/repo/file.gguf` or `org/repo` means, downloaded."""
    if parts := _hub_name(name):
        return _fetch(parts, Repository(parts["repository"]))
    if not (path := expanded(name)).exists():
        raise NotFoundError(f"there is no file {path}")
    return path


def portable_name(name: Any) -> Any:
    """A path from the root, so that it means the same in another working folder. Anything else as it is."""
    is_path = isinstance(name, str | os.PathLike) and not _hub_name(name)
    return str(expanded(name).absolute()) if is_path else name


def fetch_if_gguf(name: str) -> str:
    """The path of a GGUF file from the Hub, and any other name, such as a checkpoint's, as it is."""
    if not (parts := _hub_name(name)):
        return name
    repository = Repository(parts["repository"])
    if not (parts["tag"] or parts["file"]):
        files = repository.files
        for snapshot in repository.snapshots():
            files = files or repository.files_once_listed(snapshot) or files_in(snapshot)
        if any(map(_CHECKPOINT.fullmatch, files)) or not _models(files):
            return name  # the loader of checkpoints has its own errors
    return str(_fetch(parts, repository))


def gguf_behind(source: str) -> Path | None:
    """None for what can only be a checkpoint."""
    path = expanded(fetch_if_gguf(source))
    return path if path.is_file() or path.suffix.lower() == ".gguf" else None


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder in the Hub's cache that holds the files which match. Offline, it may lack the model card."""
    repository = Repository(name, revision)
    try:
        with _asking_for(name):
            return repository.download(patterns)
    except NotFoundError as error:
        for snapshot in repository.snapshots():
            listed = repository.files_once_listed(snapshot) or files_in(snapshot)
            wanted = [file for file in listed if any(fnmatch.fnmatch(file, each) for each in patterns)]
            wanted = [file for file in wanted if file != "README.md"]  # which transformers never downloads
            if wanted and all((snapshot / file).is_file() for file in wanted):
                return _instead(snapshot, repository, error)
        raise


def _hub_name(name: str | os.PathLike[str]) -> re.Match[str] | None:
    """None for what is meant as a path: a Path object, or anything in a folder `org/repo` that exists."""
    parts = _GGUF_NAME.fullmatch(name) if isinstance(name, str) else None
    if not parts or Path(parts[0]).exists() or (parts["file"] and Path(parts["repository"]).exists()):
        return None
    import_for_models("huggingface_hub")
    return parts


@contextlib.contextmanager
def _asking_for(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client lets its HTTP library's own errors through
        cause = " ".join(str(error).split())
        raise NotFoundError(
            f"{name} is no file or folder here, and the Hub did not give it: {cause}"
        ) from None


def _first_split(file: str) -> str:
    return _SPLIT.sub("-00001", file)


def _models(files: list[str]) -> list[str]:
    firsts = dict.fromkeys(_first_split(file) for file in files if file.lower().endswith(".gguf"))
    return [file for file in firsts if not _COMPANION.search(PurePosixPath(file).name)]


def _fetch(parts: re.Match[str], repository: Repository) -> Path:
    """The Hub's current file, or else the one that the name meant when it was downloaded."""
    try:
        with _asking_for(parts[0]):
            repository.check()
        splits = _splits(parts, repository.files)
        with _asking_for(parts[0]):
            return repository.download(list(map(glob.escape, splits))) / splits[0]
    except ValueError as error:
        is_ambiguous = len(_matches(parts, repository.files)) > 1
        for snapshot in repository.snapshots():
            # That only one of several files happens to be here is no reason to choose it.
            files = repository.files_once_listed(snapshot) or ([] if is_ambiguous else files_in(snapshot))
            with contextlib.suppress(ValueError):
                splits = _splits(parts, files)
                if all((snapshot / file).is_file() for file in splits):
                    return _instead(snapshot / splits[0], repository, error)
        raise


def _instead(path: Path, repository: Repository, error: Exception) -> Path:
    if repository.files:  # the Hub has answered, so the user expects what it has now
        cause = str(error).partition("\n")[0].removesuffix(" Choose one of:")
        warnings.warn(f"using {path}, which was downloaded before. {cause}", stacklevel=2)
    return path


def _matches(parts: re.Match[str], files: list[str]) -> list[str]:
    if parts["file"]:
        return [_first_split(file) for file in files if file == parts["file"]]
    if not parts["tag"]:
        return _models(files)
    # Whole, so that Q2_K is not Q2_K_L, and F16 is not BF16.
    tag = re.compile(rf"(?<![^-._/]){re.escape(parts['tag'])}(?![^-./])", re.IGNORECASE)
    return list(filter(tag.search, _models(files)))


def _splits(parts: re.Match[str], files: list[str]) -> list[str]:
    """All files of the one model that the name means, in order."""
    name, found, models = parts[0], _matches(parts, files), _models(files)
    choices = "".join(f"\n  {parts['repository']}/{file}" for file in found or models)
    if len(found) > 1:
        raise ValueError(f"{name} could mean {len(found)} files. Choose one of:{choices}")
    if not found:
        advice = f"such file. Choose one of:{choices}" if models else "GGUF model; qbench quantize makes one"
        raise NotFoundError(f"{name} is no file or folder here, and the repository has no {advice}")
    splits = sorted(file for file in files if _first_split(file) == found[0])
    if (split := _SPLIT.search(found[0])) and len(splits) != int(split["count"]):
        raise NotFoundError(f"{name} has only {len(splits)} of its {int(split['count'])} splits")
    return splits

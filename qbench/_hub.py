"""Names of models: paths on this machine, and repositories on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from qbench._errors import import_for_models

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.IGNORECASE)
_GGUF_NAME = re.compile(
    rf"(?P<repository>{REPOSITORY.pattern})(?::(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE
)
_SPLIT = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.IGNORECASE)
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
        with _asking_for(parts[0]):
            files = _files(parts["repository"])
        return _fetch(parts, files)
    if not (path := expanded(name)).exists():
        raise NotFoundError(f"there is no file {path}")
    return path


def fetch_if_gguf(name: str) -> str:
    """The path of a GGUF file from the Hub, and any other name, such as a checkpoint's, as it is."""
    if not (parts := _hub_name(name)):
        return name
    if parts["tag"] or parts["file"]:
        return str(gguf_path(name))
    try:
        with _asking_for(name):
            files = _files(name)
    except NotFoundError:  # the loader of checkpoints has its own cache and its own errors
        return name
    is_checkpoint = any(map(_CHECKPOINT.fullmatch, files)) or not _models(files)
    return name if is_checkpoint else str(_fetch(parts, files))


def gguf_behind(source: str) -> Path | None:
    """None for what can only be a checkpoint."""
    path = expanded(fetch_if_gguf(source))
    return path if path.is_file() or path.suffix.lower() == ".gguf" else None


def download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder in the Hub's cache that holds the files which match."""
    hub = import_for_models("huggingface_hub")
    with _asking_for(repository):
        return Path(hub.snapshot_download(repository, allow_patterns=patterns, revision=revision))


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


def _files(repository: str) -> list[str]:
    """Those on the Hub, or if it cannot be asked, those that were downloaded before."""
    hub = import_for_models("huggingface_hub")
    try:
        return sorted(hub.list_repo_files(repository))
    except Exception as error:
        try:
            folder = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
        except OSError:
            raise error from None
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _first_split(file: str) -> str:
    return _SPLIT.sub("-00001", file)


def _models(files: list[str]) -> list[str]:
    firsts = dict.fromkeys(_first_split(file) for file in files if file.lower().endswith(".gguf"))
    return [file for file in firsts if not _COMPANION.search(PurePosixPath(file).name)]


def _fetch(parts: re.Match[str], files: list[str]) -> Path:
    name, repository = parts[0], parts["repository"]
    found = models = _models(files)
    if parts["file"]:
        found = [_first_split(file) for file in files if file == parts["file"]]
    elif parts["tag"]:  # whole, so that Q2_K is not Q2_K_L, and F16 is not BF16
        tag = re.compile(rf"(?<![^-._/]){re.escape(parts['tag'])}(?![^-./])", re.IGNORECASE)
        found = list(filter(tag.search, models))
    choices = "".join(f"\n  {repository}/{file}" for file in found or models)
    if len(found) > 1:
        raise ValueError(f"{name} could mean {len(found)} files. Choose one of:{choices}")
    if not found:
        advice = f"such file. Choose one of:{choices}" if models else "GGUF model; qbench quantize makes one"
        raise NotFoundError(f"{name} is no file or folder here, and the repository has no {advice}")
    splits = [glob.escape(file) for file in files if _first_split(file) == found[0]]
    return download(repository, splits) / found[0]

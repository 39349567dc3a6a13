"""Errors and messages that name a user's mistake."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType


class BadIndexError(IndexError, ValueError):
    """An IndexError, so that iteration ends, and a ValueError like every other mistake."""


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Put the subject in front of a mistake's message."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{subject}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{subject}: {error}") from None


class MissingExtraError(ModuleNotFoundError, ValueError):
    """A package of the `models` extra is not installed."""


def import_for_models(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise MissingExtraError(
            f'models need {module}: run pip install ".[models]" in a clone of qbench', name=module
        ) from None


def listed_tensors(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(map(repr, names[:5]))}{more}"

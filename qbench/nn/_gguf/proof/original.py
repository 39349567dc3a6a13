"""The source of a conversion, as the proof asks about it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from qbench._errors import import_for_models
from qbench._families.read_back import MismatchError


class UncheckedError(Exception):
    """The source cannot answer. The message says why."""


class Original(Protocol):
    """Each method may raise UncheckedError."""

    has_tokenizer: bool
    is_embedder: bool  # whether it says how it pools

    def tokenizers(self) -> Iterator[Any]:
        """The tokenizer as it is loaded, and then any other reading of it that is as right."""

    def stated_ids(self) -> dict[str, int]:
        """The added tokens' ids in a checkpoint's files. transformers closes any gaps between them."""

    def model(self) -> Any:
        """A transformers model in float32, with eager attention, which the proof may change."""

    def config(self) -> Any:
        """That of the text model."""

    def generation_config(self) -> Any: ...

    def pooling(self) -> str:
        """In sentence-transformers' words."""

    def dense_steps(self) -> list[Any]:
        """The functions that follow the pooling."""

    def answers(self) -> list[int]:
        """The tokens for yes and no, of a language model that reranks."""


@contextlib.contextmanager
def asking(subject: str) -> Iterator[None]:
    """A failure of the source's own code is no fault of the file."""
    try:
        yield
    except (UncheckedError, MismatchError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UncheckedError(f"{subject} failed with {type(error).__name__}: {cause:.200}") from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bars and advice of loading, which are not about the conversion."""
    logging = import_for_models("transformers").utils.logging
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        undo.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_hidden))
        logging.set_verbosity(logging.CRITICAL)
        yield


def _hidden(bar: Any, args: Any, kwargs: Any) -> Any:
    return bar(*args, **kwargs | {"disable": True})

"""A model's `forward`, which takes the native step where that gives what transformers would."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from qbench.nn import _pickles
from qbench.nn._native import calls, kv_cache, lending
from qbench.nn._native.fingerprint import Fingerprint
from qbench.nn._native.step import Step, new_cache
from qbench_kernels.locks import lock_of

log = logging.getLogger("qbench.nn")

# The forward that a `generate` of this thread has found current, and its step.
_checked = contextvars.ContextVar[tuple[Any, Step | str] | None]("checked", default=None)

_WARNING = (
    "{} cannot take qbench's native step, since {}. It runs in transformers, which generates up to six times "
    "as slowly. If that is what you want, load it with fuse=False"
)
_LIBRARIES = ("qbench", "torch", "transformers", "peft")


def _callers_level() -> int:
    """The `stacklevel` of the first frame that is not a library's, for the function that calls this."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level


def _is_brought_up_to_date(fingerprint: Fingerprint, step: Step | str) -> bool:
    return fingerprint.still_holds() and (isinstance(step, str) or step.adapter.follow())


def forget_step(model: torch.nn.Module) -> None:
    """Let go of the weights that a step holds, without waiting for the next call."""
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), NativeForward):
            forward.captured = None


class Method:
    """Stands for a method of one model. transformers and torch read its signature, its name and its code."""

    model: Any
    name: ClassVar[str]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(getattr(type(self.model), self.name), self.model)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class NativeForward(Method):
    """`precision` decides the cache's type for a model that has no packed layer to ask."""

    name = "forward"

    def __init__(self, model: Any, precision: str) -> None:
        self.model, self._precision = model, precision
        self.captured: tuple[Fingerprint, Step | str] | None = None  # the step, or why there is none
        self._last_reason: str | None = None
        self._warned_of: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.call, ("NativeForward", self.model, self._precision)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            names = list(inspect.signature(self.__wrapped__).parameters) if len(args) > 1 else ["input_ids"]
            given = dict(zip(names, args, strict=False)) | kwargs
            if len(given) == len(args) + len(kwargs) and (step := self.step_for(given)):
                return self._run(step, given)
        return type(self.model).forward(self.model, *args, **kwargs)

    @contextlib.contextmanager
    def checked_once(self) -> Iterator[Step | str]:
        """Within this, calls of this thread do not look for a changed model."""
        token = _checked.set((self, step := self._current_step()))
        try:
            yield step
        finally:
            _checked.reset(token)

    def step_for(self, given: dict[str, Any], more: int = 0) -> Step | None:
        """None if this call has to run as transformers wrote it. The caller will append `more` tokens."""
        purpose = calls.other_purpose(self.model, given)
        found = purpose or calls.obstacle(self.model, given) or self._current_step()
        if isinstance(found, Step):
            found = calls.obstacle_for(found, given, more) or found
        reason = found if isinstance(found, str) else ""
        if reason and not purpose and reason not in self._warned_of:
            self._warned_of.add(reason)
            warnings.warn(_WARNING.format(type(self.model).__name__, reason), stacklevel=_callers_level())
        self._note(reason)
        return None if isinstance(found, str) else found

    def _note(self, reason: str) -> None:
        """Why this call runs in transformers; empty if it does not."""
        if reason != self._last_reason:
            self._last_reason = reason
            path = f"in transformers, since {reason}" if reason else "natively"
            log.info("%s runs %s", type(self.model).__name__, path)
        if reason and (captured := self.captured) and not (_checked.get() or captured[0].still_holds()):
            self.captured = None  # it would keep old weights alive

    def step_for_ids(self) -> Step | None:
        """For a caller who feeds the step itself."""
        return self.step_for({"input_ids": torch.zeros((1, 1), dtype=torch.long, device=self.model.device)})

    @property
    def ran_natively(self) -> bool:
        """In its last call."""
        return self._last_reason == ""

    def _current_step(self) -> Step | str:
        if (checked := _checked.get()) and checked[0] is self:
            return checked[1]
        with lock_of(self):
            if (captured := self.captured) is None or not _is_brought_up_to_date(*captured):
                self.captured = captured = None  # first, so that old weights go before new ones are repacked
                self.captured = captured = Fingerprint(self.model), self._step_or_reason()
            return captured[1]

    def _step_or_reason(self) -> Step | str:
        try:
            step = Step(self.model, self._precision)
        except ValueError as error:
            return str(error)
        return kv_cache.obstacle(step, new_cache(self.model)) or step

    def _setting(self, given: dict[str, Any], name: str) -> Any:
        return getattr(self.model.config, name) if given.get(name) is None else given[name]

    def _run(self, step: Step, given: dict[str, Any]) -> Any:
        model, cache = self.model, calls.cache_in(given)
        if cache is None and self._setting(given, "use_cache"):
            cache = new_cache(model)
        sequences, length = given["input_ids"].shape
        kept, vocabulary = min(given.get("logits_to_keep") or length, length), step.graph.vocabulary
        rows, feeds, is_real = calls.batch_of(step, cache, given, kept)
        logits = torch.empty((sequences, kept, vocabulary), dtype=torch.float32, device="cpu")
        is_wanted, whole = is_real[:, -kept:], logits.numpy()
        contexts, found = step.run(
            list(feeds.values()), whole.reshape(-1, vocabulary) if is_wanted.all() else None
        )
        if not is_wanted.all():
            whole[is_wanted], whole[~is_wanted] = found, 0
        if cache is not None:
            new = dict(enumerate(rows.contexts)) | dict(zip(feeds, contexts, strict=True))
            lending.advance(step, cache, rows, list(new.values()), is_real)
        kind, labels = step.output_class, given.get("labels")
        loss = None if labels is None else model.loss_function(logits, labels, vocabulary)
        result = kind(loss=loss, logits=logits.to(step.layout.dtype), **{calls.cache_field(kind): cache})
        return result if self._setting(given, "return_dict") else result.to_tuple()

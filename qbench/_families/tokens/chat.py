"""A chat template from a file is a stranger's program, so it runs in a process that can be stopped.

Jinja's sandbox keeps a template from the system, but not from a loop or a string without end. This file
talks to that process, which is `chat_worker.py`.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qbench._families.tokens.named_templates import check_is_no_name
from qbench_kernels.locks import once

SECONDS = 5  # for each call
TEMPLATE_CHARACTERS = 1 << 20


class Rendered(NamedTuple):
    text: str
    spans: list[list[int]]  # the start and end of each `{% generation %}` block


def render(
    template: str,
    conversations: Sequence[Sequence[Mapping[str, Any]]],
    variables: Mapping[str, Any],
    *,
    continued: bool | str = False,
) -> list[Rendered]:
    """With `continued`, each text stops at the end of the last message's content, or of the field named."""
    if len(template) > TEMPLATE_CHARACTERS:
        raise ValueError(f"the chat template is longer than the limit of {TEMPLATE_CHARACTERS:,} characters")
    check_is_no_name(template)
    variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    request = json.dumps([conversations, continued, variables], default=_as_json)
    answer = _worker(os.getpid()).ask(template, request)
    if "error" not in answer:
        return [Rendered(*result) for result in answer["results"]]
    if answer["from_jinja"]:  # as a template raises it to refuse a conversation
        import jinja2

        raise jinja2.TemplateError(answer["error"])
    raise (TypeError if answer["is_type_error"] else ValueError)(answer["error"])


def bounded(apply_chat_template: Any, schema_of: Callable[[Any], Any]) -> Callable[..., Any]:
    """transformers' method, with `render` as its renderer. It has no hook for that, so this is a copy.

    `schema_of` describes a tool that is given as a function.
    """

    def renderer(
        *,
        chat_template: str,
        conversations: Any,
        tools: Any,
        documents: Any,
        continue_final_message: bool | str,
        return_assistant_tokens_mask: bool,
        **variables: Any,
    ) -> tuple[list[str], list[Any]]:
        tools = tools and [schema_of(tool) if callable(tool) else tool for tool in tools]
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise ValueError("each tool must be a JSON schema, or a function with type hints and a docstring")
        if not all(isinstance(document, Mapping) for document in documents or ()):
            raise TypeError("each document must be a dict, with a title and a text")
        variables |= {"tools": tools, "documents": documents}
        results = render(chat_template, conversations, variables, continued=continue_final_message)
        return [each.text for each in results], [each.spans for each in results]

    scope = apply_chat_template.__globals__ | {"render_jinja_template": renderer}
    copy = types.FunctionType(apply_chat_template.__code__, scope, None, apply_chat_template.__defaults__)
    return functools.update_wrapper(copy, apply_chat_template)


def _as_json(value: Any) -> Any:
    """An image or the like becomes its type's name: a template only asks whether it is there."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.item() if getattr(value, "shape", None) == () else f"<{type(value).__name__}>"


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        self._template: str | None = None  # the one that the process has

    def ask(self, template: str, request: str) -> dict[str, Any]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                if template != self._template:
                    self._process.stdin.write(f"{json.dumps(template)}\n")
                    self._template = template
                self._process.stdin.write(f"{request}\n")
                self._process.stdin.flush()
                if line := self._process.stdout.readline():
                    return json.loads(line)
                raise ValueError(f"the chat template did not finish within the limit of {SECONDS} seconds")
            except BaseException:  # after Ctrl-C too, or the next request would get this one's answer
                self.stop()
                raise

    def _start(self) -> None:
        self._template = None
        self._process = subprocess.Popen(
            # It is given our path, so it can skip `site`, which takes a third of its time to start.
            [sys.executable, "-P", "-S", Path(__file__).with_name("chat_worker.py"), str(SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            text=True,
            start_new_session=True,  # or Ctrl-C in a terminal would end it too
        )
        if not self._process.stdout.readline():
            self.stop()
            raise OSError(f"cannot start {sys.executable} with jinja2, to run the chat template")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


@once
def _worker(pid: int) -> _Worker:
    """One for each process, since a forked child must not share its parent's pipes."""
    worker = _Worker()
    atexit.register(lambda: worker.stop() if os.getpid() == pid else None)
    return worker

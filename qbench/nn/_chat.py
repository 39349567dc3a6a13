"""A chat template from a file is a stranger's program, so it runs in a process that can be stopped.

Jinja's sandbox keeps a template from the system, but not from a loop or a string without end. Run as a
script, this file is that process: it reads a request on each line, and answers it on one.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import json
import os
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

SECONDS = 5  # for each call
MEMORY_BYTES = 1 << 30  # where the system can limit it
TEMPLATE_CHARACTERS = 1 << 20
# The output may be this much longer than `_GROWTH` times the messages, tools and documents.
ADDED_CHARACTERS, _GROWTH = 1 << 20, 8


def bounded(apply_chat_template: Any) -> Callable[..., Any]:
    """transformers' method, with `render` as its renderer. It has no hook for that, so this is a copy."""
    scope = apply_chat_template.__globals__ | {"render_jinja_template": render}
    copy = types.FunctionType(apply_chat_template.__code__, scope, None, apply_chat_template.__defaults__)
    return functools.update_wrapper(copy, apply_chat_template)


def render(*, chat_template: str, tools: Any = None, **inputs: Any) -> Any:
    """As transformers' `render_jinja_template`."""
    from transformers.utils import get_json_schema

    if len(chat_template) > TEMPLATE_CHARACTERS:
        raise ValueError(f"the chat template is longer than the limit of {TEMPLATE_CHARACTERS:,} characters")
    inputs["tools"] = tools and [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    answer = _worker(os.getpid()).ask(json.dumps([chat_template, inputs], default=_as_json))
    if "error" not in answer:
        return answer["result"]
    if answer["from_jinja"]:  # as a template raises it to refuse a conversation
        import jinja2

        raise jinja2.TemplateError(answer["error"])
    raise (TypeError if answer["is_type_error"] else ValueError)(answer["error"])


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

    def ask(self, request: str) -> dict[str, Any]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                self._process.stdin.write(f"{request}\n")
                self._process.stdin.flush()
                if line := self._process.stdout.readline():
                    return json.loads(line)
                raise ValueError(f"the chat template did not finish within the limit of {SECONDS} seconds")
            except BaseException:  # after Ctrl-C too, or the next request would get this one's answer
                self.stop()
                raise

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            text=True,
        )
        if not self._process.stdout.readline():
            self.stop()
            raise OSError(f"cannot start {sys.executable} with transformers, to run the chat template")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


@functools.cache
def _worker(pid: int) -> _Worker:
    """One for each process, since a forked child must not share its parent's pipes."""
    worker = _Worker()
    atexit.register(lambda: worker.stop() if os.getpid() == pid else None)
    return worker


def _serve(seconds: float) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would take seconds to import it
    import jinja2
    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    with contextlib.suppress(AttributeError, ValueError, psutil.Error):
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        psutil.Process().rlimit(psutil.RLIMIT_AS, (limit, limit))
    print("ready", flush=True)
    for line in sys.stdin:
        # A watchdog in C, which ends this process even in the middle of one long operation.
        faulthandler.dump_traceback_later(seconds, exit=True)
        template, inputs = json.loads(line)
        try:
            answer: dict[str, Any] = {"result": render_jinja_template(chat_template=template, **inputs)}
            most = _GROWTH * len(line) + ADDED_CHARACTERS * len(inputs["conversations"])
            if sum(map(len, answer["result"][0])) > most:
                raise ValueError(f"the chat template's output is past the limit of {most:,} characters")
        except Exception as error:
            message = str(error)[:1000] or f"the chat template failed with a {type(error).__name__}"
            answer = {
                "error": message,
                "from_jinja": isinstance(error, jinja2.TemplateError),
                "is_type_error": isinstance(error, TypeError),
            }
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))

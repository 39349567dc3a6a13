"""The process that runs chat templates: it reads a request on each line, and answers it on one.

A line that holds only a text sets the template for the requests that follow.

It is run as a script and imports only jinja2, so that it starts quickly. Templates are written for
transformers, so they find the same tags, filters and variables here.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import signal
import sys
import types
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser
from jinja2.utils import Namespace

MEMORY_BYTES = 1 << 30  # where the system can limit it
# The output may be this much longer than `_GROWTH` times the messages, tools and documents.
ADDED_CHARACTERS, _GROWTH = 1 << 20, 8

_REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's names for one thing
_CUT = "CONTINUE_FINAL_MESSAGE_TAG"  # marks where an unfinished message ends in the output

Message = dict[str, Any]


class _Generation(ext.Extension):
    """`{% generation %}` encloses the assistant's words. This notes where they lie in the output."""

    tags = {"generation"}  # noqa: RUF012

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.position = 0
        self.spans: list[tuple[int, int]] = []

    def parse(self, parser: Parser) -> nodes.Node:
        tag = parser.stream.expect("name:generation")
        inside = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_note"), [], [], inside, lineno=tag.lineno)

    def _note(self, caller: Callable[[], str]) -> str:
        text = caller()
        self.spans.append((self.position, self.position + len(text)))
        return text


class _Namespace(Namespace):
    """Jinja's own takes any name, so a template could give it hooks that Python calls."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a name in a namespace cannot start with an underscore: {name!r}")
        super().__setitem__(name, value)


class _DictMaker(types.SimpleNamespace):
    """Stands for `dict`, whose unbound methods would let a template change its inputs."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(32)
def _compiled(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        extensions=[ext.LoopControlExtension, _Generation], trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_DictMaker(fromkeys=dict.fromkeys),
        namespace=_Namespace,
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment.from_string(source)


def _share_reasoning(message: Message) -> Message:
    """Under both names that templates read."""
    given = [message[name] for name in _REASONING if message.get(name) is not None]
    return {"thinking": given[0]} | message | {"reasoning_content": given[0]} if given else message


def _mark_end(message: Message, field: str, source: str) -> str:
    """Put the mark after the text to continue, and return that text."""
    if (value := message.get(field)) is None:
        raise ValueError(f"continue_final_message is set, but the final message has no {field!r}")
    fields = [name for name in _REASONING if message.get(name) == value] if field in _REASONING else [field]
    if not any(name in source for name in fields):
        raise ValueError(f"continue_final_message is set, but the chat template does not read {field!r}")
    if isinstance(value, list):
        if not (blocks := [block for block in value if "text" in block]):
            raise ValueError("continue_final_message is set, but the final message has no text")
        message, fields, value = blocks[-1], ["text"], blocks[-1]["text"]
    message.update(dict.fromkeys(fields, value + f"{_CUT} "))
    return value


def _cut_at_mark(output: str, unfinished: str) -> str:
    before, mark, after = output.rpartition(_CUT)
    if not mark or unfinished.strip() not in output:
        raise ValueError("continue_final_message is set, but the chat template leaves out that message")
    # A template that trims the blank after the mark would have trimmed the message's own.
    return before if after.startswith(" ") else before.rstrip()


def _render(
    source: str, messages: list[Message], continued: bool | str, variables: dict[str, Any]
) -> tuple[str, list[tuple[int, int]]]:
    template, messages = _compiled(source), list(map(_share_reasoning, messages))
    if continued:
        if not messages:
            raise ValueError("continue_final_message is set, but the conversation is empty")
        unfinished = _mark_end(messages[-1], continued if isinstance(continued, str) else "content", source)
    generation: Any = template.environment.extensions[_Generation.identifier]
    generation.position, generation.spans, pieces = 0, [], []
    for piece in template.generate(messages=messages, **variables):
        pieces.append(piece)
        generation.position += len(piece)
    output = "".join(pieces)
    return _cut_at_mark(output, unfinished) if continued else output, generation.spans


def _answer(source: str, request: str) -> dict[str, Any]:
    try:
        conversations, continued, variables = json.loads(request)
        results = [_render(source, messages, continued, variables) for messages in conversations]
        most = _GROWTH * len(request) + ADDED_CHARACTERS * len(conversations)
        if sum(len(text) for text, _ in results) > most:
            raise ValueError(f"the chat template's output is past the limit of {most:,} characters")
    except Exception as error:
        return {
            "error": str(error)[:1000] or f"the chat template failed with a {type(error).__name__}",
            "from_jinja": isinstance(error, jinja2.TemplateError),
            "is_type_error": isinstance(error, TypeError),
        }
    return {"results": results}


def _serve(seconds: float) -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    source = ""
    for request in sys.stdin:
        if request.startswith('"'):
            source = json.loads(request)
            continue
        with _ending_after(seconds):
            answer = _answer(source, request)
        print(json.dumps(answer), flush=True)


@contextlib.contextmanager
def _ending_after(seconds: float) -> Iterator[None]:
    """Either way ends this process even in the middle of one long operation."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:  # the other way starts a thread, which takes longer than most templates
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # a parent may have ignored it, or blocked it
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))

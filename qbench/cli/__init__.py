"""The command line: one thin file per command, which imports only as it runs.

A file lists its commands in `COMMANDS`, and names their heading in the help as `GROUP`.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import pkgutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, NoReturn

import typer

from qbench._terminal import without_controls
from qbench.cli.parsing import Command, Group

_app = typer.Typer(
    cls=Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _found in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_found.name}")
    for _command in getattr(_module, "COMMANDS", ()):
        _heading = getattr(_module, "GROUP", "Other commands")
        _app.command(_command.__name__.rstrip("_"), cls=Command, rich_help_panel=_heading)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print("qbench", importlib.metadata.version("qbench"))
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast matmul by GGML-quantized weights, and the workbench that measures it."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 2 after a user's mistake, and with 1 after any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that a name outside the locale does not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _signals_as_ctrl_c(), warnings.catch_warnings():
            warnings.showwarning = _warn
            _app(arguments, prog_name="qbench")
    except ValueError as error:
        _fail(str(error), 2)
    except MemoryError as error:
        _fail(f"out of memory. {error}", 1)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, from a GPU; importing it takes seconds
            raise
        _fail(str(error), 1)
    except OSError as error:
        _fail(str(error), 1)


@contextlib.contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """`kill` and a closed terminal unwind a command as Ctrl-C does, and it exits with their own status."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]  # not under nohup
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in fatal:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            sys.exit(128 + received[0])


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {without_controls(str(message))}", file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {without_controls(message)}", file=sys.stderr)
    sys.exit(status)

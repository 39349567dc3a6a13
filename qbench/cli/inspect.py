"""`qbench inspect`."""

from __future__ import annotations

import json
import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qbench import _terminal
from qbench.cli import output

if TYPE_CHECKING:
    from qbench.gguf._header import TensorInfo

_SHOWN_ITEMS, _SHOWN_CHARACTERS = 6, 72


def inspect(
    file: Annotated[str, typer.Argument(help="A GGUF file or any of its splits, by path or Hub name.")],
    full: Annotated[bool, typer.Option("--full", help="Show long texts and arrays whole.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """List a GGUF file's metadata and tensors."""
    from qbench._hub import gguf_path
    from qbench.gguf import open_gguf

    with open_gguf(gguf_path(file)) as opened:
        metadata, tensors, version = opened.metadata, list(opened.tensors.infos.values()), opened._version
    if as_json:
        print(json.dumps(_document(version, metadata, tensors)))
        return
    print(f"{printable(file)}: GGUF version {version}, {len(metadata)} keys, {len(tensors)} tensors\n")
    rows = [(printable(key), _type_text(value), _value_text(value, full)) for key, value in metadata.items()]
    print(output.columns([("key", "type", "value"), *rows]))
    if tensors:
        listed = [(printable(t.name), _type_name(t), shape_text(t.shape), _size([t])) for t in tensors]
        print("", output.table(("tensor", "type", "shape", "size"), listed), "", _totals(tensors), sep="\n")


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, and for what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return _terminal.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def size_text(size: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{output.figure(size / unit)} {name}"
    return f"{size} B"


def _type_name(tensor: TensorInfo) -> str:
    return tensor.type.name if tensor.type else f"unknown ({tensor.type_id})"


def _size(tensors: list[TensorInfo]) -> str:
    return size_text(sum(t.nbytes for t in tensors)) if all(t.type for t in tensors) else "?"


def _totals(tensors: list[TensorInfo]) -> str:
    groups: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        groups.setdefault(_type_name(tensor), []).append(tensor)
    rows = []
    for name, group in [*sorted(groups.items()), ("all", tensors)]:
        weights, size = sum(math.prod(t.shape) for t in group), _size(group)
        bits = f"{8 * sum(t.nbytes for t in group) / weights:.2f}" if weights and size != "?" else "?"
        rows.append((name, str(len(group)), f"{weights:,}", size, bits))
    return output.table(("type", "tensors", "weights", "size", "bits/weight"), rows)


def _is_array(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _type_text(value: Any) -> str:
    from qbench.gguf._spec import EmptyArrayOfArrays

    if isinstance(value, list):
        nested = isinstance(value, EmptyArrayOfArrays) or (value and _is_array(value[0]))
        return f"{'array' if nested else 'str'}[{len(value)}]"
    return f"{value.dtype}[{len(value)}]" if _is_array(value) else type(value).__name__


def _value_text(value: Any, full: bool) -> str:
    if _is_array(value):
        shown = [_value_text(item, full) for item in (value if full else value[:_SHOWN_ITEMS])]
        return f"[{', '.join(shown + ['...'] * (len(shown) < len(value)))}]"
    if not isinstance(value, str):
        return str(value)
    cut = not full and len(value) > _SHOWN_CHARACTERS
    return printable(repr(value[:_SHOWN_CHARACTERS]) + "..." if cut else repr(value))


def _document(version: int, metadata: dict[str, Any], tensors: list[TensorInfo]) -> dict[str, Any]:
    return {
        "version": 1,
        "gguf_version": version,
        "metadata": {key: {"type": _type_text(one), "value": _plain(one)} for key, one in metadata.items()},
        "tensors": {
            t.name: {"type": _type_name(t), "shape": t.shape, "bytes": t.nbytes if t.type else None}
            for t in tensors
        },
    }


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN


COMMANDS = (inspect,)
GROUP = "Models"

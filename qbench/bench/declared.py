"""Benchmarks without code: an operator's name and the shapes of its operands, in Python or in TOML."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qbench._backends import checked_name
from qbench._errors import blaming
from qbench.bench import grid
from qbench.bench import inputs as random_inputs
from qbench.bench.definition import Benchmark, Case, benchmark
from qbench.bench.suggest import unknown
from qbench.formats import FORMATS

FILE_VERSION = 1
# Where a name without a library is looked up, in this order.
_BARE = ("torch.nn.functional", "torch", "torch.linalg", "torch.special", "torch.fft", "qbench")
_NUMPY = ("numpy", "numpy.linalg", "numpy.fft", "scipy.special", "scipy.linalg", "scipy.fft", "scipy.signal")
_FIELDS = ("operator", "inputs", "dtype", "outputs", "arguments", "device", "name", "tags", "backward")
_INPUT_FIELDS = ("shape", "dtype", "low", "high", "requires_grad", "value", "list")

Maker = Callable[[bool], Any]  # makes an input: for NumPy, or else for torch


def operator(
    operator: str | Sequence[str],
    inputs: Sequence[Any],
    *,
    dtype: Any = "float32",
    outputs: Sequence[Sequence[int]] | None = None,
    arguments: Mapping[str, Any] | None = None,
    device: str | Sequence[str] = "cpu",
    name: str | None = None,
    tags: grid.Tags = (),
    backward: bool = False,
) -> Benchmark:
    """Define a benchmark of an operator by its name, or of several that are to give the same result.

    An input is a shape, or a dict: of `shape` and any of `dtype`, `low`, `high` and `requires_grad`; of a
    plain `value`; or of a `list` of inputs. `arguments` go by keyword. `outputs` are the shapes to expect.
    """
    with blaming("operator"):
        functions = {each: _resolve(each) for each in _strings(operator, "a name or a list of names")}
    with blaming("dtype"):
        dtype = _dtype_name(dtype)
    made = _inputs(inputs, dtype, "inputs")
    with blaming("outputs"):
        expected = None if outputs is None else [_shape(shape) for shape in _list(outputs, "shapes")]
    with blaming("arguments"):
        keywords = dict(sorted(_expect({} if arguments is None else arguments, Mapping, "a table").items()))
    with blaming("device"):
        devices = [check_device(each) for each in _strings(device, "a device or a list of devices")]
    with blaming("tags"):
        tags = _strings(tags, "a list of strings") if tags else ()
    with blaming("backward"):
        _expect(backward, bool, "true or false")
    with blaming("name"):
        title = re.split(r"\.|::", next(iter(functions)))[-1] if name is None else _expect(name, str, "text")

    def cases(**_: Any) -> Any:
        # Made once for each library, and from the same seeds, so that all get the same values.
        @functools.cache
        def operands(for_numpy: bool) -> list[Any]:
            with random_inputs.restarted():
                return [make(for_numpy) for _, make in made]

        def case(name: str) -> Case:
            for_numpy, passed = name.rpartition(".")[0] in _NUMPY, dict(keywords)
            if not for_numpy and isinstance(passed.get("dtype"), str):  # TOML can only name a dtype
                passed["dtype"] = random_inputs.torch_dtype(passed["dtype"])
            call = functools.partial(functions[name], *operands(for_numpy), **passed)
            return Case(call, output=functools.partial(_checked_outputs, expected))

        found = {each: case(each) for each in functions}
        return found if len(found) > 1 else found.popitem()[1]

    described = {"in": "-".join(text for text, _ in made)} if made else {}
    described |= {key: value for key, value in keywords.items() if key not in ("in", "device")}
    rows = [described | {"device": each} for each in devices]
    defined: Benchmark = benchmark(rows, name=title, tags=tags, backward=backward)(cases)
    defined.is_declared = True
    return defined


def load_toml(path: Path) -> list[Benchmark]:
    try:
        document = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
        _check_keys(document, ("version", "benchmark"))
        version = document.get("version", FILE_VERSION)
        if version != FILE_VERSION:
            raise ValueError(f"version: this qbench reads version {FILE_VERSION}, not {version!r}")
        tables = document.get("benchmark", [])
        with blaming("benchmark"):
            tables = [tables] if isinstance(tables, dict) else _list(tables, "tables")
        return [_from_table(table, number) for number, table in enumerate(tables, 1)]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: TOML must be saved as UTF-8, and this file is not") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def check_device(device: str) -> str:
    return checked_name(device.lower())


def _from_table(table: Any, number: int) -> Benchmark:
    with blaming(f"benchmark {number}"):
        _check_keys(_expect(table, dict, "a table"), _FIELDS)
        for required in _FIELDS[:2]:
            if required not in table:
                raise ValueError(f"the field {required} is missing")
        return operator(**table)


def _inputs(listed: Any, dtype: str, where: str) -> list[tuple[str, Maker]]:
    """For each, its part of the case's name and a function that makes it."""
    with blaming(where):
        listed = _list(listed, "shapes or tables")
    found = []
    for index, spec in enumerate(listed):
        with blaming(f"{where}[{index}]"):
            found.append(_input(spec if isinstance(spec, Mapping) else {"shape": spec}, dtype))
    return found


def _input(spec: Mapping[str, Any], dtype: str) -> tuple[str, Maker]:
    _check_keys(spec, _INPUT_FIELDS)
    if sum(key in spec for key in ("shape", "value", "list")) != 1:
        raise ValueError("an input has exactly one of shape, value and list")
    if "value" in spec:
        return grid.spell(spec["value"]), lambda _: spec["value"]
    with blaming("dtype"):
        dtype = _dtype_name(spec.get("dtype", dtype))
    if "list" in spec:
        items = _inputs(spec["list"], dtype, "list")
        return "+".join(text for text, _ in items), lambda for_numpy: [make(for_numpy) for _, make in items]
    shape, options = _shape(spec["shape"]), {}
    for key in sorted({"low", "high"} & spec.keys()):
        with blaming(key):
            options[key] = _expect(spec[key], int | float, "a number")

    if "requires_grad" in spec:
        with blaming("requires_grad"):
            options["requires_grad"] = _expect(spec["requires_grad"], bool, "true or false")

    def make(for_numpy: bool) -> Any:
        return random_inputs.random(
            shape, random_inputs.numpy_dtype(dtype) if for_numpy else dtype, **options
        )

    return grid.spell(shape) + ("" if dtype == "float32" else f":{dtype}"), make


def _resolve(name: str) -> Callable[..., Any]:
    if "::" in name or name.startswith("torch.ops."):
        return _torch_op(name)
    library, _, function = name.rpartition(".")
    searched = [library] if library in (*_BARE, *_NUMPY) else [] if library else _BARE
    for module in map(importlib.import_module, searched):
        if not function.startswith("_") and callable(found := getattr(module, function, None)):
            return found
    known = [
        f"{module}.{each}" if library else each
        for module in searched or (*_BARE, *_NUMPY[:4])
        for each, value in vars(importlib.import_module(module)).items()
        if not each.startswith("_") and callable(value) and not isinstance(value, type)
    ]
    raise ValueError(unknown("operator", name, known))


def _torch_op(name: str) -> Callable[..., Any]:
    import torch

    from qbench._torch import private

    path = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    with contextlib.suppress(AttributeError, RuntimeError):
        if callable(found := functools.reduce(getattr, path, torch.ops)):
            return found
    raise ValueError(unknown("operator", name, private.operator_names()))


def _checked_outputs(expected: list[tuple[int, ...]] | None, result: Any) -> Any:
    parts = result if isinstance(result, tuple | list) else [result]
    shapes = [tuple(getattr(part, "shape", ())) for part in parts]
    if expected is not None and shapes != expected:
        raise ValueError(f"the outputs have the shapes {shapes}, but {expected} were declared")
    return result


def _dtype_name(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype).lower()
    return name if name in FORMATS else grid.spell(random_inputs.torch_dtype(name))


def _shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"a shape is a list of sizes, such as [8, 64], not {shape!r:.60}")
    return tuple(shape)


def _strings(value: Any, wanted: str) -> list[str]:
    items = list(value) if isinstance(value, list | tuple) and value else [value]
    return [_expect(item, str, wanted) for item in items]


def _list(value: Any, items: str) -> list[Any]:
    return list(_expect(value, list | tuple, f"a list of {items}"))


def _expect(value: Any, kind: Any, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"must be {wanted}, not {value!r:.60}")
    return value


def _check_keys(table: Mapping[str, Any], allowed: Collection[str]) -> None:
    for key in table:
        if key not in allowed:
            raise ValueError(unknown("field", key, allowed))

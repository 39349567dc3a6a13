"""Finding benchmarks in files and suites, and choosing among their cases."""

from __future__ import annotations

import dataclasses
import fnmatch
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from qbench.bench import declared, definition, grid
from qbench.bench.definition import Benchmark, Instance
from qbench.bench.failures import explain
from qbench.bench.suggest import unknown
from qbench.formats import FORMATS


def load(source: str, suites: Callable[[], Mapping[str, Sequence[Benchmark]]] = dict) -> list[Benchmark]:
    """The benchmarks of a Python file, a TOML file, or one of the `suites`."""
    path = Path(source)
    if path.suffix.lower() not in (".py", ".toml"):
        built_in = suites()
        if source.lower() in built_in:
            return list(built_in[source.lower()])
        if os.path.exists(source):  # noqa: PTH110  (Path.exists raises on a name that is too long)
            raise ValueError(f"{source} is neither a .py nor a .toml file")
        raise ValueError(unknown("suite", source, built_in))
    if not path.is_file():
        raise ValueError(f"there is no file {source}")
    found = declared.load_toml(path) if path.suffix.lower() == ".toml" else _load_python(path)
    if not found:
        raise ValueError(f"{source} defines no benchmark")
    return found


def _load_python(path: Path) -> list[Benchmark]:
    with definition.collecting() as found:
        module = execute(path)
    imported = [each for each in vars(module).values() if isinstance(each, Benchmark)]
    return list({id(each): each for each in [*found, *imported]}.values())


def execute(path: Path) -> ModuleType:
    """A user's Python file, as a module."""
    # Caches such as Numba's record the module's name. But the file may be called as another module is.
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    other = importlib.util.find_spec(path.stem) if is_free else None
    is_free = is_free and (not other or Path(other.origin or "").resolve() == path.resolve())
    name = path.stem if is_free else f"_qbench_file_{len(sys.modules)}"
    spec = importlib.util.spec_from_loader(name, loader=None, origin=str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # type: ignore[arg-type]
    module.__file__ = str(path.resolve())
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path}: {explain(error)}") from None
    return module


def with_parameters(benchmarks: Sequence[Benchmark], changes: Mapping[str, Sequence[str]]) -> list[Benchmark]:
    """The benchmarks with parameters set to other values, which are spelt as in a case's name."""
    known = {key for each in benchmarks for config in each.configs for key in config.parameters}
    for key in changes.keys() - known:
        raise ValueError(unknown("parameter", key, sorted(known)))

    def changed(benchmark: Benchmark) -> Benchmark:
        listed = list(benchmark.configs)
        for key, texts in changes.items():
            present = [config.parameters[key] for config in listed if key in config.parameters]
            if present and benchmark.is_declared and key != "device":
                raise ValueError(f"{benchmark.name} is declared without code, so only its device can be set")
            values = [_parse(key, text, present) for text in texts] if present else [None]
            listed = [
                grid.Config({**c.parameters, key: value}, c.tags) if key in c.parameters else c
                for c in listed
                for value in values
            ]
        return dataclasses.replace(benchmark, configs=definition.merged(benchmark.name, listed))

    return list(map(changed, benchmarks))


def _parse(key: str, text: str, present: Sequence[Any]) -> Any:
    for value in present:
        if grid.spell(value) == text:
            return value
    like = present[0]
    try:
        if key == "device":
            return declared.check_device(text)
        if key == "format" and text in FORMATS and isinstance(like, str) and like.islower():
            return text.lower()
        if isinstance(like, bool):
            return {"0": False, "false": False, "1": True, "true": True}[text.lower()]
        if isinstance(like, tuple | list) and all(type(size) is int for size in like):
            return type(like)(int(size) for size in re.split("[xX×]", text))
        if type(like) in (int, float, str):
            return type(like)(text)
    except (ValueError, KeyError):
        pass
    raise ValueError(f"cannot set {key} to {text!r}: its values look like {grid.spell(like)}")


def select(
    benchmarks: Iterable[Benchmark],
    *,
    names: Sequence[str] = (),
    tags: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> list[Instance]:
    """The cases that match any of the names, any of the tags, and any of the devices."""
    every: dict[str, Instance] = {}
    for instance in (instance for benchmark in benchmarks for instance in benchmark.instances()):
        if every.setdefault(instance.name, instance).benchmark is not instance.benchmark:
            raise ValueError(f"two benchmarks have a case named {instance.name}; give one another name")
    filters = (
        ("name", names, lambda each: [each.benchmark.name, each.name, each.short_name]),
        ("tag", tags, lambda each: each.config.tags),
        ("device", devices, lambda each: [each.device.partition(":")[0], each.device]),
    )
    chosen = set(every)
    for kind, wanted, labels_of in filters:
        labels = {name: labels_of(instance) for name, instance in every.items()}
        if wanted:
            chosen &= set().union(*(_matching(kind, text, labels) for text in wanted))
    if not chosen:
        raise ValueError("each filter matches some case, but no case matches them all")
    return [instance for name, instance in every.items() if name in chosen]


def _matching(kind: str, text: str, labels: Mapping[str, Sequence[str]]) -> set[str]:
    """A whole label wins over a pattern, and for names a pattern over a part: add need not mean addmm."""
    wanted = text.lower()
    tests = [wanted.__eq__, lambda label: fnmatch.fnmatchcase(label, wanted)]
    if kind == "name":
        tests.append(lambda label: wanted in label)
    for test in tests:
        if found := {name for name, own in labels.items() if any(test(label.lower()) for label in own)}:
            return found
    raise ValueError(unknown(kind, text, dict.fromkeys(label for own in labels.values() for label in own)))

"""What a benchmark is. Nothing here runs one, so defining and listing allocate nothing."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from qbench.bench import grid


class Skip(Exception):
    """Raised by a benchmark's function, or given in place of an implementation: it cannot run here."""


@dataclass(frozen=True)
class Case:
    """One implementation, ready to run. Only `execute` and `sync` are timed.

    `prepare` runs before every call, and `execute` then takes its result. `sync` runs after every call,
    and on CUDA defaults to waiting for the device. `output` turns `execute`'s result into what is
    checked against the first implementation's, within an NMSE of `tolerance` (by default, the dtype's).
    `operations` and `nbytes` are the work in one call, and `work` has further amounts, such as "tokens".
    `counters` are stored with the result.
    """

    execute: Callable[..., Any]
    _: KW_ONLY
    prepare: Callable[[], Any] | None = None
    sync: Callable[[], object] | None = None
    output: Callable[[Any], Any] | None = None
    tolerance: float | None = None
    operations: float = 0
    nbytes: float = 0
    work: Mapping[str, float] = field(default_factory=dict)
    counters: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for step in ("execute", "prepare", "sync", "output"):
            function = getattr(self, step)
            if not callable(function) and (function is not None or step == "execute"):
                raise TypeError(
                    f"{step} must be a function, such as lambda: a + b, not a {type(function).__name__}"
                )
        for name in ("operations", "nbytes", "tolerance"):
            amount = getattr(self, name) or 0
            if not amount >= 0 or (amount == math.inf and name != "tolerance"):
                raise ValueError(f"{name} must be a finite number that is not negative, unlike {amount}")


@dataclass(eq=False)
class Benchmark:
    name: str
    function: Callable[..., Any]
    configs: tuple[grid.Config, ...]
    backward: bool = False
    samples: int | None = None
    is_declared: bool = False  # its parameters only describe it

    def __call__(self, *arguments: Any, **parameters: Any) -> Any:
        return self.function(*arguments, **parameters)

    def instances(self) -> list[Instance]:
        passes = (False, True) if self.backward else (False,)
        return [Instance(self, config, backward) for config in self.configs for backward in passes]


@dataclass(frozen=True)
class Instance:
    """A benchmark in one configuration, forward or backward."""

    benchmark: Benchmark
    config: grid.Config
    backward: bool = False

    @property
    def name(self) -> str:
        return grid.long_name(self.benchmark.name, self.config.parameters) + "_backward" * self.backward

    @property
    def short_name(self) -> str:
        return grid.short_name(self.benchmark.name, self.config.parameters) + "_backward" * self.backward

    @property
    def device(self) -> str:
        return str(self.config.parameters.get("device", "cpu"))


_collectors: list[list[Benchmark]] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[Benchmark]]:
    """The benchmarks that are defined meanwhile, whether or not a variable keeps them."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def benchmark(
    configurations: Iterable[grid.Config | Mapping[str, Any]] | Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    tags: grid.Tags = (),
    backward: bool = False,
    samples: int | None = None,
) -> Any:
    """Decorate a function that takes a configuration's parameters, makes inputs, and returns what to time.

    That is a function without arguments or a `Case`, or a dict of those by the implementation's name.
    With `backward`, the gradient of each is timed too, as a case of its own.
    """
    if callable(configurations):
        return benchmark(name=name, tags=tags, backward=backward, samples=samples)(configurations)
    if samples is not None and samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    rows: Iterable[Any] = [{}] if configurations is None else configurations
    listed = [row if isinstance(row, grid.Config) else grid.configs(row)[0] for row in rows]
    shared = grid.tag_names(tags)

    def define(function: Callable[..., Any]) -> Benchmark:
        title = name or function.__name__
        tagged = merged(title, [grid.Config(each.parameters, each.tags + shared) for each in listed])
        _check_parameters(title, function, tagged)
        defined = Benchmark(title, function, tagged, backward, samples)
        if _collectors:
            _collectors[-1].append(defined)
        return defined

    return define


def merged(title: str, listed: Iterable[grid.Config]) -> tuple[grid.Config, ...]:
    """Each configuration once, with all the tags that it was listed under."""
    by_name: dict[str, grid.Config] = {}
    for config in listed:
        name = grid.long_name(title, config.parameters)
        first = by_name.get(name, config)
        if first is not config and first.parameters != config.parameters:
            raise ValueError(f"two different configurations are both named {name}")
        by_name[name] = grid.Config(config.parameters, tuple(dict.fromkeys(first.tags + config.tags)))
    return tuple(by_name.values())


def _check_parameters(title: str, function: Callable[..., Any], listed: tuple[grid.Config, ...]) -> None:
    if not listed:
        raise ValueError(f"the benchmark {title} has no configurations")
    signature = inspect.signature(function)
    for keys in {tuple(config.parameters) for config in listed}:
        try:
            signature.bind(**dict.fromkeys(keys))
        except TypeError as error:
            raise TypeError(f"{title} cannot take the parameters ({', '.join(keys)}): {error}") from None

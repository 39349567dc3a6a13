"""Which rows of a Google Benchmark file belong to one benchmark, in each version of that format.

Before 1.5 a row has only its `name`, to which an aggregate adds `_mean` and so on. 1.5.0 added `run_name`,
`aggregate_name` and `repetition_index`, and 1.5.4 the indexes that tell benchmarks of one name apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qbench.bench.fields import Fields

_FITS = ("BigO", "RMS")  # of a family's complexity: they hold no time


@dataclass
class Rows:
    samples: list[Fields] = field(default_factory=list)
    aggregates: dict[str, Fields] = field(default_factory=dict)

    @property
    def all(self) -> list[Fields]:
        return [*self.samples, *self.aggregates.values()]


def by_benchmark(rows: Sequence[Fields]) -> dict[str, Rows]:
    """In the file's order. The second benchmark of a name becomes `NAME #2`."""
    found: dict[tuple[Any, ...], Rows] = {}
    key: tuple[Any, ...] = (None,)
    for position, (name, aggregate, row) in enumerate(_roles(rows)):
        if "family_index" in row:
            key = name, row.get("family_index", float), row.get("per_family_instance_index", float, 0)
        elif key[0] != name or not _continues(found[key], aggregate, row):
            key = name, position, -1
        group = found.setdefault(key, Rows())
        if aggregate:
            group.aggregates[aggregate] = row
        else:
            group.samples.append(row)
    names: dict[tuple[Any, ...], str] = {}
    taken = {key[0] for key in found}
    # By index, since random interleaving reports benchmarks in another order each time.
    for name, keys in itertools.groupby(sorted(found), key=lambda each: each[0]):
        numbered = (f"{name} #{number}" for number in itertools.count(2))
        free = itertools.chain([name], (each for each in numbered if each not in taken))
        names |= dict(zip(keys, free, strict=False))
    return {names[key]: group for key, group in found.items()}


def _roles(rows: Sequence[Fields]) -> Iterator[tuple[str, str, Fields]]:
    """Each row with its benchmark's name, and its aggregate's name unless it is a sample."""
    bare = {row.get("name", str) for row in rows if "run_name" not in row}
    # A benchmark may be called `running_mean`, but a mean never comes without a deviation.
    repeated = {name.removesuffix("_mean") for name in bare if name.endswith("_mean")}
    repeated = {name for name in repeated if f"{name}_stddev" in bare}
    for row in rows:
        name, aggregate = (
            row.get("run_name", str, "") or row.get("name", str),
            row.get("aggregate_name", str, ""),
        )
        if aggregate in _FITS or ("real_time" not in row and ("big_o" in row or "rms" in row)):
            continue
        if "run_name" not in row and row.get("run_type", str, "") != "iteration":
            name, aggregate = _split(name, repeated) or (name, aggregate)
        yield name, aggregate, row


def _split(name: str, repeated: Collection[str]) -> tuple[str, str] | None:
    """`add_mean` as `add` and `mean`. Users add statistics under names of their own."""
    benchmark = name
    while benchmark and benchmark not in repeated:
        benchmark = benchmark.rpartition("_")[0]
    return (benchmark, name[len(benchmark) + 1 :]) if benchmark else None


def _continues(group: Rows, aggregate: str, row: Fields) -> bool:
    """A benchmark's rows lie together: its samples, numbered from 0, and then each aggregate once."""
    if aggregate:
        return aggregate not in group.aggregates
    return not group.aggregates and row.get("repetition_index", float, None) != 0

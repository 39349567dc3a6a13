"""A graph's operations with its weights, which are bound to each batch size on its first call."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from qbench._backends import cpu
from qbench._backends.storage import Storage
from qbench._graph import lowering, throttle
from qbench._graph.fusion import Operation
from qbench._graph.lowering import Extent, Kind
from qbench._graph.nodes import Constant, Foreign, Node, Scalar, Weight
from qbench._graph.template import Lowering, Placed, Template
from qbench_kernels.codegen import memory, parallel, tables, threads
from qbench_kernels.codegen.tables import Address, TablePart
from qbench_kernels.cpu.panels import Panels
from qbench_kernels.cpu.trust import trusted_isa
from qbench_kernels.graph import sizes

Weights = Mapping[str, Storage | np.ndarray]  # packed ones, and contiguous floats

_BINDINGS_KEPT = 64
_PARALLEL_WORK = 1 << 19  # in a table; less would not pay for waking the threads
_TABLE_WORK = 1 << 34  # for each thread: some tenths of a second, after which Python can see Ctrl-C


class Binding:
    """Native code runs each table of `segments`, and then the caller any operator beside it."""

    def __init__(self, template: Template, lowered: Lowering, owner: object) -> None:
        self.template, self.extent, self.throttle = template, lowered.extent, throttle.shared(lowered.threads)
        body, work, scratch, self.offsets, self.nbytes = template.fill(lowered)
        self.lowered, self.body = lowered, body
        self.arena_bytes = lowered.threads * scratch + self.offsets[-1]
        self.segments: list[tuple[TablePart, Foreign | None]] = []
        first = 0
        for end, operator in template.ends:
            for start, stop in itertools.pairwise(_cuts(work, first, end, _TABLE_WORK * lowered.threads)):
                count = lowered.threads if work[start:stop].sum() >= _PARALLEL_WORK else 1
                table = TablePart(body, range(start, stop), count, scratch, (lowered.calls, owner))
                self.segments.append((table, operator if stop == end else None))
            first = end
        self.is_parallel = any(table.threads > 1 for table, _ in self.segments)


def _cuts(work: np.ndarray, first: int, end: int, most: int) -> Iterator[int]:
    yield first
    yield from (first + 1 + np.flatnonzero(np.diff(work[first:end].cumsum() // most))).tolist()
    yield end


class Program:
    """`slots` has the nodes whose address or value each call gives. `buffers` has ones that stay."""

    def __init__(
        self,
        operations: Sequence[Operation],
        slots: Mapping[Node, int],
        weights: Weights,
        buffers: Mapping[Node, np.ndarray] = {},
        *,
        fuse: bool = True,
        share_memory: bool = True,
    ) -> None:
        self.operations, self.slots, self.isa = operations, slots, trusted_isa()
        self.driver = parallel.driver(self.isa)
        self._weights, self._buffers, self._fuse, self._share = weights, buffers, fuse, share_memory
        self._owners: list[object] = []  # of all that tables point into
        kinds: dict[Kind, int] = {}
        self._placed = [self._place(operation, kinds) for operation in operations]
        self._kinds = list(kinds)
        self._last: Lowering | None = None
        self._templates: dict[Hashable, Template] = {}
        self._bindings: dict[Hashable, Binding] = {}

    def bind(self, *sizes: int) -> Binding:
        """The sizes are those of an `Extent`."""
        key = sizes, count = sizes, threads.get_num_threads()
        if (binding := self._bindings.pop(key, None)) is None:
            lowered = self._last = Lowering(self._kinds, self.isa, count, Extent(*sizes), self._last)
            if (template := self._templates.get(form := lowered.form)) is None:
                template = Template(self._placed, lowered, fuse=self._fuse, share=self._share)
                self._templates[form] = template
            binding = Binding(template, lowered, self._owners)
            for oldest in list(self._bindings)[: 1 - _BINDINGS_KEPT]:
                self._bindings.pop(oldest, None)
        self._bindings[key] = binding
        return binding

    def _place(self, operation: Operation, kinds: dict[Kind, int]) -> Placed:
        if isinstance(operation.node, Foreign):
            return Placed(operation, -1, ())
        kind, numbers = lowering.classify(operation, self._panels)
        addresses = [self._address(node) for node, _ in operation.operands]
        return Placed(operation, kinds.setdefault(kind, len(kinds)), [*addresses, *tables.absolute(*numbers)])

    def _address(self, node: Node) -> Address | Node:
        if node in self.slots:
            return (
                (tables.IN_SLOTS, 8 * self.slots[node]) if isinstance(node, Scalar) else (self.slots[node], 0)
            )
        array = node.floats if isinstance(node, Constant) else self._buffers.get(node)
        if (array := self._floats(node) if isinstance(node, Weight) else array) is None:
            return node
        self._owners.append(array)
        return tables.ABSOLUTE, memory.address(array)

    def _floats(self, weight: Weight) -> np.ndarray:
        array = self._weights[weight.name]
        if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
            raise _misfit(weight)
        if (array.dtype.name, array.size) != (weight.dtype, weight.numel):
            raise _misfit(weight)
        return array

    def _panels(self, weight: Weight) -> Panels:
        storage = self._weights[weight.name]
        if isinstance(storage, np.ndarray) or (storage.format.name, storage.rows, storage.cols) != (
            weight.dtype,
            *weight.shape,
        ):
            raise _misfit(weight)
        self._owners.append(panels := cpu.place(storage, "cpu").panels())
        return panels


def _misfit(weight: Weight) -> ValueError:
    return ValueError(
        f"the graph needs {weight.name} as {weight.dtype} of the shape {sizes.spell(weight.shape)}"
    )

"""From operations to CPU tasks.

A model's layers repeat their operations on other buffers. So an operation is a `Kind`, which says all that
its tasks depend on, and a list of addresses. A batch size then has to lower only one of each kind.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from qbench._backends.cpu.plans import plan_for
from qbench._graph import nodes
from qbench._graph.fusion import Operation
from qbench._graph.nodes import Weight
from qbench_kernels.attention import pages
from qbench_kernels.attention.attend import AttentionTasks
from qbench_kernels.attention.both_ways import BothWays
from qbench_kernels.attention.convolution import Convolution
from qbench_kernels.attention.delta_rule import DeltaRule
from qbench_kernels.attention.pages import Attention
from qbench_kernels.codegen import floats, native
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import ABSOLUTE, Address, Call, Task, absolute
from qbench_kernels.cpu import operands as unpacking
from qbench_kernels.cpu import row_major
from qbench_kernels.cpu.panels import Geometry, Panels
from qbench_kernels.graph import low_rank, sizes
from qbench_kernels.graph import rows as row_kernels
from qbench_kernels.graph.dense import Matmul
from qbench_kernels.graph.fused import Loop
from qbench_kernels.graph.sizes import Size
from qbench_kernels.graph.steps import WORK_PER_THREAD

# A lowered call has stand-ins for slots: this one, and below it one for each of its operation's addresses.
TEMPORARY, RESULT = -1, -2
_TEMPORARY = (TEMPORARY, 0)
_ROUNDING = "rounding activations"
_TYPICAL_DEPTH = 256  # positions, for guessing attention's work


class Extent(NamedTuple):
    """The sizes of one call. All but the first are those of a decoder's step."""

    tokens: int
    kept: int = 0  # tokens whose output is wanted
    sequences: int = 1
    segments: int = 1  # of the attention kernel's, which no sequence exceeds


class Target(NamedTuple):
    isa: Isa
    threads: int
    extent: Extent
    rows: int  # the operation's own batch: all tokens, or the kept ones


class Temporary(NamedTuple):
    """Memory between an operation's tasks. Those with one `form` and the same `inputs` fill it once."""

    nbytes: int
    form: Hashable = None
    inputs: tuple[int, ...] = ()


class Piece(NamedTuple):
    """A task of one call."""

    task: Task
    work: int
    per_token: bool = False  # whether its units are tokens that do not depend on each other
    writes: int = RESULT  # it waits for the earlier writers of this and of its operands
    after: tuple[int, ...] = ()  # further slots whose writers it waits for
    role: str = ""  # its name in a profile, if it only helps with its operation


Lowered = Iterator[Piece | Temporary]


class Kind(NamedTuple):
    lower: Callable[..., Lowered]  # takes a Target, the arguments, and the addresses
    arguments: tuple[Hashable, ...]
    numel: Size
    kept_tokens_only: bool
    offsets: tuple[Size, ...]  # in bytes, from each address

    def lowered(self, isa: Isa, threads: int, extent: Extent) -> Lowered:
        rows = extent.kept if self.kept_tokens_only else extent.tokens
        if not sizes.at(self.numel, rows):
            return iter(())
        addresses = [(RESULT - n, sizes.at(offset, rows)) for n, offset in enumerate(self.offsets)]
        return self.lower(Target(isa, threads, extent, rows), *self.arguments, *addresses)


def classify(operation: Operation, panels_of: Callable[[Weight], Panels]) -> tuple[Kind, Sequence[int]]:
    """Its kind, and the numbers that follow its operands as further addresses."""
    node = operation.node
    lower, arguments, numbers = _dispatch(operation, panels_of)
    offsets = [offset * floats.SIZES.get(source.dtype, 0) for source, offset in operation.operands]
    return Kind(lower, arguments, node.numel, node.kept_tokens_only, (*offsets, *[0] * len(numbers))), numbers


def _dispatch(operation: Operation, panels_of: Callable[[Weight], Panels]) -> tuple[Any, Any, Sequence[int]]:
    node, views = operation.node, operation.node.operands
    if operation.kernel:
        return _kernel, (operation.kernel, operation.units_per_token), ()
    match node:
        case nodes.PackedProduct():
            panels = panels_of(node.weight)
            shared = (panels.geometry, node.precision, views[0].numel)
            if node.by_experts:
                return _experts, (*shared, *node.shape[1:]), [panels.address]
            no_bias = [0] * (len(views) == 1)
            return _product, (*shared, views[0].units_per_token(panels.cols)), [*no_bias, panels.address]
        case nodes.RowMajorProduct():
            return _row_major, (views[1].node.dtype, *views[1].shape, node.numel), ()
        case nodes.RowMajorExperts():
            return _row_major_experts, (views[1].node.dtype, views[1].shape, node.shape[1], node.numel), ()
        case nodes.LowRank():
            return _low_rank, (views[1].node.dtype, *views[1].shape, node.shape[-1], node.numel), ()
        case nodes.PackedRows():
            panels = panels_of(node.weight)
            return _packed_rows, (panels.geometry, views[0].node.dtype, node.numel), [panels.address]
        case nodes.Rows():
            return _rows, (*(view.node.dtype for view in views), views[0].shape[1], node.numel), ()
        case nodes.Gather():
            return _gather, (views[1].node.dtype, views[0].shape[-1], node.shape[-1], node.numel), ()
        case nodes.TopK():
            return _top_k, (views[0].shape[-1], node.shape[-1], node.numel), ()
        case nodes.Append(cached=cached):
            return _append, (cached.shape,), [cached.table, cached.offset]
        case nodes.Attend(cached=cached):
            return _attend, (cached.shape,), [*[0] * (len(views) == 3), cached.table, cached.offset]
        case nodes.AttendBothWays():
            return _attend_both_ways, (node.attention,), ()
        case nodes.Recur(cached=cached):
            return _recur, (cached.shape,), [cached.offset]
    raise TypeError(f"no kernel computes a {type(node).__name__}")


def _kernel(on: Target, kernel: Loop | Matmul, units_per_token: int, *operands: Address) -> Lowered:
    work = kernel.work(on.rows)
    # A chain is split by tokens alone, which would leave a large loop over few tokens to few threads.
    if units_per_token and (on.rows >= 4 * on.threads or work <= 2 * WORK_PER_THREAD * on.rows):
        assert isinstance(kernel, Loop)
        yield Piece(Task([kernel.call(on.isa, operands, on.rows, units_per_token)], on.rows), work, True)
    else:
        yield Piece(kernel.task(on.isa, operands, on.rows, on.threads), work)


def _product(
    on: Target, geometry: Geometry, precision: str, inputs: Size, units_per_token: int, *operands: Address
) -> Lowered:
    """Products that quantize one input in the same way share its records."""
    (y, x, bias, weights), cols = operands, geometry.cols
    tokens = sizes.at(inputs, on.rows) // cols
    plan, _ = plan_for(geometry, tokens, precision)
    yield Temporary(plan.records_bytes, (x[1], tokens, plan.activations), (x[0],))
    call, work = plan.prepare(x, (ABSOLUTE, 4 * cols), _TEMPORARY), 4 * tokens * cols
    if units_per_token:
        yield Piece(
            Task([call._replace(scale=units_per_token)], on.rows), work, True, TEMPORARY, role=_ROUNDING
        )
    else:
        task = Task([call], tokens, max(1, WORK_PER_THREAD * tokens // work))
        yield Piece(task, work, False, TEMPORARY, role=_ROUNDING)
    yield Piece(plan.multiply(weights, _TEMPORARY, y, bias), tokens * geometry.rows * cols)


def _experts(
    on: Target, geometry: Geometry, precision: str, inputs: Size, k: Size, rows: int, *operands: Address
) -> Lowered:
    (y, x, ids, weights), cols, k = operands, geometry.cols, sizes.at(k, on.rows)
    tokens = sizes.at(inputs, on.rows) // cols
    _, routing = plan_for(geometry, tokens, precision, rows, k)
    assert routing
    yield Temporary(routing.work_bytes, (x[1], ids[1], tokens, k, routing.activations), (x[0], ids[0]))
    yield Piece(routing.sort(ids, _TEMPORARY), tokens * k, False, TEMPORARY, role="choosing experts")
    yield Piece(routing.prepare(x, _TEMPORARY), 4 * tokens * k * cols, False, TEMPORARY, role=_ROUNDING)
    yield Piece(routing.multiply(weights, y, _TEMPORARY), tokens * k * rows * cols)


def _row_major(on: Target, dtype: str, rows: int, cols: int, numel: Size, *operands: Address) -> Lowered:
    tokens = sizes.at(numel, on.rows) // rows
    task = row_major.task(on.isa, dtype, (rows, cols, tokens), on.threads, operands, None)
    yield Piece(task, 4 * rows * cols * tokens)


def _row_major_experts(
    on: Target, dtype: str, shape: tuple[int, int, int], k: int, numel: Size, *operands: Address
) -> Lowered:
    pairs = sizes.at(numel, on.rows) // shape[1]
    yield Piece(
        row_major.experts_task(on.isa, dtype, shape, pairs, k, operands), 4 * pairs * shape[1] * shape[2]
    )


def _low_rank(
    on: Target, dtype: str, rank: int, cols: int, rows: int, numel: Size, *operands: Address
) -> Lowered:
    tokens = sizes.at(numel, on.rows) // rows
    task = low_rank.task(on.isa, dtype, (rows, cols, rank, tokens), on.threads, operands)
    yield Piece(task, 4 * rank * (rows + cols) * tokens)


def _by_rows(on: Target, call: Call, numel: Size, cols: int, work_per_element: int = 1) -> Piece:
    """For a kernel whose units are the rows of its result."""
    task = Task([call._replace(scale=sizes.per_token(numel) // cols)], on.rows)
    return Piece(task, sizes.at(numel, on.rows) * work_per_element, True)


def _packed_rows(on: Target, geometry: Geometry, index_type: str, numel: Size, *operands: Address) -> Lowered:
    isa, layout, size = geometry.isa, geometry.layout, geometry.layout.scheme.block_size
    given = [
        *operands,
        *absolute(geometry.cols // size, native.address(unpacking.unpack_floats, isa, layout)),
    ]
    function = native.address(row_kernels.gather_packed, isa, layout, index_type)
    yield _by_rows(on, Call(function, given, 1, size * isa.vector_bytes), numel, geometry.cols, 64)


def _rows(on: Target, dtype: str, index_type: str, cols: int, numel: Size, *operands: Address) -> Lowered:
    (y, table, indices), function = (
        operands,
        native.address(row_kernels.gather_floats, on.isa, dtype, index_type),
    )
    yield _by_rows(on, Call(function, [y, indices, table, *absolute(cols)]), numel, cols)


def _gather(on: Target, index_type: str, cols: int, k: int, numel: Size, *operands: Address) -> Lowered:
    function = native.address(row_kernels.gather_columns, on.isa, index_type)
    yield _by_rows(on, Call(function, [*operands, *absolute(cols, k)]), numel, k)


def _top_k(on: Target, cols: int, twice_k: int, numel: Size, *operands: Address) -> Lowered:
    call = Call(
        native.address(row_kernels.top_k, on.isa), [*operands, *absolute(cols, twice_k // 2)], 1, cols
    )
    yield _by_rows(on, call, numel, twice_k, 16 * cols)


def _append(on: Target, shape: Attention, *operands: Address) -> Lowered:
    _, step, keys, values, table, offset = operands
    call = pages.append_call(on.isa, shape, [step, table, offset, keys, values])
    yield Piece(Task([call], on.rows), 8 * on.rows * shape.kv_heads * shape.size, True)


def _attend(on: Target, shape: Attention, *operands: Address) -> Lowered:
    y, step, appended, queries, sinks, table, offset = operands
    sequences, size = min(on.rows, on.extent.sequences), on.rows * shape.heads * shape.size
    tasks = AttentionTasks(on.isa, shape, on.rows, sequences, on.extent.segments, on.threads)
    yield Temporary(tasks.partials_bytes)
    task = tasks.attend([y, step, sinks, _TEMPORARY, table, offset, queries])
    yield Piece(task, 8 * _TYPICAL_DEPTH * size, False, TEMPORARY, appended[:1])
    task = Task([tasks.combine([y, step, sinks, _TEMPORARY])], on.rows)
    yield Piece(task, 4 * size * (tasks.splits > 1), True, role="merging attention")


def _attend_both_ways(on: Target, shape: BothWays, *operands: Address) -> Lowered:
    work = 8 * min(on.rows, _TYPICAL_DEPTH) * on.rows * shape.heads * shape.size
    yield Piece(shape.task(on.isa, on.rows, operands), work)


def _recur(on: Target, shape: Convolution | DeltaRule, y: Address, step: Address, *rest: Address) -> Lowered:
    operands = [y, step, rest[-1], *rest[:-1]]
    task = shape.task(on.isa, on.extent.sequences, on.rows, on.threads, operands)
    yield Piece(task, on.rows * shape.work_per_token)

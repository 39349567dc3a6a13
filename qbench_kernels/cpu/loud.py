"""The product of the loud activations, which `activations.py` has kept out of int8, with their weights.

A token's are added to its totals in the order of their columns, at the end of each segment. That is the same
in every plan, so neither the config nor the tokens beside it change a bit.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qbench_kernels import locks
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.vector import CACHE_LINE, F32, I16, I32, I64, Function, Value, Variable
from qbench_kernels.cpu.activations import BLOCK, ENTRY_BYTES, MOST_LOUD, list_bytes
from qbench_kernels.cpu.layout import Layout, Piece
from qbench_kernels.cpu.operands import FloatOperands
from qbench_kernels.cpu.records import PackedRecord, byte_of
from qbench_kernels.cpu.sweep import Pointer, prefetch_panels
from qbench_kernels.planes import Scheme

SEGMENT = 4 * BLOCK  # columns
_LAST_BIT = 62
_TOKEN_UNIT = 8  # bytes of totals, so that a token's place fits in a uint16 and x86 scales it for nothing
MOST_TOTALS_BYTES = _TOKEN_UNIT << 16  # of a band, for all of an item's tokens


@dataclass(frozen=True)
class Method:
    """How the pass suits the number of tokens. No method changes a bit."""

    decodes_ahead: bool  # all of a block's group scales and mins, which long lists repay
    prefetches: bool  # a line of weights for each entry, where memory is the bound and must not fall idle
    by_column: bool = False  # whether buckets are sorted, so that a column is decoded once for all tokens

    @classmethod
    def of(cls, scheme: Scheme, tokens: int, panels: int) -> Method:
        """For an item of so many `panels`, which share the cost of sorting."""
        if tokens > 32 and panels >= 6:
            return cls(False, False, True)
        return cls(tokens > 4 and bool(scheme.group_scales) and scheme.block_size == BLOCK, tokens <= 2)


def bucket_bytes(tokens: Any) -> Any:
    """The room for one block's entries, after the address of their end."""
    return tokens * (MOST_LOUD * ENTRY_BYTES) + CACHE_LINE


def segment_bit(column: Value) -> Value:
    """The last bit stands for all further segments, which costs each of them a look at its buckets."""
    return column.like(1) << (column // SEGMENT).min(_LAST_BIT)


def next_stop(segments: Value, column: Value) -> Value:
    """The end of the first segment, from this column's on, whose bit is set in `segments` or is the last."""
    number = column // SEGMENT
    return (number + ((segments | 1 << _LAST_BIT) >> number.min(_LAST_BIT)).trailing_zeros() + 1) * SEGMENT


def sort_by_block(
    lists: Value, columns: Value, tokens: Value, token_bytes: Value, row_bytes: Value, buckets: Value
) -> Value:
    """From some tokens' lists into a bucket for each block. Give the `segment_bit`s of all entries.

    There, two uint16 follow a value: the offsets of its row in the directory and of its token's totals.
    """
    f, size, segments = lists.f, bucket_bytes(tokens), Variable(lists.like(0))
    with f.range(buckets + (columns + BLOCK - 1) // BLOCK * size, start=buckets, step=size) as bucket:
        bucket.store(bucket + ENTRY_BYTES)
    with f.range(tokens) as token:
        listed = lists + token * list_bytes(columns)
        end, tag = listed.load(I64), token * token_bytes // _TOKEN_UNIT << 16
        with f.range(end, start=listed + ENTRY_BYTES, step=ENTRY_BYTES) as entry:
            column = (entry + 4).load(I32).to(I64, signed=False)
            segments.set(segments.get() | segment_bit(column))
            bucket = buckets + column // BLOCK * size
            (place := bucket.load(I64)).store(entry.load(I32))
            (place + 4).store((column % BLOCK * row_bytes | tag).to(I32))
            bucket.store(place + ENTRY_BYTES)
    return segments.get()


def sort_by_column(f: Function, isa: Isa, layout: Layout, *, bucket: Value, spare: Value) -> None:
    """A counting sort, through a spare bucket. Each token's entries keep their order."""
    row_bytes, places = directory(layout).rows.strides[0], f.stack(4 * BLOCK)
    first, end, place = bucket + ENTRY_BYTES, bucket.load(I64), Variable(f.constant(I32, 0))

    def place_of(entry: Value) -> Value:
        return places + (entry + 4).load(I16).to(I64, signed=False) // row_bytes * 4

    places.store(f.constant(I32 * BLOCK, 0))
    with f.range(end, start=first, step=ENTRY_BYTES) as entry:
        (spare + (entry - first)).store(entry.load(I64))
        (at := place_of(entry)).store(at.load(I32) + ENTRY_BYTES)
    with f.range(places + 4 * BLOCK, start=places, step=4) as at:
        size = at.load(I32)
        at.store(place.get())
        place.set(place.get() + size)
    with f.range(spare + (end - first), start=spare, step=ENTRY_BYTES) as entry:
        offset = (at := place_of(entry)).load(I32)
        (first + offset.to(I64)).store(entry.load(I64))
        at.store(offset + ENTRY_BYTES)


@dataclass(frozen=True)
class Directory:
    """For each column of a block, a row of int32 that say where its small integers lie in a panel.

    A row has the offset of the column's record and that of its group in a table of vectors. Then each plane
    has an offset, a shift and a mask for each piece, of which some may be empty.
    """

    rows: np.ndarray
    pieces: dict[str, list[int]]  # by plane: where each piece starts in a row, in bytes


@locks.once  # plans hold the address of its rows
def directory(layout: Layout) -> Directory:
    scheme, planes = layout.scheme, {"codes": layout.code_pieces, **layout.group_pieces}
    most = {name: max(map(len, quads)) for name, quads in planes.items()}
    rows = []
    for column in range(BLOCK):
        block, within = divmod(column, scheme.block_size)
        strip, place = divmod(within, layout.strip_size)
        record, group = block * layout.record_bytes, within // scheme.group_size
        row = [record, group * 4 * layout.lanes]
        for name, quads in planes.items():
            start, index = (
                (layout.codes_at + strip * layout.strip_bytes, place) if name == "codes" else (0, group)
            )
            pieces = quads[index // 4]
            for piece in [*pieces, *[Piece(pieces[0].word, 0, 0)] * (most[name] - len(pieces))]:
                assert piece.shift >= piece.low  # a split quad lies in the top bits, above a whole one
                offset = record + start + piece.word * 4 * layout.lanes
                row += offset, 8 * (index % 4) + piece.shift - piece.low, (1 << piece.bits) - 1 << piece.low
        rows.append(row)
    places = iter(range(8, 4 * len(rows[0]), 12))
    return Directory(
        np.array(rows, np.int32), {name: [next(places) for _ in range(most[name])] for name in planes}
    )


class _Column:
    """Reads one column of a block's weights, which a row of the directory describes."""

    def __init__(self, isa: Isa, layout: Layout, row: Value) -> None:
        self._isa, self._layout = isa, layout
        self.record_at, self.group_at = ((row + at).load(I32).to(I64, signed=False) for at in (0, 4))
        self._row, self._pieces = row, functools.cache(self._read_pieces)

    def _read_pieces(self, plane: str) -> list[tuple[Value, Value, Value]]:
        isa, places = self._isa, [self._row + at for at in directory(self._layout).pieces[plane]]
        whole = self._row.f.constant(isa.ints, (1 << getattr(self._layout.scheme, plane).bits) - 1)
        return [
            (
                at.load(I32).to(I64, signed=False),
                isa.in_order(isa.broadcast_one(at + 4, I32)),  # or x86 takes a slower shift by one count
                isa.broadcast_one(at + 8, I32) if len(places) > 1 else whole,
            )
            for at in places
        ]

    def level(self, plane: str, panel: Value, record: PackedRecord) -> Value:
        """What the column's code, group scale or group min stands for, as float32."""
        levels = getattr(self._layout.scheme, plane)
        parts = ((panel + at).load(self._isa.ints) >> shift & mask for at, shift, mask in self._pieces(plane))
        stored = functools.reduce(operator.or_, parts)
        if levels.table:
            return byte_of(record.values(stored, levels), 0, signed=True).to(F32)
        return (stored - levels.offset).to(F32)


class _Weights:
    """One panel's weights for a block of activations."""

    def __init__(self, isa: Isa, layout: Layout, method: Method, start: Value) -> None:
        self._isa, self._layout, self._start = isa, layout, start
        first = PackedRecord(isa, layout, start)
        self._tables = FloatOperands(isa, layout, first) if method.decodes_ahead else None
        self._shared = (
            self._factors(first) if layout.scheme.block_size == BLOCK and not self._tables else None
        )

    def at(self, column: _Column) -> Value:
        """As the decoder gives them."""
        scheme, start = self._layout.scheme, self._start
        record = PackedRecord(self._isa, self._layout, start + column.record_at)
        if self._tables:
            scale = self._tables.scale(column.group_at)
            low = self._tables.min(column.group_at) if scheme.min_sign else None
        else:
            scale, low = self._shared or self._factors(record)
            if scheme.group_scales:
                scale *= column.level("group_scales", start, record)
            if low is not None and scheme.group_mins:
                low *= column.level("group_mins", start, record)
        code = column.level("codes", start, record)
        return code * scale if low is None else self._isa.fma(code, scale, low)

    def _factors(self, record: PackedRecord) -> tuple[Value, Value | None]:
        return record.scale(), record.min() if self._layout.scheme.min_sign else None


def multiply_loud(
    f: Function,
    isa: Isa,
    layout: Layout,
    panels: int,
    method: Method,
    *,
    weights: Value,
    panel_stride: Value,
    live: Value,
    buckets: Value,
    bucket_stride: Value,
    blocks: Value,
    totals_at: Value,
    rows: Value,
    upcoming: Value,
) -> None:
    """Add some blocks' buckets to a band's totals, which are float32 [token][panel][lane]."""
    streams = [weights + (live - 1).min(panel) * panel_stride for panel in range(panels)]
    block_bytes, lines = BLOCK // layout.scheme.block_size * layout.record_bytes, Pointer(upcoming)
    with f.range(blocks) as block:
        first, end = (bucket := buckets + block * bucket_stride) + ENTRY_BYTES, bucket.load(I64)
        with f.when(first < end):
            readers = [
                _Weights(isa, layout, method, (stream + block * block_bytes).opaque()) for stream in streams
            ]
            decoded, last = [Variable(f.constant(isa.floats, 0)) for _ in readers], Variable(end.like(-1))
            with f.range(end, start=first, step=ENTRY_BYTES) as entry:
                index, token = ((entry + at).load(I16).to(I64, signed=False) for at in (4, 6))
                with f.when(index.differs(last.get())) if method.by_column else contextlib.nullcontext():
                    column = _Column(isa, layout, rows + index)
                    for own, reader in zip(decoded, readers, strict=True):
                        own.set(reader.at(column))
                    last.set(index)
                value, totals = isa.broadcast_one(entry, F32), totals_at + token * _TOKEN_UNIT
                if method.prefetches:
                    prefetch_panels(lines.get(), panel_stride, panels)
                    lines.advance(CACHE_LINE)
                for panel, own in enumerate(decoded):
                    total = totals + panel * isa.vector_bytes
                    total.store(isa.fma(own.get(), value, total.load(isa.floats)))

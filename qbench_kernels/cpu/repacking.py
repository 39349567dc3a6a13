"""From a format's blocks straight to panels, where both are shuffles of the same bits.

The blocks of a panel's rows are transposed, so that each vector holds the same four bytes of every row. Each
vector of the panel is then a few of those, shifted and masked. Which ones is a table, so one kernel serves
every format.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from qbench_kernels.bitfields import Move
from qbench_kernels.codegen import memory, native
from qbench_kernels.codegen.isa import portable
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import int64_fields
from qbench_kernels.codegen.vector import I8, I16, I32, I64, Function, Value, Variable
from qbench_kernels.cpu.layout import Layout

_WINDOW = 16  # bytes of a row that are transposed at a time
_LARGEST_BLOCK = 256  # in bytes


class _Word(ctypes.Structure):
    """One vector of a record, with `width` bytes for each row. Its terms follow it."""

    _fields_ = int64_fields("at width flip terms")


class _Term(ctypes.Structure):
    """(the transposed vector at `at`) >> down << up & mask."""

    _fields_ = int64_fields("at down up mask")


class Repacker:
    """For blocks of `block_size` weights in `block_bytes`, whose planes lie where `fields` says."""

    def __init__(
        self, layout: Layout, fields: Mapping[str, Iterable[Move]], block_size: int, block_bytes: int
    ) -> None:
        if not _WINDOW <= block_bytes <= _LARGEST_BLOCK:
            raise ValueError(f"a block has {_WINDOW} to {_LARGEST_BLOCK} bytes, not {block_bytes}")
        self._lanes, self._block_bytes = layout.lanes, block_bytes
        records = block_size // layout.scheme.block_size
        self._record_bytes = records * layout.record_bytes
        self._table = np.array(list(self._words(layout, fields, records)), np.int64)

    def fill(self, raw: np.ndarray, panels: np.ndarray) -> None:
        """From uint8 (rows, row bytes) whose rows are contiguous. Rows of zeros fill the last panel."""
        blocks, table = raw.shape[1] // self._block_bytes, memory.address(self._table)
        if panels.nbytes != -(-len(raw) // self._lanes) * blocks * self._record_bytes:
            raise ValueError(f"cannot repack blocks of shape {raw.shape} into panels of shape {panels.shape}")
        native.function(_repack, portable.ISA, self._lanes)(
            *(memory.address(raw), len(raw), raw.strides[0], blocks, self._block_bytes),
            *(memory.address(panels), self._record_bytes, table, table + self._table.nbytes),
        )

    def _words(self, layout: Layout, fields: Mapping[str, Iterable[Move]], records: int) -> Iterator[int]:
        masks: dict[tuple[int, int], dict[tuple[int, int], int]] = defaultdict(lambda: defaultdict(int))
        flips: dict[tuple[int, int], int] = defaultdict(int)
        for name, (entries, dtype) in layout.scheme.plane_shapes.items():
            origins = {plane: (packed, flip) for move in fields[name] for plane, packed, flip in _bits(move)}
            for record in range(records):
                first = 8 * record * entries * dtype.itemsize
                for move in layout.moves[name]:
                    word = record * layout.record_bytes + move.packed_byte, move.count
                    for plane, packed, _ in _bits(move):
                        source, flip = origins[first + plane]
                        vector, source_bit = divmod(self._transposed(source), 32)
                        bit = packed - 8 * move.packed_byte
                        masks[word][vector, bit - source_bit] |= 1 << bit
                        flips[word] |= flip << bit
        for word, terms in sorted(masks.items()):
            yield from (*word, flips[word], len(terms))
            for (vector, shift), mask in terms.items():
                yield from (4 * self._lanes * vector, max(0, -shift), max(0, shift), mask)

    def _transposed(self, bit: int) -> int:
        """Where a block's bit lies among its windows, of which the last ends with the block."""
        whole = self._block_bytes - self._block_bytes % _WINDOW
        return bit if bit < 8 * whole else bit + 8 * (-self._block_bytes % _WINDOW)


def _bits(move: Move) -> Iterator[tuple[int, int, int]]:
    """For each bit: its place in the plane, its place in the packed record, and whether it is flipped."""
    plane, packed = 8 * move.plane_byte + move.plane_shift, 8 * move.packed_byte + move.packed_shift
    for at in range(0, 8 * move.count, 8):
        for bit in range(move.bits):
            yield plane + at + bit, packed + at + bit, move.flip >> bit & 1


def _repack(
    f: Function,
    isa: Isa,
    lanes: int,
    *,
    raw: Value,
    rows: Value,
    stride: Value,
    blocks: Value,
    block_bytes: Value,
    panels: Value,
    record_bytes: Value,
    table: Value,
    table_end: Value,
) -> None:
    transposed, record = f.stack(_LARGEST_BLOCK * lanes), Variable(panels)
    with f.range(rows, step=lanes) as first:
        # Past the last row, lanes read that row again, and store zeros.
        starts = [raw + (first + lane).min(rows - 1) * stride for lane in range(lanes)]
        is_row = f.constant(I32 * lanes, list(range(lanes))) < (rows - first).min(lanes).to(I32).splat(lanes)
        with f.range(blocks * block_bytes, step=block_bytes) as block:
            with f.range(block_bytes, step=_WINDOW) as window:
                at = block + window.min(block_bytes - _WINDOW)
                for index, vector in enumerate(_transpose([(start + at).load(I32 * 4) for start in starts])):
                    (transposed + (window + 4 * index) * lanes).store(vector)
            _write_record(record.get(), transposed, is_row, table, table_end)
            record.set(record.get() + record_bytes)


def _transpose(rows: list[Value]) -> list[Value]:
    """From four words of each row to four vectors, with a row in each lane."""
    while len(rows) > 4:  # rows 0, 4, 8 and 12 side by side, and so on
        joined = range(2 * rows[0].type.count)
        rows = [rows[at].pick(joined, rows[at + 4]) for at in range(len(rows)) if at % 8 < 4]
    lanes = rows[0].type.count

    def mixed(a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
        """The same for each four lanes, where 4 to 7 stand for those of `b`."""
        return a.pick([at + i % 4 + i // 4 * lanes for at in range(0, lanes, 4) for i in pattern], b)

    return [
        mixed(mixed(rows[0], rows[1], words), mixed(rows[2], rows[3], words), pairs)
        for words in ((0, 4, 1, 5), (2, 6, 3, 7))
        for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _write_record(record: Value, transposed: Value, is_row: Value, table: Value, table_end: Value) -> None:
    f, lanes, entry = record.f, is_row.type.count, Variable(table)

    def in_lanes(address: Value, field: Any) -> Value:
        return (address + field.offset).load(I32).splat(lanes)

    with f.repeat_while(lambda: entry.get() < table_end):
        word, bits = entry.get().fields(_Word), Variable(in_lanes(entry.get(), _Word.flip))
        terms = entry.get() + ctypes.sizeof(_Word)
        entry.set(terms + word.terms * ctypes.sizeof(_Term))
        with f.range(entry.get(), start=terms, step=ctypes.sizeof(_Term)) as term:
            source = (transposed + term.load(I64)).load(I32 * lanes)
            moved = source >> in_lanes(term, _Term.down) << in_lanes(term, _Term.up)
            bits.set(bits.get() ^ moved & in_lanes(term, _Term.mask))
        kept = is_row.select(bits.get(), 0)
        for element in (I32, I16, I8):
            with f.when(word.width.equals(element.nbytes)):
                (record + word.at).store(kept if element is I32 else kept.to(element))

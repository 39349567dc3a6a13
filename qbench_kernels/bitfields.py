"""Moving bit fields between records. Every packing, GGUF's and the backends', is a list of moves."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qbench_kernels.codegen import memory, native
from qbench_kernels.codegen.isa import portable
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.tables import int64_fields
from qbench_kernels.codegen.vector import I8, I32, I64, Function, Value, Variable


@dataclass(frozen=True)
class Move:
    """`count` consecutive bytes of a plane, of which `bits` bits each lie in consecutive packed bytes."""

    plane_byte: int
    packed_byte: int
    count: int
    bits: int = 8
    plane_shift: int = 0
    packed_shift: int = 0
    # Bits that differ between the two sides: 0x80 turns two's complement into an offset of 128.
    flip: int = 0


class Packing:
    """Carries one plane to and from packed records.

    Both sides are uint8 arrays of four dimensions with any strides: three that count records, then a
    record's bytes. Bits are OR-ed into the target, which must start as zeros.
    """

    def __init__(self, moves: Iterable[Move]) -> None:
        rows, self.plane_bytes = [], 0
        for move in moves:
            self.plane_bytes = max(self.plane_bytes, move.plane_byte + move.count)
            done = 0
            while done < move.count:
                width = next(width for width in (8, 4, 1) if done + width <= move.count)
                mask, flip = (int.from_bytes([byte] * width) for byte in ((1 << move.bits) - 1, move.flip))
                plane = (move.plane_byte + done, move.plane_shift)
                rows.append((*plane, move.packed_byte + done, move.packed_shift, width, mask, flip))
                done += width
        self._pack = np.array(rows, np.uint64)
        self._unpack = np.ascontiguousarray(self._pack[:, [2, 3, 0, 1, 4, 5, 6]])

    def pack(self, plane: np.ndarray, packed: np.ndarray) -> None:
        _run(self._pack, plane, packed)

    def unpack(self, packed: np.ndarray, plane: np.ndarray) -> None:
        _run(self._unpack, packed, plane)


@functools.cache
def _spread_table(bits: int) -> np.ndarray:
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return fields.astype(np.uint8).view(f"u{8 // bits}").reshape(256)


def spread(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte as a word that has a byte for each of its fields, the lowest first."""
    return _spread_table(bits).take(packed)


def squeeze(words: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` bits of each byte of each word, side by side. It undoes `spread`."""

    def low_bits(count: int, every: int) -> np.ndarray:
        return words.dtype.type(sum((1 << count) - 1 << at for at in range(0, 8 * words.itemsize, every)))

    words, step = words & low_bits(bits, 8), 8
    while step < 8 * words.itemsize:  # neighbours join in pairs
        words |= words >> words.dtype.type(step - bits)
        bits, step = 2 * bits, 2 * step
        words &= low_bits(bits, step)
    return words


class _WordMove(ctypes.Structure):
    """*target |= ((*source >> down & mask) ^ flip) << up, on unaligned integers of `width` bytes."""

    _fields_ = int64_fields("source down target up width mask flip")


class _Side(ctypes.Structure):
    """An array's address, and its strides from record to record."""

    _fields_ = int64_fields("address outer middle inner")


def _run(moves: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    if source.shape[:3] != target.shape[:3]:
        raise ValueError(f"cannot move {source.shape[:3]} records into {target.shape[:3]}")
    sides = [_Side(memory.address(array), *array.strides[:3]) for array in (source, target)]
    native.function(_move_all, portable.ISA)(
        memory.address(moves), len(moves), *source.shape[:3], *map(ctypes.addressof, sides)
    )


def _move_all(
    f: Function,
    isa: Isa,
    *,
    moves: Value,
    count: Value,
    outer: Value,
    middle: Value,
    inner: Value,
    source: Value,
    target: Value,
) -> None:
    reads, writes = source.fields(_Side), target.fields(_Side)
    with f.range(outer) as i, f.range(middle) as j, f.range(count) as index:
        move = (moves + index * ctypes.sizeof(_WordMove)).fields(_WordMove)
        first_read = reads.address + i * reads.outer + j * reads.middle + move.source
        first_write = writes.address + i * writes.outer + j * writes.middle + move.target
        for word in (I64, I32, I8):
            down, up, mask, flip = (each.to(word) for each in (move.down, move.up, move.mask, move.flip))
            with f.when(move.width.equals(word.nbytes)):
                read, write = Variable(first_read), Variable(first_write)
                for turns, unrolled in ((inner >> 2, 4), (inner & 3, 1)):
                    with f.range(turns):
                        for _ in range(unrolled):
                            field = read.get().load(word) >> down & mask ^ flip
                            write.get().store(write.get().load(word) | field << up)
                            read.set(read.get() + reads.inner)
                            write.set(write.get() + writes.inner)

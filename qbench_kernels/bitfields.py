"""Moving bit fields between records. Every packing, GGUF's and the backends', is a list of moves."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qbench_kernels.jit import device_function, kernel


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


def _run(moves: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    if source.shape[:3] != target.shape[:3]:
        raise ValueError(f"cannot move {source.shape[:3]} records into {target.shape[:3]}")
    # Addresses, not arrays: one compiled signature then serves every stride and flag.
    sides = [(array.ctypes.data, *array.strides[:3]) for array in (source, target)]
    _move_all(moves, source.shape[:3], *sides)


@intrinsic
def _move(_: Any, word: Any, source: Any, target: Any, down: Any, up: Any, mask: Any, flip: Any) -> Any:
    """*target |= ((*source >> down & mask) ^ flip) << up, on unaligned integers of `word`'s type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.IntType(word.bitwidth)
        source, target = (builder.inttoptr(address, kind.as_pointer()) for address in arguments[1:3])
        down, up, mask, flip = (builder.trunc(value, kind) for value in arguments[3:])
        field = builder.xor(builder.and_(builder.lshr(builder.load(source, align=1), down), mask), flip)
        builder.store(builder.or_(builder.load(target, align=1), builder.shl(field, up)), target, align=1)

    return types.void(word, types.int64, types.int64, *[types.uint64] * 4), emit


@device_function
def _move_line(word: Any, move: np.ndarray, count: int, source: Any, target: Any) -> None:
    down, up, mask, flip = move[1], move[3], move[5], move[6]
    for index in range(count):
        _move(word, source[0] + index * source[1], target[0] + index * target[1], down, up, mask, flip)


@kernel
def _move_all(moves: np.ndarray, shape: Any, source: Any, target: Any) -> None:
    for i in range(shape[0]):
        for j in range(shape[1]):
            for index in range(len(moves)):
                move = moves[index]
                reads = (source[0] + i * source[1] + j * source[2] + np.int64(move[0]), source[3])
                writes = (target[0] + i * target[1] + j * target[2] + np.int64(move[2]), target[3])
                if move[4] == 8:
                    _move_line(np.uint64(0), move, shape[2], reads, writes)
                elif move[4] == 4:
                    _move_line(np.uint32(0), move, shape[2], reads, writes)
                else:
                    _move_line(np.uint8(0), move, shape[2], reads, writes)

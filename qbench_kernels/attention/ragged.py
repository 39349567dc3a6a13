"""A ragged step as the kernels see it: runs of tokens, one for each sequence, with no padding between them.

Its description is a `Header`, then a record for each run, and then for each token the place of its run's
record. A record is a `RunRecord`, and the address of a page table for each size of window.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from types import SimpleNamespace

from qbench_kernels.codegen.tables import int64_fields
from qbench_kernels.codegen.vector import I64, Value


class Header(ctypes.Structure):
    """The kernels set `overflow` if a key or a value does not fit the cache's type."""

    _fields_ = int64_fields("overflow run_bytes tokens_at")


class RunRecord(ctypes.Structure):
    """`count` tokens from the step's `first` on, which follow `past` cached ones."""

    _fields_ = int64_fields("first count past old_states new_states")


_HEADER_WORDS, _RECORD_WORDS = len(Header._fields_), len(RunRecord._fields_)


def describe(runs: Sequence[Sequence[int]]) -> array[int]:
    """A run is `count`, `past`, the addresses of its old and new states, and those of its page tables.

    A page table has an int64 address for each position // PAGE.
    """
    run_words = 1 + len(runs[0])
    words = [0, 8 * run_words, 8 * (_HEADER_WORDS + run_words * len(runs))]
    places: list[int] = []
    for run in runs:
        first = len(places)
        places += [8 * len(words)] * run[0]
        words += first, *run
    return array("q", words + places)


def has_overflowed(description: array[int]) -> bool:
    return bool(description[0])


def note_overflow(description: Value) -> None:
    description.store_fields(Header, overflow=1)


def run_at(description: Value, sequence: Value) -> SimpleNamespace:
    return _read(description + 8 * _HEADER_WORDS + sequence * description.fields(Header).run_bytes)


def run_of(description: Value, token: Value) -> SimpleNamespace:
    return _read(description + (description + description.fields(Header).tokens_at + 8 * token).load(I64))


def _read(record: Value) -> SimpleNamespace:
    return SimpleNamespace(**vars(record.fields(RunRecord)), page_tables=record + 8 * _RECORD_WORDS)

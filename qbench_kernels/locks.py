"""Locks for what is built on first use. They lie outside their owners, so pickles and copies hold none."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def lock_of(owner: object) -> threading.RLock:
    """The one lock of this object. A forked child gets a new one, since it lacks the thread that held it."""
    return _locks.get(owner) or _locks.setdefault(owner, threading.RLock())


def once(make: Callable[..., Result]) -> Callable[..., Result]:
    """As `functools.cache`, which lets two threads each build a result and then drops one of them."""
    cached = functools.cache(make)

    @functools.wraps(make)
    def get(*arguments: Any) -> Result:
        with lock_of(get):
            return cached(*arguments)

    return get


def held_across_fork(lock: Any) -> None:
    """Make a fork wait for this lock, where a child could not use the half-done work behind it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)

"""Trust, then use: a machine checks a kernel against the reference once, and remembers the verdict."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

from qbench_kernels import cache, locks

_VERSION = 1
_STORED = {b"right": True, b"wrong": False}

_known: dict[tuple[str, Hashable], bool] = {}


def is_trusted(name: str, identity: Hashable, check: Callable[[], bool]) -> bool:
    """Whether `check` passes on this machine. If not, each process warns once, of "the `name` kernels".

    The repr of `identity` must hold all that the verdict depends on but the CPU, such as a digest of the
    kernels' source. A check that raises leaves no verdict.
    """
    if (name, identity) not in _known:
        with locks.lock_of(is_trusted):
            if (name, identity) not in _known:
                _known[name, identity] = verdict = _verdict(name, identity, check)
                if not verdict:
                    warnings.warn(
                        f"qbench's {name} kernels gave a wrong result on this machine, so it uses the next "
                        f"best. Please report this. To check them again, delete {cache.cache_dir()}",
                        RuntimeWarning,
                        stacklevel=2,
                    )
    return _known[name, identity]


def _verdict(name: str, identity: Hashable, check: Callable[[], bool]) -> bool:
    key = repr(("verdict", _VERSION, name, identity))
    verdict = _STORED.get(cache.load(key) or b"")
    if verdict is None:
        verdict = bool(check())
        cache.save(key, b"right" if verdict else b"wrong")
    return verdict

"""What the probe chose for this machine: found at first use, and kept in the tuning cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import time
from pathlib import Path

import llvmlite

from qbench.tune import _cache, _checksum, _key, _tuner
from qbench_kernels import cache, codegen, formats, locks
from qbench_kernels.codegen.isa.base import Isa
from qbench_kernels.codegen.threads import get_num_threads
from qbench_kernels.cpu import configs
from qbench_kernels.cpu.configs import Choice, Work
from qbench_kernels.files import atomic_write

_VERSION = 1
_RETRY_SECONDS = 24 * 60 * 60


@dataclasses.dataclass(frozen=True)
class Preferences:
    chosen: dict[Work, Choice] = dataclasses.field(default_factory=dict)
    probed_at: float = 0  # seconds since the epoch, or zero for never
    doubt: str = ""  # why they are provisional, or why there was no probe
    threads: int = 0

    @property
    def is_due(self) -> bool:
        """A worker with a thread or two must not decide for a process that has the whole machine."""
        if not self.probed_at or get_num_threads() >= 2 * self.threads:
            return True
        return bool(self.doubt) and abs(time.time() - self.probed_at) > _RETRY_SECONDS


def preferences(isa: Isa) -> Preferences:
    """Other threads wait for a probe. Other processes do not, and take what is stored or the defaults."""
    return _settled(isa, _cache.probe_folder(), _cache.generation)


@locks.once
def _settled(isa: Isa, folder: Path, generation: int) -> Preferences:
    identity = ascii((_VERSION, _key.this_cpu(), kernel_checksum()))
    path = folder / f"{isa.name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    stored = _read(path, isa)
    if not stored.is_due:
        return stored
    found = "QBENCH_TUNE turns it off" if _tuner.is_turned_off() else _probe(path, isa)
    if isinstance(found, Preferences):
        return found
    return stored if stored.probed_at else Preferences(doubt=found)


def _probe(path: Path, isa: Isa) -> Preferences | str:
    """The result, or the reason why there is none."""
    import filelock  # only a machine's first use pays for these imports

    from qbench._backends.cpu import probe

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
            if not (stored := _read(path, isa)).is_due:
                return stored
            _write(path, stored)  # a result that cannot be kept would cost every process its time
            outcome = probe.run(isa)
            _write(path, found := Preferences(outcome.chosen, time.time(), outcome.doubt, get_num_threads()))
            return found
    except filelock.Timeout:
        return "another process is probing"
    except (OSError, NotImplementedError):  # the latter is from a file system without locks
        return "the cache cannot be written"


def _read(path: Path, isa: Isa) -> Preferences:
    """A file that is missing or damaged reads as no probe at all."""
    with contextlib.suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
    ):
        document = json.loads(path.read_bytes())
        chosen = {
            Work(work): {str(choice): choice for choice in configs.choices(isa, Work(work))}[name]
            for work, name in document["chosen"].items()
        }
        return Preferences(
            chosen, float(document["probed_at"]), str(document["doubt"]), int(document["threads"])
        )
    return Preferences()


def _write(path: Path, found: Preferences) -> None:
    chosen = {work: str(choice) for work, choice in found.chosen.items()}
    document = {"version": _VERSION, "device": _key.this_cpu(), **vars(found), "chosen": chosen}
    with atomic_write(path) as file:
        file.write(json.dumps(document, indent=1).encode())


@functools.cache
def kernel_checksum() -> str:
    folders = (Path(str(module.__file__)).parent for module in (configs, codegen, formats))
    return _checksum.checksum((*map(cache.source_digest, folders), llvmlite.__version__))

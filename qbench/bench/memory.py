"""How much memory one call needs at its peak, beyond what was in use before it."""

from __future__ import annotations

import gc
import re
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from qbench_kernels.codegen.memory import trim_heap

_PROCESS = Path("/proc/self")


def peak_bytes(run: Callable[[], object], device: str) -> int:
    gc.collect()
    if device.startswith("cuda"):
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # Python's tracing is exact but blind to torch and C libraries; the kernel sees all, in pages.
    return max(resident_growth(run), _traced_growth(run))


def _traced_growth(run: Callable[[], object]) -> int:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        run()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def resident_growth(run: Callable[[], object]) -> int:
    """Of one call, or zero where the system cannot say."""
    trim_heap()  # or the call would reuse freed pages unseen
    try:
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_mark()
    except OSError:
        run()
        return 0
    result = run()
    growth = _high_water_mark() - before
    del result
    return growth


def _high_water_mark() -> int:
    found = re.search(rb"VmHWM:\s*(\d+) kB", (_PROCESS / "status").read_bytes())
    return int(found[1]) << 10 if found else 0

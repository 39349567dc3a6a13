"""Telling Linux's perf the names of generated functions, in the file where it looks for a JIT's."""

from __future__ import annotations

import os
import sys
import warnings

from llvmlite import binding

_PATH = "/tmp/perf-{pid}.map"  # perf ignores TMPDIR


def record(name: str, start: int, object_file: bytes) -> None:
    """Only for a process that perf started, which it marks with a variable, or that asks for it."""
    asked = os.environ.get("QBENCH_PERF_MAP") or str(int("PERF_BUILDID_DIR" in os.environ))
    if asked == "0" or sys.platform != "linux":
        return
    parsed = binding.ObjectFileRef.from_data(object_file)
    size = sum(section.size() for section in parsed.sections() if section.is_text())
    path = _PATH.format(pid=os.getpid())
    try:
        # Python appends to the same file. Others can write to the folder, so no link is followed.
        with os.fdopen(
            os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600), "w"
        ) as file:
            file.write(f"{start:x} {size:x} {name}\n")
    except OSError as error:
        warnings.warn(f"perf will not know the kernels' names: {error}", stacklevel=1)

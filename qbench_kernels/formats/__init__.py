"""The GGML block formats. Each module here that lists `FORMATS` is found; nothing is registered."""

from __future__ import annotations

import importlib
import pkgutil

from qbench_kernels.formats.format import Format
from qbench_kernels.planes import FORMATS_OF


def _discover() -> dict[str, Format]:
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    found = [entry for module in modules for entry in getattr(module, "FORMATS", ())]
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.type_id)}


BY_NAME = _discover()
for _format in BY_NAME.values():
    FORMATS_OF.setdefault(_format.scheme, []).append(_format.name)

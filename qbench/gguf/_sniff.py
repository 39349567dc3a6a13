"""Saying what a file is, when it is not the GGUF file that its name promised."""

from __future__ import annotations

import re

_GUESSES = (
    (rb"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the file itself"),
    (rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)", "an HTML page, from a failed download"),
    (rb"\s*<(\?xml|Error)", "an XML document, from a failed download"),
    (rb'(?s).{4}\0{4}\{\s*["}]', "a safetensors file; `qbench quantize` converts the folder that holds it"),
    (rb"PK\x03\x04", "a ZIP archive, such as a PyTorch checkpoint"),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old PyTorch checkpoint"),
    (rb"\x93NUMPY", "a NumPy array"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh", "compressed; unpack it first"),
    (rb"lmgg|fmgg|tjgg|algg", "in one of the GGML formats that came before GGUF"),
    (rb"\0+\Z", "all zeros at the start, like an unfinished download"),
    (rb'\s*(\{\s*"|\[\s*[{"])', "a JSON document"),
)


def guess_kind(start: bytes) -> str:
    """A sentence about a file that starts with these bytes."""
    for pattern, kind in _GUESSES:
        if re.match(pattern, start):
            return f"it seems to be {kind}"
    if re.fullmatch(rb"[^\0-\x08\x0e-\x1f]+", start):
        return f"it seems to be text, which starts with {start[:60].decode(errors='replace')!r}"
    return f"it starts with {start[:8]!r}"

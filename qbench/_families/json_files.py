"""The JSON files of a checkpoint or an adapter."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from qbench.gguf._sniff import guess_kind


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not isinstance(content := parsed(path) if path.exists() else {}, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def parsed(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = error if data.lstrip().startswith((b"{", b"[")) else guess_kind(data[:256])
        raise ValueError(f"{path} is not valid JSON: {cause}") from None

"""The formats as users see them, by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qbench_kernels.formats import BY_NAME
from qbench_kernels.formats.format import Format

_SHORTER_BLOCKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0", "q2_0"), "q4_0"),
    **dict.fromkeys(("q1_0", "nvfp4"), "q4_0"),  # for which llama.cpp has no fallback
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs"), "iq4_nl"),
}


class _UnknownFormatError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote its message


@dataclass(frozen=True)
class FormatInfo:
    name: str
    block_size: int
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size


class _Formats(Mapping[str, FormatInfo]):
    """Names are GGML's, in any letter case."""

    def __getitem__(self, name: str) -> FormatInfo:
        found = _find(name)
        return FormatInfo(found.name, found.block_size, found.block_bytes)

    def __iter__(self) -> Iterator[str]:
        return iter(BY_NAME)

    def __len__(self) -> int:
        return len(BY_NAME)

    def __repr__(self) -> str:
        return repr(dict(self))


FORMATS: Mapping[str, FormatInfo] = _Formats()


def _find(name: object) -> Format:
    wanted = str(name).lower()
    if wanted in BY_NAME:
        return BY_NAME[wanted]
    hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(wanted, BY_NAME, 1, 0.75))
    raise _UnknownFormatError(f"unknown format {name!r}{hint}; the formats are {', '.join(BY_NAME)}")


def _fitting(wanted: str, cols: int) -> str | None:
    """The format itself if its blocks fill the rows, or else the one that llama.cpp falls back to, if any."""
    candidates = (wanted, _SHORTER_BLOCKS.get(wanted, wanted))
    return next((name for name in candidates if cols and cols % BY_NAME[name].block_size == 0), None)


def _resolve(name: str | FormatInfo, cols: int) -> Format:
    """The format of this name, which must be able to hold rows of `cols` weights."""
    if not isinstance(name, str | FormatInfo):
        raise TypeError(f"a format is a name such as 'q4_k', not {type(name).__name__}")
    found = _find(name if isinstance(name, str) else name.name)
    if cols <= 0:
        raise ValueError("weights need at least one column")
    if cols % found.block_size == 0:
        return found
    bits = FORMATS[found.name].bits_per_weight
    fitting = [other for other in BY_NAME.values() if cols % other.block_size == 0]
    if fitting:
        advice = (
            f"{min(fitting, key=lambda other: abs(FORMATS[other.name].bits_per_weight - bits)).name} fits"
        )
    else:
        advice = f"no format fits, so pad the rows to {cols + -cols % 32} columns, which q4_0 takes"
    raise ValueError(
        f"{cols} columns are no multiple of {found.name}'s block of {found.block_size}; {advice}"
    )

"""Reading the assembly that LLVM prints, with its comments."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

_COMMENT = r"(?:#+|//|;)"  # x86, Arm, and Arm on macOS
_BLOCK_START = re.compile(rf"^(?=\.?LBB\d+_\d+:|{_COMMENT} %bb\.\d+:|\.?Lfunc_end)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\t(?:\{\w+\}\s+)?([a-z][\w.]*)(.*)", re.MULTILINE)
_VECTOR = re.compile(r"%[xyz]mm|\b[qv]\d+\b")
# Marks around the empty inline assembly that pins a value's place.
_PIN = re.compile(rf"^\s*{_COMMENT} ?(APP|NO_APP|InlineAsm Start|InlineAsm End)\n", re.MULTILINE)


@dataclass(frozen=True)
class Loop:
    label: str
    instructions: Counter[str]  # by mnemonic
    spills: int  # stores of a register to the stack
    reloads: int


def without_pins(assembly: str) -> str:
    return _PIN.sub("", assembly)


def uses_vectors(assembly: str) -> bool:
    return bool(_VECTOR.search(assembly))


def blocks(assembly: str) -> list[str]:
    """Its basic blocks, each with the comments that say which loops it is in."""
    return _BLOCK_START.split(assembly)


def inner_loop(assembly: str) -> Loop:
    """The longest of the loops that hold no other, not counting those without vectors, which prefetch."""
    parts, loops, children, scalar = blocks(assembly), {}, {}, set()
    for header in (block for block in parts if "Loop Header" in block):
        label = header.partition(":")[0]
        name = label.lstrip(".L")
        rest = (block for block in parts if f"in Loop: Header={name} " in block)
        found = _INSTRUCTION.findall("".join([header, *rest]))
        spills, reloads = (sum(word in operands for _, operands in found) for word in ("Spill", "Reload"))
        loops[name] = Loop(label, Counter(mnemonic for mnemonic, _ in found), spills, reloads)
        children[name] = set(re.findall(r"Child Loop (\w+)", header))
        if not children[name] and not any(uses_vectors(operands) for _, operands in found):
            scalar.add(name)
    inner = (loop for name, loop in loops.items() if children[name] <= scalar)
    return max(inner, key=lambda loop: loop.instructions.total())

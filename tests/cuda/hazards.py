"""Finds machine code that overwrites a register while an unfinished `wgmma` still reads it.

Hopper's `wgmma` is asynchronous, and takes its left operand from registers. The assembler that comes with
Triton 3.6 to 3.8 can reuse these too early, which gives wrong numbers (triton-lang/triton#9433).
"""

from __future__ import annotations

import re
from dataclasses import dataclass

_LINE = re.compile(r"\s+/\*(\w+)\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_ONLY_READ = ("ST", "LDGSTS", "BAR", "HGMMA", "WARPGROUP", "BRA", "RED")
_OPERAND_REGISTERS = 4
_MOST_GROUPS = 64  # more than a loop's body holds; without a limit, one that never waits would have no end

Reads = tuple[frozenset[int], ...]  # by each group of wgmmas in flight, oldest first; the last is still open


@dataclass(frozen=True)
class Instruction:
    address: str
    is_conditional: bool
    name: str
    operands: list[str]

    def writes(self) -> frozenset[int]:
        if self.name.startswith(_ONLY_READ):
            return frozenset()
        # These two name a predicate as their first result.
        skipped = self.name.startswith(("LOP3", "SHFL")) and "P" in self.operands[0]
        if re.search(r"\.128|LDSM.*\.4", self.name):
            return _registers(self.operands[skipped], 4)
        is_wide = re.search(r"\.64|\.WIDE|^CS2R$|LDSM.*\.2", self.name)
        return _registers(self.operands[skipped], 2 if is_wide else 1)

    def reads_after(self, reads: Reads) -> Reads:
        if self.name.startswith("HGMMA"):
            reads = (*reads[:-1], reads[-1] | _registers(self.operands[1], _OPERAND_REGISTERS))
            if "gsb0" in self.operands[-1]:  # it closes its group
                return (*reads, frozenset())[-_MOST_GROUPS:]
        elif self.name.startswith("WARPGROUP.DEPBAR"):
            return reads[-1 - int(self.operands[1], 16) :]
        return reads


def early_writes(listing: str) -> list[str]:
    """The addresses of such writes on any path through the output of `nvdisasm -c`."""
    program, labels = _parse(listing)
    start: tuple[int, Reads] = (0, (frozenset(),))
    found, seen, waiting = set(), {start}, [start]
    while waiting:
        at, reads = waiting.pop()
        instruction = program[at]
        if any(instruction.writes() & group for group in reads):
            found.add(instruction.address)
        following = []
        if is_branch := instruction.name.startswith("BRA"):
            following.append(labels[re.findall(r"\.L_\w+", instruction.operands[-1])[0]])
        is_conditional = instruction.is_conditional or len(instruction.operands) > 1
        if is_conditional or not (is_branch or instruction.name == "EXIT"):
            following.append(at + 1)
        states = {(each, instruction.reads_after(reads)) for each in following if each < len(program)}
        waiting += states - seen
        seen |= states
    return sorted(found)


def _registers(operand: str, count: int) -> frozenset[int]:
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    program: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(program)
        elif parts := _LINE.match(line):
            operands = [operand.strip() for operand in parts[4].split(",")]
            program.append(Instruction(parts[1], bool(parts[2]), parts[3], operands))
    return program, labels

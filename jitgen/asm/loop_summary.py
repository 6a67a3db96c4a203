"""A program's loops, and what one trip of each does."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import iced_x86 as iced

from jitgen.asm.operands import RELOAD, SPILL, Instruction, Label, Note
from jitgen.asm.program import PlacedStatement

_MULTIPLY_ADD = re.compile(r"VFN?M(ADD|SUB)|VPDP|VDPBF16PS|V?PMADD")
_READS = {iced.OpAccess.READ, iced.OpAccess.COND_READ}
_WRITES = {iced.OpAccess.WRITE, iced.OpAccess.COND_WRITE}
_BOTH = {iced.OpAccess.READ_WRITE, iced.OpAccess.READ_COND_WRITE}
_COUNTED = "instruction", "multiply-add", "load", "store", "spill"


class LoopSummary(NamedTuple):
    purpose: str
    first: int  # the positions of its label and of its last jump back
    last: int
    counts: Counter[str]  # without those of its inner loops
    inner_loops: int

    def __str__(self) -> str:
        counts = [_counted(self.counts[name], name) for name in _COUNTED]
        inner = f", {_counted(self.inner_loops, 'inner loop')}" if self.inner_loops else ""
        return f"{self.purpose}: {', '.join(counts)}{inner}"


def loops_of(statements: Sequence[PlacedStatement]) -> list[LoopSummary]:
    """In the order in which they start."""
    labels: dict[Label, int] = {}
    ends: dict[Label, int] = {}
    for position, (_, statement, _) in enumerate(statements):
        match statement:
            case Label():
                labels[statement] = position
            case Instruction(_, (Label() as target,)) if target in labels:
                ends[target] = position
    spans = sorted((labels[label], last, label.name) for label, last in ends.items())
    summaries = []
    for first, last, name in spans:
        inner = [(a, b) for a, b, _ in spans if first < a and b <= last]
        own = set(range(first, last + 1)).difference(*(range(a, b + 1) for a, b in inner))
        counts = Counter(kind for position in own for kind in _kinds(statements[position]))
        purpose = "loop" if name == "loop" else f"loop ({name.replace('_', ' ')})"
        summaries.append(LoopSummary(purpose, first, last, counts, len(inner)))
    return summaries


def _kinds(placed: PlacedStatement) -> list[str]:
    _, statement, code = placed
    if isinstance(statement, Note):
        return ["spill"] * (statement.text in (SPILL, RELOAD))
    if not isinstance(statement, Instruction):
        return []
    used = iced.InstructionInfoFactory().info(iced.Decoder(64, code).decode()).used_memory()
    accesses = {memory.access for memory in used}
    return [
        "instruction",
        *["multiply-add"] * bool(_MULTIPLY_ADD.match(statement.mnemonic)),
        *["load"] * bool(accesses & (_READS | _BOTH)),
        *["store"] * bool(accesses & (_WRITES | _BOTH)),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

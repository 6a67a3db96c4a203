"""Tightening a kernel's innermost loops, once all its statements have been emitted.

Graphs are lowered a node at a time, which reads each constant from memory wherever it is needed and
copies each running total back into its register. A loop that streams arrays needs those loads and
instruction slots for its data.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from jitgen.asm.builder import Builder
from jitgen.asm.liveness import Interval, live_intervals, registers_in
from jitgen.asm.operands import Bank, Instruction, Label, Memory, Operand, Register, Statement

# These write only their first operand, and take a register wherever they take a whole vector.
_PLAIN = re.compile(
    r"V?((ADD|SUB|MUL|DIV|MIN|MAX|AND|ANDN|OR|XOR|CMP|BLENDV|FN?MADD\d+)P[SD]"
    r"|P(ADD|SUB|CMPEQ|CMPGT|(MIN|MAX)[SU])[BWDQ]|PSHUFB|MOVAPS)"
)
_MOST_OPERANDS = 4
_MOST_STATEMENTS = 2**13  # a longer kernel gains too little for the time that it takes


class _Loop(NamedTuple):
    top: int
    usual: list[int]  # the positions of its instructions, but for those of rare code
    rare: list[int]


def tighten(asm: Builder) -> None:
    """Hold the loops' constants in spare registers, and drop needless copies and loads."""
    if len(asm.statements) > _MOST_STATEMENTS:
        return
    edit = _Edit(asm)
    for loop in _innermost_loops(asm.statements):
        if asm.isa.avx:
            edit.write_in_place(loop)
            edit.fold_loads(loop)
        edit.hold_constants(loop)
    edit.apply()


def _innermost_loops(statements: list[Statement]) -> Iterator[_Loop]:
    """Those that are entered only from above. A loop in rare code is part of the one around it."""
    places: dict[object, int] = {}
    first_jumps: dict[object, int] = {}
    skipping, rare, last_bottom = set[object](), set[int](), 0
    for position, statement in enumerate(statements):
        if type(statement) is Label:
            skipping.discard(statement)
            places[statement] = position
        elif type(statement) is Instruction and skipping:
            rare.add(position)
        elif type(statement) is Instruction and statement.mnemonic[0] == "J":
            first_jumps.setdefault(target := statement.operands[0], position)
            if getattr(target, "ends_rare_code", False):
                skipping.add(target)
            elif (top := places.get(target)) is not None:
                inside = (label for label, place in places.items() if place >= top)
                if top > last_bottom and all(first_jumps.get(x, top) >= top for x in inside):
                    body = [n for n in range(top, position) if type(statements[n]) is Instruction]
                    yield _Loop(top, [n for n in body if n not in rare], sorted(rare & {*body}))
                last_bottom = position


class _Edit:
    """Changes keep every statement at its position until they are applied."""

    def __init__(self, asm: Builder) -> None:
        self._asm, self._dropped = asm, set[int]()
        self._ahead: dict[int, list[Instruction]] = {}  # by the top of their loop
        self._intervals = live_intervals(asm.statements, asm.declarations)
        self._vectors = [x for x in self._intervals.values() if x.register.bank is Bank.VECTOR]
        self._sizes = {label: len(content) for content, label in asm.constants.items()}

    def write_in_place(self, loop: _Loop) -> None:
        """A result that is only copied to another register is computed there."""
        for position in loop.usual:
            mnemonic, operands = self._at(position)
            if mnemonic != "VMOVAPS" or not all(type(x) is Register for x in operands):
                continue
            target, source = registers_in(operands)
            uses = self._uses(source)
            if len(uses) != 2 or uses[1] != position or not self._uses(target)[0] < loop.top:
                continue
            made = self._at(uses[0])
            if (
                _PLAIN.fullmatch(made.mnemonic)
                and made.operands[0] == source
                and all(self._ignores(n, target) for n in range(uses[0] + 1, position))
            ):
                self._rename(uses[0], source, target)
                self._dropped.add(position)

    def fold_loads(self, loop: _Loop) -> None:
        """A vector that only the next instruction reads becomes its memory operand."""
        for position in loop.usual:
            mnemonic, operands = self._at(position)
            if mnemonic != "VMOVUPS" or [*map(type, operands)] != [Register, Memory]:
                continue
            (loaded,) = registers_in(operands[:1])
            uses = self._uses(loaded)
            if len(uses) != 2 or not self._are_adjacent(position, uses[1]):
                continue
            name, given = self._at(uses[1])
            reads = sum(x.number == loaded.number for x in registers_in(given))
            if _PLAIN.fullmatch(name) and given[2:3] == (loaded,) and reads == 1:
                self._rename(uses[1], loaded, operands[1])
                self._dropped.add(position)

    def hold_constants(self, loop: _Loop) -> None:
        """The commonest, as far as registers are free throughout the loop."""
        asm = self._asm
        reads = {n: x for n in loop.usual if n not in self._dropped and (x := self._constant(n))}
        for constant, _ in Counter(reads.values()).most_common(max(0, self._spare(loop))):
            assert type(constant.base) is Label
            held = asm.register(Bank.VECTOR, self._sizes[constant.base])
            asm.declarations[-1] = asm.declarations[-1]._replace(position=loop.top - 1)
            load = Instruction("VMOVAPS" if asm.isa.avx else "MOVAPS", (held, constant))
            self._ahead.setdefault(loop.top, []).append(load)
            for position in (n for n, read in reads.items() if read == constant):
                self._rename(position, constant, held)
                self._use_directly(position, loop)

    def apply(self) -> None:
        asm, statements, moved = self._asm, list[Statement](), list[int]()
        for position, statement in enumerate(asm.statements):
            statements += self._ahead.get(position, ())
            moved.append(len(statements))
            if position not in self._dropped:
                statements.append(statement)
        moved.append(len(statements))
        asm.statements[:] = statements
        asm.declarations[:] = [x._replace(position=moved[x.position]) for x in asm.declarations]

    def _use_directly(self, position: int, loop: _Loop) -> None:
        """If this copies a held constant to a register that is only read."""
        mnemonic, (copy, *sources) = self._at(position)
        if not mnemonic.endswith("MOVAPS") or type(copy) is not Register:
            return
        first, *readers = self._uses(copy)
        if first == position and all(
            n <= loop.usual[-1] and self._only_reads(n, copy) for n in readers
        ):
            for reader in readers:
                self._rename(reader, copy, sources[0])
            self._dropped.add(position)

    def _spare(self, loop: _Loop) -> int:
        """Rare code's own values may be spilled, but then each needs a register for a moment."""
        start, stop = 2 * loop.top, 2 * max(loop.usual, default=loop.top) + 2
        changes = [0] * (stop - start + 1)
        for each in self._vectors:
            if each.weight >= 1 and each.start < stop and each.end >= start:
                changes[max(each.start, start) - start] += 1
                changes[min(each.end + 1, stop) - start] -= 1
        live = list(accumulate(changes))
        in_rare_code = (live[2 * n - start] + _MOST_OPERANDS for n in loop.rare if 2 * n < stop)
        return self._asm.isa.vector_registers - max(*live, *in_rare_code)

    def _constant(self, position: int) -> Memory | None:
        """The whole vector of the constant table that an instruction reads."""
        mnemonic, operands = self._at(position)
        for operand in operands:
            if type(operand) is Memory and type(operand.base) is Label:
                sizes = {x.size for x in registers_in(operands) if x.bank is Bank.VECTOR}
                is_whole = operand == Memory(operand.base) and sizes == {
                    self._sizes.get(operand.base)
                }
                return operand if is_whole and _PLAIN.fullmatch(mnemonic) else None
        return None

    def _only_reads(self, position: int, register: Register) -> bool:
        mnemonic, operands = self._at(position)
        own = [x for x in registers_in(operands) if x.number == register.number]
        is_written = any(x.number == register.number for x in registers_in(operands[:1]))
        return bool(_PLAIN.fullmatch(mnemonic)) and not is_written and {*own} == {register}

    def _ignores(self, position: int, register: Register) -> bool:
        """Whether the statement neither uses the register nor is part of a branch."""
        statement = self._asm.statements[position]
        if type(statement) is not Instruction:
            return type(statement) is not Label
        numbers = (x.number for x in registers_in(statement.operands))
        return statement.mnemonic[0] != "J" and register.number not in numbers

    def _are_adjacent(self, first: int, second: int) -> bool:
        between = self._asm.statements[first + 1 : second]
        return first < second and not any(type(x) in (Instruction, Label) for x in between)

    def _uses(self, register: Register) -> list[int]:
        """A physical or pinned register counts as used everywhere."""
        interval: Interval | None = self._intervals.get(register.number)
        return interval.uses if interval and interval.pinned is None else [-1] * 3

    def _at(self, position: int) -> Instruction:
        statement = self._asm.statements[position]
        assert type(statement) is Instruction
        return statement

    def _rename(self, position: int, old: Operand, new: Operand) -> None:
        asm, before = self._asm, self._at(position)
        after = before._replace(operands=tuple([new if x == old else x for x in before.operands]))
        asm.statements[position] = after
        if id(before) in asm.origins:
            asm.origins[id(after)] = after, asm.origins[id(before)][1]

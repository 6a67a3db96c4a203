"""Register allocation: a linear scan gives each virtual register a real one, or a stack slot."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter

from jitgen.asm.abi import Abi
from jitgen.asm.builder import Declaration
from jitgen.asm.frames import Frame
from jitgen.asm.liveness import COPIES, Interval, live_intervals
from jitgen.asm.operands import (
    RELOAD,
    SPILL,
    TOUCH,
    Bank,
    Instruction,
    Masked,
    Memory,
    Note,
    Operand,
    Register,
    Statement,
)
from jitgen.isa import Isa

_ONLY_READ = frozenset({"CMP", "TEST", "DIV", TOUCH})
_WRITE_ALL = ("XCHG", "XADD")
_shared_register = cache(Register)  # there are few physical ones


def allocate(
    statements: Sequence[Statement],
    declarations: Sequence[Declaration],
    isa: Isa,
    abi: Abi,
    frame: Frame,
    notes: Mapping[int, Note],
) -> tuple[list[Statement], set[tuple[Bank, int]]]:
    """The statements on physical registers with their notes, and the registers handed out."""
    pools = {
        Bank.GPR: abi.volatile_gprs + abi.saved_gprs,
        Bank.VECTOR: tuple(range(isa.vector_registers)),
        Bank.MASK: tuple(range(1, 8)),
    }
    intervals = live_intervals(statements, declarations)
    slots: dict[int, Memory] = {}
    reloads: dict[int, list[Interval]] = defaultdict(list)
    used: set[tuple[Bank, int]] = set()
    for bank, pool in pools.items():
        resident = [interval for interval in intervals.values() if interval.register.bank is bank]
        while evicted := _scan(resident, pool):
            resident = [interval for interval in resident if interval not in evicted]
            for interval in evicted:
                slots[interval.register.number] = frame.reserve(interval.register.size)
                for position in interval.uses:
                    reload = Interval(interval.register, None, 2 * position, 2 * position + 1)
                    reload.weight = math.inf
                    reloads[position].append(reload)
                    resident.append(reload)
        used.update((bank, interval.physical) for interval in resident)

    numbers = {number: interval.physical for number, interval in intervals.items()}
    result: list[Statement] = []
    for position, statement in enumerate(statements):
        if type(statement) is not Instruction:
            result.append(statement)
            continue
        loads: list[Instruction] = []
        stores: list[Instruction] = []
        if position in reloads:
            numbers.update((each.register.number, each.physical) for each in reloads[position])
            spilled = [reload.register for reload in reloads[position]]
            loads, stores = _spill_code(statement, spilled, slots, isa)
        for load in loads:
            result += filter(None, [_rename(load, numbers), Note(RELOAD)])
        if renamed := _rename(statement, numbers):
            result.append(renamed)
            if position in notes:
                result.append(notes[position])
        for store in stores:
            result += filter(None, [_rename(store, numbers), Note(SPILL)])
    return result, used


def _scan(intervals: list[Interval], pool: tuple[int, ...]) -> dict[Interval, None]:
    """Assign registers in order of time. Return the intervals that did not fit."""
    in_order = sorted(intervals, key=attrgetter("start"))
    pinned = [interval for interval in reversed(in_order) if interval.pinned is not None]
    holders: dict[int, Interval] = {}
    evicted: dict[Interval, None] = {}
    for interval in in_order:
        start, end = interval.start, interval.end
        while pinned and pinned[-1].end < start:
            pinned.pop()
        taken = []
        for other in reversed(pinned):
            if other.start > end:
                break
            if start <= other.end:
                taken.append(other.pinned)
        if interval.pinned is not None:
            if taken.count(interval.pinned) > 1:
                raise ValueError("two values that are live at once are pinned to one register")
            interval.physical = interval.pinned
            continue
        allowed = [number for number in pool if number not in taken] if taken else pool
        source = interval.copy_of
        preferred = (source.physical,) if source and source.physical in allowed else ()
        for number in (*preferred, *allowed):
            if number not in holders or holders[number].end < start:
                break
        else:
            victim = min([interval, *(holders[n] for n in allowed)], key=_spill_cost)
            if victim.weight == math.inf:
                raise ValueError("an instruction needs more registers than the ISA has")
            evicted[victim] = None
            if victim is interval:
                continue
            number = victim.physical
        interval.physical = number
        holders[number] = interval
    return evicted


def _spill_cost(interval: Interval) -> float:
    # Evicting a short interval frees its register for hardly any time.
    return interval.weight / (interval.end - interval.start + 1)


def _spill_code(
    instruction: Instruction, spilled: list[Register], slots: Mapping[int, Memory], isa: Isa
) -> tuple[list[Instruction], list[Instruction]]:
    """The loads of the instruction's spilled registers, and their stores."""
    vector_move = "VMOVAPS" if isa.avx else "MOVAPS"
    moves = {Bank.GPR: "MOV", Bank.VECTOR: vector_move, Bank.MASK: "KMOVQ"}
    mnemonic, operands = instruction
    outputs = operands if mnemonic.endswith(_WRITE_ALL) else operands[:1]
    outputs = tuple(operand.operand if type(operand) is Masked else operand for operand in outputs)
    written = {operand.number for operand in outputs if type(operand) is Register}
    loads, stores = [], []
    for register in spilled:
        move, slot = moves[register.bank], slots[register.number]
        source = operands[-1]
        address = (source.base, source.index) if type(source) is Memory else (source,)
        if not (mnemonic in COPIES and operands[0] == register and register not in address):
            loads.append(Instruction(move, (register, slot)))
        if register.number in written and mnemonic not in _ONLY_READ:
            stores.append(Instruction(move, (slot, register)))
    return loads, stores


def _rename(instruction: Instruction, numbers: Mapping[int, int]) -> Instruction | None:
    """The instruction on physical registers, or None where nothing is left to do."""
    mnemonic = instruction.mnemonic
    operands = tuple([_physical(operand, numbers) for operand in instruction.operands])
    if mnemonic == TOUCH:
        return None
    if mnemonic in COPIES and operands[0] == operands[1]:
        target = operands[0]
        if type(target) is Register and target.size != 4:  # a 32-bit copy clears the upper half
            return None
    return Instruction(mnemonic, operands)


def _physical(operand: Operand, numbers: Mapping[int, int]) -> Operand:
    if type(operand) is Register:
        return _register(operand, numbers)
    if type(operand) is Memory:
        base, displacement, index, scale, size, broadcast = operand
        if type(base) is not Register:
            return operand
        index = index and _register(index, numbers)
        return Memory(_register(base, numbers), displacement, index, scale, size, broadcast)
    if type(operand) is Masked:
        inner = _physical(operand.operand, numbers)
        assert isinstance(inner, Register | Memory)
        return Masked(inner, _register(operand.mask, numbers), operand.zeroing)
    return operand


def _register(register: Register, numbers: Mapping[int, int]) -> Register:
    bank, number, size = register
    return _shared_register(bank, numbers.get(number, number), size)

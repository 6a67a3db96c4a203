"""Checks with iced-x86's decoder that a program's bytes say what was asked.

It shares no table with the encoders, so that a mistake in theirs cannot hide here.
"""

import re
from functools import cache

import iced_x86 as iced

from jitgen.asm.operands import Align, Bank, Data, Instruction, Label, Masked, Memory, Register
from jitgen.isa import isa_described


def _names(enumeration):
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


MNEMONICS, OP_KINDS, FEATURES = map(_names, (iced.Mnemonic, iced.OpKind, iced.CpuidFeature))
EVERY_CPU_HAS = re.compile(
    r"intel\d+|x64|cmov|cpuid|cx8|clfsh|multibytenop|pause|prefetchw|syscall|tsc"
)
CONDITIONS = "O NO B=C=NAE AE=NB=NC E=Z NE=NZ BE=NA A=NBE S NS P=PE NP=PO L=NGE GE=NL LE=NG G=NLE"
SPELLINGS = {"SAL": "SHL"} | {
    stem + spelling: stem + group.split("=")[0]
    for stem in ("J", "SET", "CMOV")
    for group in CONDITIONS.split()
    for spelling in group.split("=")
}
FIRST_REGISTERS = {
    (Bank.GPR, 2): iced.Register.AX,
    (Bank.GPR, 4): iced.Register.EAX,
    (Bank.GPR, 8): iced.Register.RAX,
    (Bank.VECTOR, 16): iced.Register.XMM0,
    (Bank.VECTOR, 32): iced.Register.YMM0,
    (Bank.VECTOR, 64): iced.Register.ZMM0,
}

_verified = set()


def assert_decodes_as_asked(program):
    """Every instruction has the mnemonic and operands asked for, and is within the ISA."""
    placed = list(program.statements())
    assert b"".join([code for _, _, code in placed]) == program.code
    labels = {statement: offset for offset, statement, _ in placed if type(statement) is Label}
    if len(_verified) > 200_000:
        _verified.clear()
    for offset, statement, code in placed:
        if type(statement) is Instruction:
            key = program.isa, statement, code
            if key in _verified:
                continue
            try:
                uses_label = _check(statement, code, offset, labels, program.isa)
            except AssertionError as error:
                decoded = iced.Decoder(64, code, ip=offset).decode()
                raise AssertionError(
                    f"{program.name} on {program.isa} at {offset:#x}: wrong {error}:"
                    f" asked for {statement}, got `{decoded}` ({code.hex()})"
                ) from None
            if not uses_label:
                _verified.add(key)
        elif type(statement) is Align:
            assert (offset + len(code)) % statement.boundary == 0
            assert not any(code) or all(
                each.mnemonic == iced.Mnemonic.NOP for each in iced.Decoder(64, code)
            )
        else:
            assert code == (statement.content if type(statement) is Data else b"")


def _check(asked, code, offset, labels, isa):
    decoded = iced.Decoder(64, code, ip=offset).decode()
    assert not decoded.is_invalid and decoded.len == len(code), "length or validity"
    prefix, _, mnemonic = asked.mnemonic.rpartition(" ")
    assert MNEMONICS[decoded.mnemonic] == SPELLINGS.get(mnemonic, mnemonic), "mnemonic"
    assert decoded.has_lock_prefix == (prefix == "LOCK"), "prefix"
    assert decoded.has_rep_prefix == (prefix == "REP"), "prefix"
    assert not decoded.has_repne_prefix and not decoded.has_segment_prefix, "prefix"
    assert not decoded.rounding_control and not decoded.suppress_all_exceptions, "rounding"
    if mnemonic != "XGETBV":
        assert all(_has(isa, feature) for feature in decoded.cpuid_features()), "ISA"

    operands = list(asked.operands)
    mask, zeroing = None, False
    if operands and isinstance(operands[0], Masked):
        operands[0], mask, zeroing = operands[0]
    assert decoded.op_mask == _register(mask), "mask"
    assert decoded.zeroing_masking == zeroing, "zeroing"
    if mnemonic in ("BLENDVPS", "BLENDVPD", "PBLENDVB") and len(operands) == 3:
        assert operands.pop() == Register(Bank.VECTOR, 0, 16), "selector"
    if mnemonic == "XCHG" and not _is_register(decoded, 0, operands[0]):
        operands.sort(key=lambda each: isinstance(each, Memory) or _is_register(decoded, 0, each))
        operands.reverse()
    assert len(operands) == (0 if decoded.is_string_instruction else decoded.op_count), "count"

    for position, operand in enumerate(operands):
        kind = OP_KINDS[decoded.op_kind(position)]
        if isinstance(operand, Register):
            assert _is_register(decoded, position, operand), "register"
        elif isinstance(operand, Memory):
            assert kind == "MEMORY", "operand kind"
            _check_memory(decoded, operand, labels)
        elif isinstance(operand, Label):
            assert decoded.near_branch_target == labels[operand], "target"
            assert kind == "NEAR_BRANCH64", "operand kind"
            return True
        else:
            assert kind.startswith("IMMEDIATE"), "operand kind"
            values = 2 ** int(re.findall(r"\d+", kind.removesuffix("_2ND"))[-1])
            assert -values // 2 <= int(operand) < values, "immediate"
            assert decoded.immediate(position) % values == int(operand) % values, "immediate"
    return decoded.is_ip_rel_memory_operand


def _check_memory(decoded, memory, labels):
    displacement = int(memory.displacement)
    if isinstance(memory.base, Label):
        assert decoded.memory_base == iced.Register.RIP, "base"
        displacement += labels[memory.base]
    else:
        assert decoded.memory_base == _register(memory.base), "base"
    assert decoded.memory_displacement == displacement % 2**64, "displacement"
    assert decoded.memory_index == _register(memory.index), "index"
    assert memory.index is None or decoded.memory_index_scale == memory.scale, "scale"
    assert decoded.is_broadcast == memory.broadcast, "broadcast"
    if not MNEMONICS[decoded.mnemonic].startswith(("LEA", "PREFETCH", "CLFLUSH")):
        assert memory.size in (0, iced.MemorySizeExt.size(decoded.memory_size)), "size"


def _is_register(decoded, position, operand):
    return (
        isinstance(operand, Register)
        and decoded.op_kind(position) == iced.OpKind.REGISTER
        and decoded.op_register(position) == _register(operand)
    )


def _register(register):
    if register is None:
        return iced.Register.NONE
    bank, number, size = register
    if bank == Bank.MASK:
        return iced.Register.K0 + number
    if size == 1:  # iced numbers ah to bh between bl and spl
        return iced.Register.AL + number if number < 4 else iced.Register.SPL + number - 4
    return FIRST_REGISTERS[bank, size] + number


@cache
def _has(isa, feature):
    name = FEATURES[feature].lower()
    return name in isa_described(isa).features or bool(EVERY_CPU_HAS.fullmatch(name))

"""Finds the forms of an instruction, and the CPU features they need, in iced-x86's tables."""

from collections import defaultdict
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import iced_x86 as iced

from jitgen.asm.encoding.syntax import READS_XMM0, XMM0, memory_of, register_names, unmasked
from jitgen.asm.operands import Bank, Instruction, Label, Masked, Memory, Operand, Register
from jitgen.isa import Isa

# Every x86-64 CPU runs these (those without PREFETCHW take it for a NOP).
_BASELINE = frozenset(
    {"intel8086", "intel186", "intel286", "intel386", "intel486", "x64", "cmov", "cpuid", "cx8"}
    | {"clfsh", "multibytenop", "pause", "prefetchw", "syscall", "tsc"}
)
_REGISTER_KINDS = {
    **{f"R{8 * size}": (Bank.GPR, size) for size in (1, 2, 4, 8)},
    "XMM": (Bank.VECTOR, 16),
    "YMM": (Bank.VECTOR, 32),
    "ZMM": (Bank.VECTOR, 64),
    "K": (Bank.MASK, 8),
}
# For each kind of immediate: the bits that are stored, and the bits that they are extended to.
IMMEDIATE_BITS = {
    **{f"IMM{bits}": (bits, bits) for bits in (8, 16, 32, 64)},
    **{f"IMM8SEX{bits}": (8, bits) for bits in (16, 32, 64)},
    "IMM32SEX64": (32, 64),
}
SHORT_JUMP, NEAR_JUMP = "BR64_1", "BR64_4"


class Form(NamedTuple):
    """One row of the op-code tables."""

    code: Any  # iced's Code
    info: iced.OpCodeInfo
    kinds: tuple[str, ...]  # names of iced's OpCodeOperandKind
    memory_bytes: int
    element_bytes: int  # of a broadcast; 0 if there is none

    @property
    def evex(self) -> bool:
        return self.info.encoding == iced.EncodingKind.EVEX

    @property
    def is_string(self) -> bool:
        return "ES_RDI" in self.kinds or "SEG_RSI" in self.kinds


@cache
def names_in(enumeration: ModuleType) -> dict[Any, str]:
    """Value to name, for one of iced's enumerations, which are modules of constants."""
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


@cache
def features_of(code: Any) -> frozenset[str]:
    """What a form needs beyond x86-64 itself, under the names that `Isa.features` has."""
    if code == iced.Code.XGETBV:  # detects the ISA, so belongs to none; CPUID guards it
        return frozenset()
    instruction = iced.Instruction()
    instruction.code = code
    names = names_in(iced.CpuidFeature)
    return frozenset(names[each].lower() for each in instruction.cpuid_features()) - _BASELINE


def lacking(missing: frozenset[str], isa: Isa) -> ValueError:
    return ValueError(f"it needs {' and '.join(sorted(missing))}, which the {isa} ISA level lacks")


@cache
def _codes_by_mnemonic() -> dict[str, list[Any]]:
    mnemonics = names_in(iced.Mnemonic)
    codes = defaultdict(list)
    for code in names_in(iced.Code):
        codes[mnemonics[iced.OpCodeInfo(code).mnemonic]].append(code)
    return dict(codes)


@cache
def forms_of(mnemonic: str) -> tuple[Form, ...]:
    """Every form of a mnemonic that has a use in 64-bit code."""
    if mnemonic not in _codes_by_mnemonic():
        raise ValueError(f"{mnemonic!r} is not an x86-64 mnemonic in upper case")
    kind_names, size = names_in(iced.OpCodeOperandKind), iced.MemorySizeExt.size
    forms = []
    for code in _codes_by_mnemonic()[mnemonic]:
        info = iced.OpCodeInfo(code)
        kinds = tuple(kind_names[kind] for kind in info.op_kinds())
        moves_stack_or_ip = info.is_stack_instruction or mnemonic == "JMP"
        if (
            info.mode64
            and info.is_instruction
            and code != iced.Code.BSWAP_R16  # its result is undefined
            and info.decoder_option == iced.DecoderOptions.NONE
            and not (moves_stack_or_ip and (info.operand_size == 16 or kinds == ("MEM",)))
        ):
            kinds += ("XMM0",) if mnemonic in READS_XMM0 else ()
            element_bytes = size(info.broadcast_memory_size) if info.can_broadcast else 0
            forms.append(Form(code, info, kinds, size(info.memory_size), element_bytes))
    return tuple(forms)


def find_forms(pattern: Instruction, isa: Isa) -> tuple[Form, ...]:
    """The forms that encode a pattern on an ISA. They mean the same and differ in length."""
    prefix, _, mnemonic = pattern.mnemonic.rpartition(" ")
    operands = pattern.operands
    forms = [form for form in forms_of(mnemonic) if _takes(form, operands)]
    if not forms:
        known = dict.fromkeys(form.info.instruction_string for form in forms_of(mnemonic))
        raise ValueError(f"no form takes these operands; the forms are: {'; '.join(known)}")
    memory = memory_of(operands)
    if prefix and not any(_takes_prefix(form, prefix, operands) for form in forms):
        raise ValueError(f"these operands and mnemonic take no {prefix} prefix")
    missing = [features_of(form.code) - isa.features for form in forms]
    if all(missing):
        raise lacking(min(missing, key=len), isa)
    forms = [form for form, absent in zip(forms, missing) if not absent]
    sizes = sorted({form.memory_bytes for form in forms})
    if memory is not None and len(sizes) > 1:
        choices = " or ".join(map(str, sizes))
        remedy = "load it into a register" if memory.broadcast else "give the memory operand a size"
        raise ValueError(f"the operand is ambiguous, as it could be {choices} bytes; {remedy}")
    return tuple([form for form in forms if not form.evex] or forms)


def _takes_prefix(form: Form, prefix: str, operands: tuple[Operand, ...]) -> bool:
    if prefix == "LOCK":
        return form.info.can_use_lock_prefix and isinstance(operands[0], Memory)
    return prefix == "REP" and form.is_string


def _takes(form: Form, operands: tuple[Operand, ...]) -> bool:
    if form.is_string:
        return not operands
    if len(operands) != len(form.kinds):
        return False
    if operands and isinstance(first := operands[0], Masked):
        if not form.info.can_use_op_mask_register:
            return False
        if first.zeroing and not form.info.can_use_zeroing_masking:
            return False
        operands = (unmasked(first), *operands[1:])
    elif form.info.require_op_mask_register:
        return False
    return all(_fits(form, kind, operand) for kind, operand in zip(form.kinds, operands))


def _fits(form: Form, kind: str, operand: Operand) -> bool:
    if isinstance(operand, Register):
        if kind == "XMM0":
            return operand == XMM0
        if kind in ("AL", "CL", "AX", "EAX", "RAX"):
            return register_names()[operand] == kind.lower()
        bank_and_size = _REGISTER_KINDS.get(kind.partition("_")[0])
        return bank_and_size == (operand.bank, operand.size) and (operand.number < 16 or form.evex)
    if isinstance(operand, Memory):
        return _memory_fits(form, kind, operand)
    if isinstance(operand, Label):
        return kind in (SHORT_JUMP, NEAR_JUMP)
    if isinstance(operand, int):
        if kind not in IMMEDIATE_BITS:
            return kind == "IMM8_CONST_1" and operand == 1
        stored, extended = IMMEDIATE_BITS[kind]
        half = 1 << (stored - 1)
        return -half <= operand < half or (1 << extended) - half <= operand < 1 << extended
    return False


def _memory_fits(form: Form, kind: str, memory: Memory) -> bool:
    if memory.index is not None:  # a pattern keeps only vector indices
        letter = register_names()[memory.index][0].upper()
        if kind not in (f"MEM_VSIB32{letter}", f"MEM_VSIB64{letter}"):
            return False
        if memory.index.number >= 16 and not form.evex:
            return False
    elif kind != "MEM" and not kind.endswith("_OR_MEM"):
        return False
    if memory.broadcast:
        return form.element_bytes > 0 and memory.size in (0, form.element_bytes)
    only_an_address = kind == "MEM" and form.memory_bytes <= 1  # LEA and the prefetches
    return only_an_address or memory.size in (0, form.memory_bytes)

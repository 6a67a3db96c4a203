"""Random instructions in every form that an ISA level has, drawn from iced-x86's tables."""

import iced_x86 as iced

from jitgen.asm.encoding.forms import IMMEDIATE_BITS, features_of, forms_of, names_in
from jitgen.asm.operands import Bank, Instruction, Masked, Memory, Register, gpr

BANKS = {
    **{f"R{8 * size}": (Bank.GPR, size) for size in (1, 2, 4, 8)},
    "XMM": (Bank.VECTOR, 16),
    "YMM": (Bank.VECTOR, 32),
    "ZMM": (Bank.VECTOR, 64),
    "K": (Bank.MASK, 8),
}
FIXED = {
    "AL": gpr(0, 1),
    "CL": gpr(1, 1),
    "AX": gpr(0, 2),
    "EAX": gpr(0, 4),
    "RAX": gpr(0),
    "XMM0": Register(Bank.VECTOR, 0, 16),
    "IMM8_CONST_1": 1,
}
# Segments, far returns and the like, which no kernel has a use for.
SYSTEM = {"ENTER", "RETF", "LSS", "LFS", "LGS", "LAR", "LSL", "SLDT", "STR", "SMSW", "SGDT", "SIDT"}
SYSTEM |= {"IRET", "IRETD", "IRETQ", "RESERVEDNOP", "UD0", "UD1", "VERR", "VERW", "MOVSXD"}


def forms_on(isa):
    """Each mnemonic and form that can be written with jitgen's operands."""
    for mnemonic in names_in(iced.Mnemonic).values():
        for form in forms_of(mnemonic):
            if (
                features_of(form.code) <= isa.features
                and (mnemonic not in SYSTEM or form.code == iced.Code.MOVSXD_R64_RM32)
                and not form.info.is_privileged
                and all(_can_draw(kind) for kind in form.kinds)
            ):
                yield mnemonic, form


def _can_draw(kind):
    return (
        kind in FIXED
        or kind in IMMEDIATE_BITS
        or kind.partition("_")[0] in BANKS
        or kind == "MEM"
        or kind.startswith("MEM_VSIB")
    )


def draw(rng, mnemonic, form, label):
    vectors = rng.sample(range(32 if form.evex else 16), 5)  # distinct, as gathers need
    operands = [_operand(rng, form, kind, vectors.pop(), label) for kind in form.kinds]
    info = form.info
    if info.require_op_mask_register or (info.can_use_op_mask_register and rng.random() < 0.5):
        can_zero = info.can_use_zeroing_masking and isinstance(operands[0], Register)
        mask = Register(Bank.MASK, rng.randrange(1, 8), 8)
        operands[0] = Masked(operands[0], mask, can_zero and rng.random() < 0.5)
    return Instruction(mnemonic, tuple(operands))


def _operand(rng, form, kind, vector, label):
    if kind in FIXED:
        return FIXED[kind]
    if kind in IMMEDIATE_BITS:
        stored, extended = IMMEDIATE_BITS[kind]
        half = 2 ** (stored - 1)
        edges = [0, 1, -1, 127, 128, 255, 256, -128, -129, 2**15, 2**31, 2**32 - 1, half - 1, -half]
        value = rng.choice([*edges, rng.randrange(-half, half)])
        value = (value + half) % (2 * half) - half
        return value % 2**extended if rng.random() < 0.5 else value
    if kind.startswith("MEM") or (kind.endswith("_OR_MEM") and rng.random() < 0.6):
        return _memory(rng, form, kind, vector, label)
    bank, size = BANKS[kind.partition("_")[0]]
    numbers = {Bank.GPR: rng.choice([0, rng.randrange(16), rng.randrange(16)]), Bank.VECTOR: vector}
    return Register(bank, numbers.get(bank, rng.randrange(8)), size)


def _memory(rng, form, kind, vector, label):
    # With no vector source, a broadcast that feeds an xmm or a mask could be of several widths.
    narrows = names_in(iced.Mnemonic)[form.info.mnemonic].startswith(("VCVT", "VFPCLASS"))
    ambiguous = narrows and form.kinds[0] in ("XMM_REG", "K_REG")
    broadcast = bool(form.element_bytes) and not ambiguous and rng.random() < 0.4
    size = form.element_bytes if broadcast else form.memory_bytes
    step = rng.choice([0, 1, 2, 4, 8, 16, 32, 64, 64, 2**24])
    displacement = step * rng.choice([1, -1, 127, -128, rng.randrange(-128, 128)])
    index = rng.choice([None, gpr(rng.choice([0, 1, 5, 8, 12, 13, 15]))])
    if kind.startswith("MEM_VSIB"):
        index = Register(Bank.VECTOR, vector, BANKS[kind[-1] + "MM"][1])
    elif rng.random() < 0.15:
        return Memory(label, displacement % 256, size=size, broadcast=broadcast)
    base = gpr(rng.randrange(16))
    return Memory(base, displacement, index, rng.choice([1, 2, 4, 8]), size, broadcast)

"""Short ways to write instructions with physical registers."""

from jitgen.asm.encoding import encoder_name
from jitgen.asm.operands import Bank, Instruction, Register

ENCODERS = sorted({"iced", encoder_name()})


def op(mnemonic, *operands):
    return Instruction(mnemonic, operands)


def xmm(number):
    return Register(Bank.VECTOR, number, 16)


def ymm(number):
    return Register(Bank.VECTOR, number, 32)


def zmm(number):
    return Register(Bank.VECTOR, number, 64)


def k(number):
    return Register(Bank.MASK, number, 8)

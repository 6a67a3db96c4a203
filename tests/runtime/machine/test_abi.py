"""Kernels keep what the caller owns, under both calling conventions."""

import iced_x86 as iced
import numpy as np
import pytest

import jitgen
from jitgen.asm import linker
from jitgen.asm.abi import ABIS, use_abi
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import RAX, RCX, RDI, RSP, Bank, Instruction, Memory, Register, gpr
from jitgen.isa import AVX2, AVX512_BF16, SSE41
from jitgen.kernels.catalog import KERNELS
from jitgen.runtime.machine import cache, cpu, threads
from jitgen.runtime.machine.native import Function
from jitgen.simd.vectors import Vectors
from tests.asm.building import Slots

# From the two specifications, not from jitgen's tables: the argument, then what a callee keeps.
CONVENTIONS = {
    "sysv": (RDI, (3, 5, 12, 13, 14, 15), ()),
    "windows": (RCX, (3, 5, 6, 7, 12, 13, 14, 15), tuple(range(6, 16))),
}
CALLERS_MXCSR = 0x9F80  # not the default, and not what kernels set
MXCSR_CONTROL_BITS = 0xFFC0


def witness(target, abi, damage):
    """System V code that calls `target` by `abi`, and ORs the bits that changed into `damage`."""
    argument, gprs, vectors = CONVENTIONS[abi]
    gprs, vectors = [*map(gpr, gprs)], [Register(Bank.VECTOR, number, 16) for number in vectors]
    original, scratch = Memory(RSP, 32), Memory(RSP, 40)  # above Windows' shadow space
    sentinels = {r: 0x1122334455667700 + n for n, r in enumerate(gprs + vectors)}
    code = [*(("PUSH", gpr(number)) for number in CONVENTIONS["sysv"][1]), ("SUB", RSP, 56)]
    code += [("STMXCSR", original), ("MOV", scratch.sized(4), CALLERS_MXCSR), ("LDMXCSR", scratch)]
    code += [("MOV", RAX, RDI), ("MOV", RDI, 0), ("MOV", RCX, 0), ("MOV", argument, RAX)]
    code += [("MOV", register, sentinels[register]) for register in gprs]
    for register in vectors:
        code += [("MOV", RAX, sentinels[register])]
        code += [("PINSRQ", register, RAX, half) for half in (0, 1)]
    code += [("MOV", RAX, target), ("CALL", RAX), ("MOV", RCX, damage.ctypes.data)]
    for register in gprs:
        code += [
            ("MOV", RAX, sentinels[register]),
            ("XOR", RAX, register),
            ("OR", Memory(RCX), RAX),
        ]
    for register in vectors:
        for half in 0, 1:
            code += [("MOV", RDI, sentinels[register]), ("PEXTRQ", RAX, register, half)]
            code += [("XOR", RAX, RDI), ("OR", Memory(RCX, 8), RAX)]
    code += [("STMXCSR", scratch), ("MOV", RAX, scratch), ("XOR", RAX, CALLERS_MXCSR)]
    code += [("AND", RAX, MXCSR_CONTROL_BITS), ("OR", Memory(RCX, 16), RAX), ("LDMXCSR", original)]
    code += [("ADD", RSP, 56), *(("POP", gpr(number)) for number in CONVENTIONS["sysv"][1][::-1])]
    statements = [Instruction(mnemonic, tuple(operands)) for mnemonic, *operands in code]
    return linker.link("witness", SSE41, [*statements, Instruction("RET")])


def witnessed(abi, damage):
    """A stand-in for `Function`, whose calls go through a witness."""

    class Witnessed(Function):
        def __init__(self, kernel, *, emulate=False):
            self.inner = Function(kernel)
            program = witness(self.inner.address, abi, damage)
            super().__init__(Kernel(program, kernel.arguments), emulate=emulate)

    return Witnessed


def random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@jitgen.elementwise
def crowded(v, x):
    """Needs every vector register, and a frame of several pages."""
    v.store(v.asm.local(20_000), x)
    return sum([x * n for n in range(40)])


def training_step(cell, **options):
    (y, _), pullback = cell(9, 21, rng=0, **options).vjp(random(3, 5, 9))
    return [y, pullback(y).input]


CALLS = {
    "custom": lambda: [crowded(random(35))],
    "postgemm": lambda: jitgen.gru_lbr_bwd_postgemm(random(2, 3, 37), *random(4, 2, 37), random(2)),
    "trans": lambda: [jitgen.conv_bwd_trans(random(3, 5, 35), 16, ((1, 1), (2, 1)))],
    "reduce": lambda: [jitgen.sum(random(9, 70, 3), axis) for axis in (None, 0, 1, 2)],
    "conv": lambda: [jitgen.conv_transpose(random(2, 5, 4, 6), random(5, 19, 3, 3), stride=2)],
    "toom-cook": lambda: [jitgen.conv(random(1, 32, 60), random(32, 32, 5))],
    "gru": lambda: training_step(jitgen.GRU),
    "int8": lambda: jitgen.GRU(9, 21, rng=0).quantize(random(3, 5, 9))(random(3, 5, 9)),
    "stream": lambda: [jitgen.LSTM(9, 21, rng=0).stream()(random(1, 9))],
    "lstm": lambda: training_step(jitgen.LSTM, bidirectional=True),
}


@pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.linux
def test_registers_and_mxcsr_survive_real_calls(isa, name, empty_cache, monkeypatch):
    monkeypatch.setattr(threads, "_requested", 1)  # the pool calls by the host's convention,
    cpu.cache_sizes()  # and so does CPU detection
    expected = CALLS[name]()
    for abi in ABIS:
        empty_cache()
        monkeypatch.setattr(cache, "Function", witnessed(abi, damage := np.zeros(3, np.int64)))
        with use_abi(ABIS[abi]), jitgen.trace() as kernels:
            np.testing.assert_equal(CALLS[name](), expected)
        assert {kernel.name for kernel in kernels} == {"witness"}
        assert damage.tolist() == [0, 0, 0], abi


@pytest.mark.linux
def test_the_witness_sees_damage():
    with use_abi(ABIS["windows"]):
        asm = Assembler("careless", SSE41, Slots)
    asm.MOV(gpr(6), 0)
    asm.MOVAPS(Register(Bank.VECTOR, 15, 16), Vectors(asm).zeros())
    asm.LDMXCSR(asm.constant((0x1F80).to_bytes(4, "little")))
    witnessed("windows", damage := np.zeros(3, np.int64))(asm.finish())(Slots())
    assert damage.all()


@pytest.mark.parametrize("isa", [SSE41, AVX2, AVX512_BF16], ids=repr)
@pytest.mark.parametrize("abi", CONVENTIONS)
@pytest.mark.parametrize("name", KERNELS)
def test_every_listed_kernel_restores_what_it_writes(name, abi, isa):
    with use_abi(ABIS[abi]):
        program = KERNELS[name].generate(isa).program
    _, gprs, vectors = CONVENTIONS[abi]
    kept = {iced.Register.RAX + n for n in gprs} | {iced.Register.ZMM0 + n for n in vectors}
    reads = iced.OpAccess.READ, iced.OpAccess.COND_READ
    factory, first_use, last_write = iced.InstructionInfoFactory(), {}, {}
    for _, instruction, code in program.instructions():
        used = factory.info(iced.Decoder(64, code).decode()).used_registers()
        for each in used if instruction.mnemonic != "VZEROUPPER" else ():
            register = iced.RegisterExt.full_register(each.register)
            first_use.setdefault(register, instruction)
            if each.access not in reads:
                last_write[register] = instruction
    for register in kept & last_write.keys():
        saving, restoring = first_use[register], last_write[register]
        if saving.mnemonic == "PUSH":
            assert restoring == ("POP", saving.operands)
        else:
            assert restoring == (saving.mnemonic, saving.operands[::-1])
            assert saving.operands[0].base == RSP

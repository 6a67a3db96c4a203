"""Random programs that hold more values than there are registers, against a Python interpreter."""

import random

import numpy as np
import pytest

from jitgen.asm.operands import RSP, TOUCH, Bank, Instruction, Memory, Register, gpr
from jitgen.dtypes import S32
from jitgen.simd.vectors import Vectors
from tests.asm.building import assembler, finish

INTEGERS, VECTORS, MASKS = 20, 36, 9
SIMPLE = ["add", "multiply", "shift", "divide", "exchange", "least", "lookup"]
SIMPLE += ["vector", "accumulate", "broadcast", "compare", "choose", "copy"]
BLOCKS = ["repeat", "range", "until", "branch", "temporary"]


def random_block(rng, depth, calls):
    """Steps as (kind, three operand choices, two nested blocks)."""
    steps = []
    for _ in range(rng.randint(2, 5) if depth else 14):
        kind = rng.choice(BLOCKS if depth < 3 and rng.random() < 0.3 else SIMPLE + ["call"] * calls)
        nested = [random_block(rng, depth + 1, calls) if kind in BLOCKS else [] for _ in range(2)]
        steps.append((kind, [rng.randrange(1000) for _ in range(3)], *nested))
    return steps


def pick(values, choices):
    return [choice % len(values) for choice in choices]


def emit(steps, v, ints, vecs, masks):
    asm = v.asm
    for kind, choices, body, other in steps:
        a, b, c = (ints[index] for index in pick(ints, choices))
        x, y, z = (vecs[index] for index in pick(vecs, choices))
        mask = masks[choices[0] % len(masks)]
        state = v, ints, vecs, masks
        match kind:
            case "add":
                a += b - c
            case "multiply":
                a.set(b * c + 1)
            case "shift":
                a.set(b >> (c & 7))
            case "divide":
                quotient, remainder = divmod(b & 0xFFFFFF, (c & 63) + 1)
                a += quotient * remainder
            case "exchange":
                asm.XCHG(a, b)
            case "least":
                a.set_if(b < c, b)
            case "lookup":
                a.set(asm.args.a.at(b & 7, 8))
            case "call":
                asm.call(asm.args["c"], asm.argument_address)
            case "vector":
                x.set(y * z + x)
            case "accumulate":
                x -= y
            case "broadcast":
                x += v.broadcast(a)
            case "compare":
                asm.emit("KMOVQ" if v.isa.avx512 else "VMOVAPS"[not v.isa.avx :], mask, y < z)
            case "choose":
                x.set(v.where(mask, y, z))
            case "copy":
                x.set(y)
            case "repeat":
                with asm.repeat(a & 3):
                    emit(body, *state)
            case "range":
                for index in asm.range(0, 2):
                    a += index
                    emit(body, *state)
            case "until":
                trips = asm.integer(0)
                with asm.loop() as loop:
                    emit(body, *state)
                    loop.exit_if(trips == 1)
                    emit(other, *state)
                    trips += 1
            case "branch":
                with asm.when(a < b):
                    emit(body, *state)
                with asm.otherwise():
                    emit(other, *state)
            case "temporary":
                emit(body, v, [*ints, held := b + c], [*vecs, kept := y + z], masks)
                a += held
                x += kept


def interpret(steps, table, ints, vecs, masks):
    """Every value is an array, changed in place as a register is."""
    for kind, choices, body, other in steps:
        a, b, c = (ints[index] for index in pick(ints, choices))
        x, y, z = (vecs[index] for index in pick(vecs, choices))
        mask = masks[choices[0] % len(masks)]
        state = table, ints, vecs, masks
        match kind:
            case "add":
                a += b - c
            case "multiply":
                a[:] = b * c + 1
            case "shift":
                a[:] = b >> (c & 7)
            case "divide":
                a += np.multiply(*divmod(b & 0xFFFFFF, (c & 63) + 1))
            case "exchange":
                a[0], b[0] = b[0], a[0]
            case "least":
                a[:] = np.where(b < c, b, a)
            case "lookup":
                a[:] = table[b & 7]
            case "vector":
                x += y * z
            case "accumulate":
                x -= y
            case "broadcast":
                x += a.astype(np.int32)
            case "compare":
                mask[:] = y < z
            case "choose":
                x[:] = np.where(mask, y, z)
            case "copy":
                x[:] = y
            case "repeat":
                for _ in range(a[0] & 3):
                    interpret(body, *state)
            case "range":
                for index in range(2):
                    a += index
                    interpret(body, *state)
            case "until":
                interpret(body + other + body, *state)
            case "branch":
                interpret(body if a < b else other, *state)
            case "temporary":
                interpret(body, table, [*ints, held := b + c], [*vecs, kept := y + z], masks)
                a += held
                x += kept


def clobbering_function():
    """A callee that overwrites every register that the ABI lets it."""
    v = Vectors(asm := assembler())
    for number in asm.abi.volatile_gprs:
        asm.MOV(gpr(number), -1)
    for number in range(v.isa.vector_registers):
        asm.simd("MOVAPS", Register(Bank.VECTOR, number, v.width), v.constant(-1))
    for number in range(8) if v.isa.avx512 else ():
        asm.KXORQ(*[Register(Bank.MASK, number, 8)] * 3)
    return finish(asm).function


def spilled_banks(program):
    return {
        statement.operands[1].bank
        for _, statement, _ in program.statements()
        if type(statement) is Instruction
        and [type(operand) for operand in statement.operands] == [Memory, Register]
        and statement.operands[0].base == RSP
    }


@pytest.mark.parametrize("isa", ["sse41", "avx", "avx2", "avx512"], indirect=True)
def test_random_programs(isa, fuzz):
    callee, spilled = clobbering_function(), set()
    for seed in range(300 if fuzz else 12):
        rng, data = random.Random(seed), np.random.default_rng(seed)
        steps = random_block(rng, 0, calls=seed % 3 == 0)
        counts = [n if seed % 2 else rng.randint(1, n) for n in (INTEGERS, VECTORS, MASKS)]
        v = Vectors(asm := assembler(), S32)
        integers = data.integers(-(2**63), 2**63, (INTEGERS, 1))
        vectors = data.integers(-(2**31), 2**31, (VECTORS + MASKS, v.lanes), np.int32)

        ints = [asm.integer(asm.args.a.at(n, 8)) for n in range(counts[0])]
        vecs = [v.load(asm.args.b.at(n, v.width)) for n in range(counts[1])]
        masks = [v.load(asm.args.b.at(VECTORS + n, v.width)) < 0 for n in range(counts[2])]
        emit(steps, v, ints, vecs, masks)
        for n, value in enumerate(ints):
            asm.MOV(asm.args.a.at(n, 8), value)
        for n, value in enumerate(vecs):
            v.store(asm.args.b.at(n, v.width), value)
        for n, mask in enumerate(masks):
            v.store(asm.args.b.at(VECTORS + n, v.width), v.where(mask, 1, 0))

        want_integers, want_vectors = integers.copy(), vectors.copy()
        truths = vectors[VECTORS:][: counts[2]] < 0
        held = want_integers[: counts[0]], want_vectors[: counts[1]], truths
        interpret(steps, integers[:, 0], *map(list, held))
        want_vectors[VECTORS:][: counts[2]] = truths
        (run := finish(asm))(integers, vectors, callee.address)
        assert (integers == want_integers).all() and (vectors == want_vectors).all(), seed
        spilled |= spilled_banks(run.function.program)
    assert spilled == {Bank.GPR, Bank.VECTOR} | ({Bank.MASK} if isa == "avx512" else set())


def test_a_hot_loop_keeps_its_registers_while_cold_values_spill(isa):
    v = Vectors(asm := assembler())
    source = asm.args.a
    cold = [v.load(source.at(n, v.width)) for n in range(40)]
    hot = [v.zeros() for _ in range(12)]
    with asm.repeat(asm.args.b, "hot"):
        for value in hot:
            value += v.load(source.at())
    v.store(source.at(), sum(cold + hot))
    before, _, rest = asm.finish().program.asm.partition("hot:")
    assert "rsp" in before and "rsp" not in rest.partition("hot")[0]


def test_an_instruction_that_needs_too_many_registers_is_refused():
    asm = assembler()
    asm.emit(TOUCH, *[asm.integer(n) for n in range(16)])
    with pytest.raises(ValueError, match="more registers"):
        asm.finish()

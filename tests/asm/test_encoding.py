import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitgen.asm.encoding import encoder as encoder_module
from jitgen.asm.encoding import encoder_name
from jitgen.asm.encoding.encoder import Encoder
from jitgen.asm.encoding.syntax import describe
from jitgen.asm.linker import link
from jitgen.asm.operands import RAX, RBX, RCX, RDI, RSP, Label, Masked, Memory, gpr
from jitgen.isa import AVX, AVX2, AVX2_VNNI, AVX512, AVX512_BF16, AVX512_VNNI, SSE41
from tests.asm.random_instructions import draw, forms_on
from tests.asm.spelling import ENCODERS, k, op, xmm, ymm, zmm
from tests.decoding import assert_decodes_as_asked

EAX, CL, SIL = gpr(0, 4), gpr(1, 1), gpr(6, 1)
HERE = Label("here")
each_encoder = pytest.mark.parametrize("encoder", ENCODERS)


def named(value):
    return describe(value) if hasattr(value, "mnemonic") else None


def checked(instructions, isa=AVX512_BF16, encoder=None):
    program = link("test", isa, [HERE, *instructions], encoder=encoder)
    assert_decodes_as_asked(program)
    return program


def broadcast(base, displacement=0):
    return Memory(base, displacement, broadcast=True)


# The expected bytes are those of GNU as.
@each_encoder
@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (op("VADDPS", zmm(1), zmm(2), broadcast(RAX, 64)), "62f16c58584810"),
        (op("VCMPPS", k(1), zmm(1), zmm(2), 3), "62f17448c2ca03"),
        (op("IMUL", RAX, RBX, 128), "4869c380000000"),
        (op("IMUL", EAX, EAX, 255), "69c0ff000000"),
        (op("VMOVNTPS", Memory(RAX), xmm(16)), "62e17c082b00"),
        (op("VMOVNTPS", Memory(RAX), ymm(16)), "62e17c282b00"),
        (op("VSQRTPD", xmm(1), broadcast(RAX)), "62f1fd185108"),
        (op("MOV", gpr(4, 1), SIL), "4088f4"),  # spl: there is no way to write ah
        (op("XCHG", EAX, EAX), "87c0"),
        (op("VMOVUPS", Memory(HERE), zmm(1)), "62f17c48110df6ffffff"),
        (op("VCVTPS2PD", xmm(1), broadcast(RAX)), "62f17c185a08"),
        (op("MOV", RAX, Memory(RSP, np.int64(8))), "488b442408"),
        (op("LOCK XADD", Memory(RDI), RAX), "f0480fc107"),
        (op("VPDPBUSD", zmm(1), zmm(2), zmm(3)), "62f26d4850cb"),
        (op("VDPBF16PS", zmm(1), zmm(2), zmm(3)), "62f26e4852cb"),
    ],
    ids=named,
)
def test_what_peachpy_lacks_or_gets_wrong(instruction, expected, encoder):
    assert checked([instruction], encoder=encoder).code.hex() == expected


def sweep(isa, encoder, repeats):
    rng = random.Random(repeats)
    forms = list(forms_on(isa)) * repeats
    assert len(forms) > 1000
    checked([draw(rng, mnemonic, form, HERE) for mnemonic, form in forms], isa, encoder)


@each_encoder
def test_every_form_with_random_operands(encoder):
    sweep(AVX512_BF16, encoder, 2)


@pytest.mark.fuzz
@each_encoder
@pytest.mark.parametrize("isa", [SSE41, AVX, AVX2_VNNI, AVX512_BF16], ids=repr)
def test_every_form_many_times(isa, encoder):
    sweep(isa, encoder, 50)


@each_encoder
def test_immediates_at_every_boundary_are_right_or_refused(encoder):
    values = {
        sign * 2**bits + step
        for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
        for sign in (1, -1)
        for step in (-129, -128, -1, 0)
    }
    for size in (1, 2, 4, 8):
        bits, stored = 8 * size, min(8 * size, 32)
        heads = [
            (mnemonic, target)
            for mnemonic in ("ADD", "AND", "CMP", "TEST", "MOV")
            for target in (gpr(0, size), gpr(9, size), Memory(RAX, size=size))
        ]
        heads += [("IMUL", gpr(3, size), gpr(0, size))] * (size > 1) + [("PUSH",)] * (size == 8)
        for head in heads:
            half = 2 ** (bits if head in (("MOV", RAX), ("MOV", gpr(9))) else stored) // 2
            for value in values:
                if -half <= value < half or 2**bits - half <= value < 2**bits:
                    checked([op(*head, value)], encoder=encoder)
                else:
                    with pytest.raises(ValueError, match="no form takes"):
                        checked([op(*head, value)], encoder=encoder)


@each_encoder
def test_sizes_are_implied_and_numpy_integers_work(encoder):
    memory = Memory(RSP, np.int32(-24), RCX, np.uint8(4))
    instructions = [
        *(op(mnemonic, memory) for mnemonic in ("CALL", "JMP", "PUSH", "POP", "SETNZ", "LDMXCSR")),
        *(op(f"PREFETCH{hint}", memory.sized(64)) for hint in ("T0", "T1", "W", "NTA")),
        *(op(mnemonic) for mnemonic in ("CPUID", "XGETBV", "PAUSE", "CQO", "REP MOVSB", "RET")),
        op("LOCK CMPXCHG", memory, RBX),
        op("CMOVNGE", RAX, memory),
        op("SAL", RAX, CL),
        op("MOV", RBX, np.uint64(2**64 - 2**40)),
        op("ADD", RBX, np.int8(-77)),
        op("BLENDVPS", xmm(1), memory),
        op("BLENDVPS", xmm(1), xmm(2), xmm(0)),
    ]
    checked(instructions, SSE41, encoder)


@each_encoder
@pytest.mark.parametrize(("isa", "first_byte"), [(AVX2_VNNI, 0xC4), (AVX512_VNNI, 0x62)])
@pytest.mark.parametrize("mnemonic", ["VPDPBUSD", "VPDPWSSD"])
def test_vnni_follows_the_isa(mnemonic, isa, first_byte, encoder):
    assert checked([op(mnemonic, ymm(1), ymm(2), Memory(RAX))], isa, encoder).code[0] == first_byte


@each_encoder
@pytest.mark.parametrize(
    ("instruction", "isa", "feature"),
    [
        (op("VADDPS", xmm(0), xmm(1), xmm(2)), SSE41, "avx"),
        (op("PCMPGTQ", xmm(0), xmm(1)), SSE41, "sse4_2"),
        (op("VPADDD", ymm(0), ymm(1), ymm(2)), AVX, "avx2"),
        (op("VBROADCASTSS", ymm(0), xmm(1)), AVX, "avx2"),
        (op("VFMADD231PS", ymm(0), ymm(1), ymm(2)), AVX, "fma"),
        (op("VCVTPH2PS", ymm(0), xmm(1)), AVX, "f16c"),
        (op("VADDPS", xmm(16), xmm(1), xmm(2)), AVX2, "avx512f and avx512vl"),
        (op("VADDPS", Masked(ymm(0), k(1)), ymm(1), ymm(2)), AVX2, "avx512f and avx512vl"),
        (op("VADDPS", ymm(0), ymm(1), broadcast(RAX)), AVX2, "avx512f and avx512vl"),
        (op("KMOVW", k(1), EAX), AVX2, "avx512f"),
        (op("VPDPBUSD", ymm(0), ymm(1), ymm(2)), AVX2, "avx_vnni"),
        (op("VPDPBUSD", zmm(0), zmm(1), zmm(2)), AVX512, "avx512_vnni"),
        (op("VCVTNEPS2BF16", ymm(0), zmm(1)), AVX512_VNNI, "avx512_bf16"),
        (op("BZHI", RAX, RBX, RCX), AVX512_BF16, "bmi2"),
        (op("TZCNT", RAX, RBX), AVX512_BF16, "bmi1"),
    ],
    ids=named,
)
def test_refuses_what_the_isa_lacks(instruction, isa, feature, encoder):
    message = f"^test: cannot encode `{instruction.mnemonic} .*needs {feature}, .* the {isa} ISA"
    with pytest.raises(ValueError, match=message):
        link("test", isa, [instruction], encoder=encoder)


@each_encoder
@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (op("VMOVUPS", Masked(Memory(RAX), k(1), True), zmm(0)), "a store cannot zero"),
        (op("VMOVUPS", Masked(zmm(1), k(0), True), zmm(0)), "k1 to k7"),
        (op("VMOVUPS", Masked(zmm(1), k(0)), zmm(0)), "k1 to k7"),
        (op("VMOVUPS", zmm(1), Masked(zmm(0), k(1))), "no form takes"),
        (op("VCMPPS", Masked(k(1), k(2), True), zmm(0), zmm(1), 0), "no form takes"),
        (op("VMOVUPS", zmm(1), broadcast(RAX)), "no form takes"),
        (op("VMOVUPS", zmm(1), Memory(RAX, size=32)), "no form takes.*VMOVUPS zmm1"),
        (op("VGATHERDPS", zmm(1), Memory(RAX, 0, zmm(2))), "no form takes"),
        (op("VGATHERDPS", Masked(zmm(1), k(1)), Memory(RAX, 0, zmm(1))), "must all differ"),
        (op("BLENDVPS", xmm(1), xmm(2), xmm(3)), "no form takes"),
        (op("SHL", RAX, gpr(2, 1)), "no form takes"),
        (op("INC", Memory(RAX)), "1 or 2 or 4 or 8 bytes; give the memory operand a size"),
        (op("MOVZX", EAX, Memory(RAX)), "1 or 2 bytes"),
        (op("VCVTPD2PS", xmm(0), broadcast(RAX)), "load it into a register"),
        (op("LOCK XADD", RAX, RBX), "no LOCK prefix"),
        (op("REP RET"), "no REP prefix"),
        (op("vaddps", xmm(0), xmm(0), xmm(0)), "not an x86-64 mnemonic"),
        (op("INC", gpr(40)), "not a physical register"),
        (op("MOV", RAX, Memory(RAX, 2**31)), "32 signed bits"),
        (op("MOV", RAX, Memory(RAX, 0, RBX, 3)), "1, 2, 4 or 8"),
        (op("MOV", RAX, Memory(RAX, 0, RSP)), "not rsp"),
        (op("MOV", RAX, Memory(EAX)), "64-bit general register"),
        (op("MOV", RAX, Memory(HERE, 0, RBX)), "takes no index"),
        (op("MOV", RAX, HERE), "no form takes"),
    ],
    ids=named,
)
def test_refuses_invalid_forms(instruction, message, encoder):
    with pytest.raises(ValueError, match=message):
        link("test", AVX512, [HERE, instruction], encoder=encoder)


def test_refuses_an_operand_of_another_type():
    with pytest.raises(TypeError, match="`ADD rax, 1.5`.*must be an integer"):
        link("test", AVX2, [op("ADD", RAX, 1.5)])


def test_peachpy_encodes_nearly_every_form_where_it_is_bundled():
    rng, encoder = random.Random(0), Encoder(AVX2, encoder_name())
    used = [encoder.encode(draw(rng, *form, HERE)).encoder for form in forms_on(AVX2)]
    assert used.count(encoder_name()) > 0.95 * len(used)


def test_iced_takes_over_where_peachpy_is_absent():
    script = """
import sys
sys.modules["jitgen._peachpy"] = None
from jitgen.asm.linker import link
from jitgen.isa import AVX2
from jitgen.asm.operands import Instruction
assert "iced_x86" not in sys.modules
program = link("test", AVX2, [Instruction("RET")])
print(program.encoder, program.code.hex())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "iced c3\n"


def test_the_memo_is_bounded_and_shared_by_threads(monkeypatch):
    monkeypatch.setattr(encoder_module, "_MEMO_LIMIT", 50)
    encoder = Encoder(AVX2, encoder_name())
    loads = [op("MOV", RAX, Memory(RBX, 1000 + offset)) for offset in range(500)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [encoder.encode(each).code for each in loads], range(4)))
    expected = [b"\x48\x8b\x83" + (1000 + offset).to_bytes(4, "little") for offset in range(500)]
    assert results == [expected] * 4
    assert len(encoder.memo) <= 54


@pytest.mark.parametrize(
    ("asked", "emitted"),
    [
        (op("ADD", RAX, RBX), op("SUB", RAX, RBX)),
        (op("ADD", RAX, RBX), op("ADD", RBX, RAX)),
        (op("ADD", RAX, 255), op("ADD", RAX, -1)),
        (op("XCHG", RBX, RCX), op("XCHG", RBX, RDI)),
        (op("LOCK XADD", Memory(RAX), RBX), op("XADD", Memory(RAX), RBX)),
        (op("MOV", RAX, Memory(RAX, 64)), op("MOV", RAX, Memory(RAX, 4))),
        (op("MOV", RAX, Memory(HERE, 4)), op("MOV", RAX, Memory(HERE))),
        (op("INC", Memory(RAX, size=4)), op("INC", Memory(RAX, size=8))),
        (op("VSQRTPS", zmm(0), broadcast(RAX)), op("VSQRTPS", zmm(0), Memory(RAX))),
        (op("VSQRTPS", zmm(0), zmm(1)), op("VSQRTPS", Masked(zmm(0), k(1)), zmm(1))),
    ],
    ids=named,
)
def test_the_decoding_check_notices_a_difference(asked, emitted):
    program = checked([emitted])
    program.statements = lambda: [(0, HERE, b""), (0, asked, program.code)]
    with pytest.raises(AssertionError, match="wrong"):
        assert_decodes_as_asked(program)


def test_the_decoding_check_notices_a_missing_feature():
    program = checked([op("VPADDD", ymm(0), ymm(0), ymm(0))])
    program.isa = "avx"
    with pytest.raises(AssertionError, match="wrong ISA"):
        assert_decodes_as_asked(program)

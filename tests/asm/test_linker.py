import random

import iced_x86 as iced
import pytest

from jitgen.asm.encoding import encoder_name
from jitgen.asm.linker import link
from jitgen.asm.operands import RAX, Align, Comment, Data, Label, Masked, Memory
from jitgen.isa import AVX2, AVX512
from tests.asm.spelling import ENCODERS, k, op, ymm, zmm
from tests.decoding import SPELLINGS, assert_decodes_as_asked

NOP, RET = op("NOP"), op("RET")
A = Label("a")
each_encoder = pytest.mark.parametrize("encoder", ENCODERS)


def checked(statements, isa=AVX2, encoder=None):
    program = link("test", isa, statements, encoder=encoder)
    assert_decodes_as_asked(program)
    return program


def test_a_program_describes_itself():
    program = checked([Comment("start"), NOP, A, RET, Data(b"abc")])
    assert (program.name, program.isa, program.encoder) == ("test", "avx2", encoder_name())
    assert program.code == b"\x90\xc3abc"
    assert list(program.instructions()) == [(0, NOP, b"\x90"), (1, RET, b"\xc3")]
    assert repr(program) == "<Program test for avx2, 5 bytes>"


@each_encoder
@pytest.mark.parametrize("jump", ["JMP", *(name for name in SPELLINGS if name.startswith("J"))])
def test_a_jump_is_short_exactly_where_it_reaches(jump, encoder):
    near = 5 if jump == "JMP" else 6
    for gap, size in ((127, 2), (128, near)):
        assert len(checked([op(jump, A), *[NOP] * gap, A], encoder=encoder).code) == gap + size
    for gap, size in ((126, 2), (127, near)):
        assert len(checked([A, *[NOP] * gap, op(jump, A)], encoder=encoder).code) == gap + size


def test_one_long_jump_can_lengthen_another():
    far = Label("far")
    program = checked([op("JZ", A), op("JZ", far), *[NOP] * 125, A, *[NOP] * 10, far])
    assert len(program.code) == 6 + 6 + 135


@each_encoder
def test_tangles_of_jumps_calls_and_alignments(encoder):
    rng = random.Random(0)
    for _ in range(30):
        labels = [Label("same") for _ in range(10)]
        statements = [*labels, *[op("ADD", RAX, 1000)] * 40]
        statements += [op(rng.choice(["JMP", "JL", "CALL"]), rng.choice(labels)) for _ in range(30)]
        statements += [op("LEA", RAX, Memory(label, 3)) for label in labels[:3]]
        statements += [Align(2 ** rng.randrange(7)) for _ in range(5)]
        rng.shuffle(statements)
        checked([*statements, RET], encoder=encoder)


@each_encoder
def test_code_is_padded_with_few_nops(encoder):
    for used in range(1, 65):
        code = checked([*[RET] * used, Align(64), RET], encoder=encoder).code
        padding = list(iced.Decoder(64, code[used:-1]))
        assert len(code) == 65
        assert all(each.mnemonic == iced.Mnemonic.NOP for each in padding)
        assert len(padding) <= (64 - used) // 9 + 2


@each_encoder
def test_labels_are_addressed_from_the_end_of_the_instruction(encoder):
    table = bytes(range(128))
    statements = [
        op("VMOVUPS", ymm(0), Memory(A)),
        op("VMOVUPS", ymm(0), Memory(A)),
        op("VCMPPS", k(1), zmm(0), Memory(A, 4, broadcast=True), 1),
        op("CMP", Memory(A, 8, size=4), 100_000),
        op("VMOVUPS", Masked(Memory(A, 64), k(1)), zmm(0)),
    ]
    assert checked([*statements, Align(64), A, Data(table)], AVX512, encoder).code[64:] == table


def test_programs_share_equal_instructions():
    first, second = (checked([op("ADD", RAX, 12345)]) for _ in range(2))
    assert next(first.instructions())[1] is next(second.instructions())[1]


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ([op("JMP", A)], "label a is used but never placed"),
        ([op("LEA", RAX, Memory(A))], "label a is used but never placed"),
        ([A, NOP, A], "label a is placed twice"),
        ([Align(128)], "power of two up to 64; got 128"),
        ([Align(24)], "power of two up to 64; got 24"),
        ([A, *[NOP] * 200, op("JRCXZ", A)], "`JRCXZ a` reaches only 127 bytes"),
        ([A, op("INC", A)], "no form takes"),
        ([A, op("LEA", RAX, Memory(A, 2**32))], "the limit is 2 GiB"),
    ],
)
def test_refuses_a_malformed_program(statements, message):
    with pytest.raises(ValueError, match=f"^test: .*{message}"):
        link("test", AVX2, statements)


def test_refuses_other_objects_and_encoders():
    with pytest.raises(TypeError, match="'ret' is not a statement"):
        link("test", AVX2, ["ret"])
    with pytest.raises(ValueError, match="encoder must be 'iced'.*; got 'nasm'"):
        link("test", AVX2, [RET], encoder="nasm")

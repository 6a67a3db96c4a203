import random
import re
import subprocess

import iced_x86 as iced
import pytest

from jitgen.asm.linker import link
from jitgen.asm.operands import RAX, RDI, Align, Comment, Data, Label, Masked, Memory
from jitgen.isa import AVX2_VNNI, AVX512_BF16, SSE41
from jitgen.kernels.catalog import KERNELS
from tests.asm.random_instructions import draw, forms_on
from tests.asm.spelling import k, op, ymm, zmm


def example():
    first, second, table = Label("loop"), Label("loop"), Label("1.0 f32")
    statements = [
        Comment("two\nlines"),
        first,
        op("VADDPS", Masked(zmm(1), k(1), True), zmm(2), Memory(table, 4, broadcast=True)),
        op("VPDPBUSD", ymm(1), ymm(2), Memory(RDI, -32)),
        Align(32),
        second,
        op("ADD", RAX, -16),
        op("JNZ", second),
        op("JMP", first),
        table,
        Data(bytes.fromhex("0000803f 00000040")),
        Data(b"\x01\x02"),
    ]
    return link("my-kernel", AVX512_BF16, statements)


def test_the_listing_has_offsets_labels_comments_and_data():
    assert example().asm.splitlines() == [
        "; my-kernel for avx512_bf16, 50 bytes",
        "        ; two",
        "        ; lines",
        "        ; loop: 3 instructions, 1 multiply-add, 2 loads, 0 stores, 0 spills, 1 inner loop",
        "loop:",
        "  0000  vaddps zmm1{k1}{z}, zmm2, dword bcst [rip+_1_0_f32+0x4]",
        "  000a  vpdpbusd ymm1, ymm2, ymmword ptr [rdi-0x20]",
        "  0011  align 32",
        "        ; loop: 2 instructions, 0 multiply-adds, 0 loads, 0 stores, 0 spills",
        "loop.2:",
        "  0020  add rax, -0x10",
        "  0024  jnz loop.2",
        "  0026  jmp loop",
        "_1_0_f32:",
        "  0028  dd 0x3f800000, 0x40000000",
        "  0030  db 0x01, 0x02",
    ]


def assemble(program, folder):
    (folder / "k.s").write_text(program.gas)
    subprocess.run(["as", "--64", "--fatal-warnings", "k.s", "-o", "k.o"], cwd=folder, check=True)
    subprocess.run(["objcopy", "-Obinary", "-j.text", "k.o", "k.bin"], cwd=folder, check=True)
    return (folder / "k.bin").read_bytes()


@pytest.mark.linux
def test_gnu_as_builds_the_same_code_under_a_global_symbol(tmp_path):
    program = example()
    code = assemble(program, tmp_path)
    assert (code[:0x11], code[0x20:]) == (program.code[:0x11], program.code[0x20:])
    assert subprocess.check_output(["nm", tmp_path / "k.o"], text=True).split()[1:] == [
        "T",
        "my_kernel",
    ]


def meaning(decoded):
    """What an instruction does and needs, whichever of its equivalent encodings it has."""
    text = f"{decoded:fM}"
    if re.fullmatch(r"xchg (r?ax),\1", text):
        return meaning(iced.Decoder(64, b"\x90").decode())
    words = text.replace(",", " ").split()
    if re.search("movmsk|pextr[bw]|pinsr[bw]|extractps", words[0]):
        # A 64-bit register means no more here than its lower half, which GNU as prefers.
        words = [re.sub(r"^r(\d+)$", r"r\1d", re.sub(r"^r(\D\D)$", r"e\1", each)) for each in words]
    if words[0] == "xchg":
        words.sort()
    return words, decoded.encoding, decoded.cpuid_features()


@pytest.mark.parametrize("isa", [AVX2_VNNI, AVX512_BF16], ids=repr)
@pytest.mark.linux
def test_gnu_as_agrees_on_every_form(isa, tmp_path):
    rng, start = random.Random(0), Label("start")
    instructions = [draw(rng, mnemonic, form, start) for mnemonic, form in forms_on(isa)]
    program = link("sweep", isa, [start, *instructions])
    theirs = map(meaning, iced.Decoder(64, assemble(program, tmp_path)))
    ours = map(meaning, iced.Decoder(64, program.code))
    assert [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]] == []


@pytest.mark.parametrize("isa", [SSE41, AVX2_VNNI, AVX512_BF16], ids=repr)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.linux
def test_gnu_as_agrees_on_every_listed_kernel(name, isa, tmp_path):
    def meanings(code):
        """Up to the constants. Distances and padding depend on the encodings chosen."""
        for decoded in iced.Decoder(64, code):
            if decoded.mnemonic == iced.Mnemonic.RET:
                return
            if decoded.is_ip_rel_memory_operand:
                place, size = (
                    decoded.memory_displacement,
                    iced.MemorySizeExt.size(decoded.memory_size),
                )
                yield code[place : place + size]
                decoded.memory_displacement = 0
            if decoded.op0_kind == iced.OpKind.NEAR_BRANCH64:
                yield (
                    decoded.mnemonic,
                    iced.Decoder(64, code[decoded.near_branch64 :]).decode().mnemonic,
                )
            elif decoded.mnemonic != iced.Mnemonic.NOP:
                yield meaning(decoded)

    program = KERNELS[name].generate(isa).program
    assert list(meanings(assemble(program, tmp_path))) == list(meanings(program.code))

"""Listings of linked code. The text is a disassembly of the bytes, with the source's labels."""

import re
import struct
from collections.abc import Iterator, Sequence

import iced_x86 as iced

from jitgen.asm.encoding.forms import features_of
from jitgen.asm.encoding.syntax import memory_of
from jitgen.asm.operands import Align, Comment, Data, Instruction, Label
from jitgen.asm.program import PlacedStatement

_DATA_ROW_BYTES = 32


def intel_listing(name: str, isa: str, statements: Sequence[PlacedStatement]) -> str:
    labels = _label_names(statements)
    formatter = _formatter(iced.Formatter(iced.FormatterSyntax.MASM))
    formatter.memory_size_options = iced.MemorySizeOptions.ALWAYS
    lines = [f"; {name} for {isa}, {sum(len(code) for _, _, code in statements)} bytes"]
    for offset, statement, code in statements:
        match statement:
            case Label():
                lines.append(f"{labels[statement]}:")
            case Comment(text):
                lines += [f"        ; {line}" for line in text.splitlines()]
            case Align(boundary) if code:
                lines.append(f"  {offset:04x}  align {boundary}")
            case Data():
                for start, row in _data_rows(code, "dd", "db"):
                    lines.append(f"  {offset + start:04x}  {row}")
            case Instruction():
                text = _disassemble(formatter, statement, code, labels)
                lines.append(f"  {offset:04x}  {text}")
    return "\n".join(lines) + "\n"


def gas_source(name: str, isa: str, statements: Sequence[PlacedStatement]) -> str:
    """In AT&T syntax, where no label can be mistaken for a register or an operator."""
    labels = {label: ".L" + text for label, text in _label_names(statements).items()}
    formatter = _formatter(iced.Formatter(iced.FormatterSyntax.GAS))
    symbol = _identifier(name)
    lines = [f"# {symbol} for {isa}", "\t.text", "\t.balign 64", f"\t.globl {symbol}"]
    lines += [f"\t.type {symbol}, @function", f"{symbol}:"]
    for _, statement, code in statements:
        match statement:
            case Label():
                lines.append(f"{labels[statement]}:")
            case Comment(text):
                lines += [f"\t# {line}" for line in text.splitlines()]
            case Align(boundary):
                lines.append(f"\t.balign {boundary}")
            case Data():
                lines += [f"\t{row}" for _, row in _data_rows(code, ".long", ".byte")]
            case Instruction():
                lines.append(f"\t{_disassemble(formatter, statement, code, labels)}")
    lines += [f"\t.size {symbol}, . - {symbol}", '\t.section .note.GNU-stack, "", @progbits']
    return "\n".join(lines) + "\n"


def _formatter(formatter: iced.Formatter) -> iced.Formatter:
    formatter.hex_prefix, formatter.hex_suffix = "0x", ""
    formatter.uppercase_hex = False
    formatter.space_after_operand_separator = True
    formatter.rip_relative_addresses = True
    formatter.use_pseudo_ops = False
    return formatter


def _disassemble(
    formatter: iced.Formatter, instruction: Instruction, code: bytes, labels: dict[Label, str]
) -> str:
    match instruction.operands:
        case (Label() as target,):
            return f"{instruction.mnemonic.lower()} {labels[target]}"
    decoded = iced.Decoder(64, code).decode()
    formatter.signed_immediate_operands = any(
        isinstance(operand, int) and operand < 0 for operand in instruction.operands[-1:]
    )
    text = formatter.format(decoded)
    memory = memory_of(instruction.operands)
    if memory is not None and isinstance(memory.base, Label):
        place = labels[memory.base] + (f"{memory.displacement:+#x}" if memory.displacement else "")
        text = re.sub(r"\[rip[^]]*]", f"[rip+{place}]", text)
        text = re.sub(r"[-\w]*\(%rip\)", f"{place}(%rip)", text)
    # These came to VEX after EVEX, which is therefore what an assembler picks unless told.
    return "{vex} " + text if "avx_vnni" in features_of(decoded.code) else text


def _identifier(name: str) -> str:
    text = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return text if text and not text[0].isdigit() else "_" + text


def _label_names(statements: Sequence[PlacedStatement]) -> dict[Label, str]:
    """A distinct name for each label: the second `loop` is `loop.2`."""
    names = {}
    counts: dict[str, int] = {}
    for _, statement, _ in statements:
        if isinstance(statement, Label):
            name = _identifier(statement.name)
            counts[name] = counts.get(name, 0) + 1
            names[statement] = name if counts[name] == 1 else f"{name}.{counts[name]}"
    return names


def _data_rows(content: bytes, dwords: str, single_bytes: str) -> Iterator[tuple[int, str]]:
    for start in range(0, len(content), _DATA_ROW_BYTES):
        row = content[start : start + _DATA_ROW_BYTES]
        if len(row) % 4:
            yield start, f"{single_bytes} {', '.join(f'{byte:#04x}' for byte in row)}"
        else:
            values = (f"{value:#010x}" for (value,) in struct.iter_unpack("<I", row))
            yield start, f"{dwords} {', '.join(values)}"

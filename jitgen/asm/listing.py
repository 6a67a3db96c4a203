"""Listings of linked code. The text is a disassembly of the bytes, with the source's labels."""

import linecache
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import iced_x86 as iced

from jitgen.asm.encoding.forms import features_of
from jitgen.asm.encoding.syntax import memory_of
from jitgen.asm.loop_summary import loops_of
from jitgen.asm.operands import Align, Comment, Data, Instruction, Label, Note
from jitgen.asm.program import PlacedStatement, Program
from jitgen.origins import Origin

FORMATS = "asm", "gas", "html", "bin"

_DATA_ROW_BYTES = 32
_REMARK_COLUMN = 62


class Line(NamedTuple):
    kind: str  # "label", "loop", "comment", "source", or "" for code and data
    text: str
    remark: str = ""
    origin: Origin | None = None


def render(programs: Sequence[Program], format: str) -> str | bytes:
    """Several programs follow one another, but for HTML, which has a column for each ISA level."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    if format == "html":
        from jitgen.asm.page import html_page

        return html_page(programs)
    if format == "asm":
        return "\n".join(program.asm for program in programs)
    if format == "gas":
        return "\n".join(gas_source(each, f"_{n}" * (n > 0)) for n, each in enumerate(programs))
    if len(programs) != 1:
        names = ", ".join(f"{program.name} for {program.isa}" for program in programs)
        raise ValueError(f"raw code is that of one kernel; got {len(programs)}: {names}")
    return programs[0].code


def intel_listing(program: Program) -> str:
    return "".join(_joined(line, ";") for line in intel_lines(program))


def intel_lines(program: Program) -> Iterator[Line]:
    statements = list(program.statements())
    labels, loops = _label_names(statements), {loop.first: loop for loop in loops_of(statements)}
    formatter = _formatter(iced.Formatter(iced.FormatterSyntax.MASM))
    formatter.memory_size_options = iced.MemorySizeOptions.ALWAYS
    yield Line("label", f"; {_one_line(program.name)} for {program.isa}, {len(program.code)} bytes")
    for position, (offset, statement, code), note, source in _annotated(statements):
        match statement:
            case Label():
                if position in loops:
                    yield Line("loop", f"        ; {_one_line(loops[position])}")
                yield Line("label", f"{labels[statement]}:")
            case Comment(text):
                yield from (Line("comment", f"        ; {line}") for line in text.splitlines())
            case Align(boundary) if code:
                yield Line("", f"  {offset:04x}  align {boundary}")
            case Data():
                for start, row in _data_rows(code, "dd", "db"):
                    yield Line("", f"  {offset + start:04x}  {row}")
            case Instruction():
                if source:
                    yield Line("source", f"        ; {source}", origin=note.origin)
                text = _disassemble(formatter, statement, code, labels)
                yield Line("", f"  {offset:04x}  {text}", *note)


def gas_source(program: Program, suffix: str = "") -> str:
    """In AT&T syntax, where no label can be mistaken for a register or an operator.

    Each innermost loop is a region for llvm-mca. A `suffix` keeps programs in one file apart.
    """
    statements = list(program.statements())
    labels = {label: f".L{suffix}{text}" for label, text in _label_names(statements).items()}
    loops = {loop.first: loop for loop in loops_of(statements)}
    regions = {loop.last: first for first, loop in loops.items() if not loop.inner_loops}
    formatter = _formatter(iced.Formatter(iced.FormatterSyntax.GAS))
    symbol = _identifier(program.name) + suffix

    def region(first: int) -> str:
        label = statements[first][1]
        assert isinstance(label, Label)
        return labels[label].removeprefix(".L")

    lines = [f"# {symbol} for {program.isa}", "\t.text", "\t.balign 64", f"\t.globl {symbol}"]
    lines += [f"\t.type {symbol}, @function", f"{symbol}:"]
    for position, (_, statement, code), note, source in _annotated(statements):
        match statement:
            case Label():
                if position in loops:
                    lines.append(f"\t# {_one_line(loops[position])}")
                if position in regions.values():
                    lines.append(f"\t# LLVM-MCA-BEGIN {region(position)}")
                lines.append(f"{labels[statement]}:")
            case Comment(text):  # llvm-mca takes a comment that starts with its name for an order
                lines += [f"\t# {'- ' * ('LLVM-MCA' in s)}{s}" for s in text.splitlines()]
            case Align(boundary):
                lines.append(f"\t.balign {boundary}")
            case Data():
                lines += [f"\t{row}" for _, row in _data_rows(code, ".long", ".byte")]
            case Instruction():
                lines += [f"\t# line {source}"] * bool(source)
                text = f"\t{_disassemble(formatter, statement, code, labels)}"
                lines.append(_joined(Line("", text, note.text), "#").rstrip())
                if position in regions:
                    lines.append(f"\t# LLVM-MCA-END {region(regions[position])}")
    lines += [f"\t.size {symbol}, . - {symbol}", '\t.section .note.GNU-stack, "", @progbits']
    return "\n".join(lines) + "\n"


def _annotated(
    statements: Sequence[PlacedStatement],
) -> Iterator[tuple[int, PlacedStatement, Note, str]]:
    """Each statement with its position and note, and the source line if that is a new one."""
    shown = None
    for position, placed in enumerate(statements):
        following = statements[position + 1][1] if position + 1 < len(statements) else None
        note, source = following if isinstance(following, Note) else Note(), ""
        if note.origin and note.origin != shown:
            shown = note.origin
            source = f"{shown.line}: {_one_line(linecache.getline(*shown))}"
        elif isinstance(placed[1], Label):
            shown = None
        yield position, placed, note, source


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _joined(line: Line, mark: str) -> str:
    return (
        f"{line.text:<{_REMARK_COLUMN}} {mark} {line.remark}\n" if line.remark else f"{line.text}\n"
    )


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

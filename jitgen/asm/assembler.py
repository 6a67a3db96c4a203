"""The assembler: arguments, structured control flow, and the passes that finish a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitgen.asm.abi import MOST_ARGUMENTS, active_abi
from jitgen.asm.arguments import ArgumentType, layout, offset_of
from jitgen.asm.builder import Builder
from jitgen.asm.carrying import checked_body
from jitgen.asm.frames import entry_and_exit, outgoing
from jitgen.asm.operands import (
    RAX,
    TOUCH,
    Align,
    Bank,
    Data,
    Instruction,
    Label,
    Memory,
    Register,
    Statement,
    gpr,
)
from jitgen.asm.program import Kernel as Kernel
from jitgen.asm.scalars import Condition, Int, Integer, Source
from jitgen.isa import Isa

_MXCSR_FLUSH_TO_ZERO = 0x9FC0  # FTZ and DAZ, round to nearest, all exceptions masked
_CALLEE = gpr(11)  # volatile, and no argument, in both conventions


class Loop(NamedTuple):
    top: Label
    end: Label

    def exit_if(self, condition: Condition) -> None:
        condition.jump_to(self.end)


class Arguments:
    """`args.rows` loads a field into a new register; `args["rows"]` is its place in memory."""

    def __init__(self, declared: ArgumentType, address: Int) -> None:
        self._declared, self._address = declared, address

    def __getitem__(self, field: str) -> Memory:
        place = self._address.at(offset_of(self._declared, field))
        self._address.builder.field_names[place[:2]] = field
        return place

    def __getattr__(self, field: str) -> Int:
        return Int(self._address.builder, self[field])


class Assembler(Builder):
    """Builds one kernel. Emit its body, then call `finish`."""

    def __init__(
        self,
        name: str,
        isa: Isa,
        arguments: ArgumentType,
        *,
        flush_subnormals: bool = False,
        more_arguments: int = 0,
    ) -> None:
        super().__init__(isa)
        self.name, self.abi, self.flush_subnormals = name, active_abi.get(), flush_subnormals
        self._arguments = arguments
        self._skipped: Label | None = None
        # Up to three, of a function that another library calls.
        self.more_arguments = [self.local(8) for _ in range(more_arguments)]
        for slot, number in zip(self.more_arguments, self.abi.argument_gprs[1:]):
            self.MOV(slot, gpr(number))
        self.argument_address = Int(self)
        self.MOV(self.argument_address, outgoing(self.abi, 0))
        self.args = Arguments(arguments, self.argument_address)
        if flush_subnormals:
            self._caller_mxcsr = self.local(4)
            self.simd("STMXCSR", self._caller_mxcsr)
            mode = self.constant(_MXCSR_FLUSH_TO_ZERO.to_bytes(4, "little"), "flush_subnormals")
            self.simd("LDMXCSR", mode)

    def integer(self, value: Source | None = None) -> Int:
        """A new integer register that starts as a number, another register or 8 bytes of memory."""
        return Int(self, value)

    def address_of(self, memory: Memory) -> Int:
        address = Int(self)
        self.LEA(address, memory)
        return address

    @contextmanager
    def when(self, condition: Condition, name: str = "endif") -> Iterator[None]:
        skip = Label(name)
        (~condition).jump_to(skip)
        yield
        self.place(skip)
        self._skipped = skip

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` block just closed."""
        skip, end = self._skipped, Label("endif")
        if skip is None or self.statements[-1] is not skip:
            raise ValueError("otherwise() must directly follow a when() block")
        skip.name = "else"
        self.statements.pop()
        self.JMP(end)
        self.place(skip)
        yield
        self.place(end)

    def switch(self, value: Int, cases: Sequence[int], name: str = "case") -> Iterator[int]:
        """Run a `for` body once per case. The last case takes every other value too."""
        end = Label(f"{name}_end")
        for case in cases[:-1]:
            with self.when(value == case, f"not_{name}_{case}"):
                yield case
                self.JMP(end)
        yield cases[-1]
        self.place(end)

    @contextmanager
    def loop(self, name: str = "loop") -> Iterator[Loop]:
        """A loop that runs until an `exit_if`."""
        loop = Loop(Label(name), Label(f"{name}_end"))
        self.place(loop.top)
        start = len(self.statements)
        with checked_body(self):
            yield loop
        body = self.statements[start:]
        if not any(_jumps_out(statement, body) for statement in body):
            raise ValueError("this loop would never end; leave it with `loop.exit_if(condition)`")
        self.JMP(loop.top)
        self.place(loop.end)

    @contextmanager
    def repeat(self, count: Integer, name: str = "loop", *, align: bool = False) -> Iterator[None]:
        """Run the body `count` times. A count known to be zero or one costs no loop."""
        if isinstance(count, int) and count <= 1:
            start = len(self.statements)
            yield
            if count < 1:
                del self.statements[start:]
            return
        left, top, end = Int(self, count), Label(name), Label(f"{name}_end")
        if not isinstance(count, int):
            (left <= 0).jump_to(end)
        if align:
            self.statements.append(Align(32))
        self.place(top)
        with checked_body(self):
            yield
        self.DEC(left)
        self.JNZ(top)
        if not isinstance(count, int):
            self.place(end)

    def range(
        self, start: Source, stop: Source, step: Source = 1, name: str = "loop"
    ) -> Iterator[Int]:
        """A run-time `for` loop that counts upward. Its body is generated once."""
        if isinstance(step, int) and step < 1:
            raise ValueError(f"step must be positive, as the loop counts upward; got {step}")
        index, top, end = Int(self, start), Label(name), Label(f"{name}_end")
        if not (isinstance(start, int) and isinstance(stop, int) and start < stop):
            (index >= stop).jump_to(end)
        self.place(top)
        with checked_body(self):
            yield index
        index += step
        (index < stop).jump_to(top)
        self.place(end)

    def call(self, function: Source, argument: Source = 0, *more: Source) -> Memory:
        """Call a native function of integers. Every live value survives.

        Its result is in the returned place.
        """
        values = function, argument, *more
        if len(values) > 1 + MOST_ARGUMENTS:
            raise ValueError(
                f"a call takes at most {MOST_ARGUMENTS} arguments; got {len(more) + 1}"
            )
        staged = [self.local(8) for _ in values]
        for slot, value in zip(staged, values):
            self.MOV(slot, Int(self, value))
        # Saving integers here, not by the allocator, keeps a rare call from slowing hot loops.
        saved = [(gpr(number), self.local(8)) for number in self.abi.volatile_gprs]
        for register, slot in saved:
            self.MOV(slot, register)
        places = [outgoing(self.abi, position) for position in range(MOST_ARGUMENTS)]
        for place, slot in zip([_CALLEE, *places], staged):
            self.MOV(RAX if isinstance(place, Memory) else place, slot)
            if isinstance(place, Memory):
                self.MOV(place, RAX)
        if self.isa.avx:
            self.VZEROUPPER()
        self.MOV(RAX, 0)  # tells a variadic function that no argument is in a vector register
        self.CALL(_CALLEE)
        result = staged[0]
        self.MOV(result, RAX)
        for register, slot in saved:
            self.MOV(register, slot)
        for bank, count in (Bank.VECTOR, self.isa.vector_registers), (Bank.MASK, 8):
            clobbered = (self.register(bank, 16, Register(bank, n, 16)) for n in range(count))
            self.emit(TOUCH, *clobbered)
        return result

    def finish(self) -> Kernel:
        """Allocate registers, add the prologue, epilogue and constants, and encode."""
        # Not imported by a process that finds all its kernels on disk.
        from jitgen.asm.allocator import allocate
        from jitgen.asm.linker import link

        if self.flush_subnormals:
            self.simd("LDMXCSR", self._caller_mxcsr)
        body, used = allocate(
            self.statements, self.declarations, self.isa, self.abi, self.frame, self.notes()
        )
        prologue, epilogue = entry_and_exit(self.abi, self.isa, self.frame, used)
        statements = [*prologue, *body, *epilogue, *self._constant_table()]
        arguments = layout(self._arguments)  # type: ignore[arg-type]
        return Kernel(link(self.name, self.isa, statements), arguments)

    def _constant_table(self) -> Iterator[Statement]:
        offset = None
        for content in sorted(self.constants, key=len, reverse=True):
            alignment = min(64, 1 << (len(content) - 1).bit_length())
            if offset is None or offset % alignment:
                yield Align(alignment)
                offset = 0
            yield self.constants[content]
            yield Data(content)
            offset += len(content)


def _jumps_out(statement: Statement, body: Sequence[Statement]) -> bool:
    if not isinstance(statement, Instruction) or not statement.mnemonic.startswith("J"):
        return False
    return not any(placed is statement.operands[0] for placed in body)

"""The warning about a value that a run-time loop was meant to carry from trip to trip."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from jitgen.asm.builder import Builder, Value
from jitgen.asm.operands import Instruction, Memory, Register
from jitgen.origins import user_frame


@contextmanager
def checked_body(builder: Builder) -> Iterator[None]:
    """Around a loop's body, where `total = total + x` would always add to the first `total`."""
    if (frame := user_frame()) is None:
        yield
        return
    before, start, line = dict(_variables(frame)), len(builder.statements), frame.f_lineno
    yield
    for name, operand in _variables(frame):
        if before.get(name, operand) != operand and _is_read(before[name], builder, start):
            warnings.warn_explicit(
                f"`{name}` is read and then assigned in this run-time loop, so every trip starts "
                f"from its first value; to carry it, use `{name} += ...` or `{name}.set(...)`",
                RuntimeWarning,
                frame.f_code.co_filename,
                line,
            )


def _variables(frame: FrameType) -> Iterator[tuple[str, Register | Memory]]:
    for name, value in list(frame.f_locals.items()):
        if isinstance(value, Value):
            yield name, value.operand
        elif type(value) in (list, tuple):
            held = enumerate(value)
            yield from ((f"{name}[{n}]", v.operand) for n, v in held if isinstance(v, Value))


def _is_read(old: Register | Memory, builder: Builder, start: int) -> bool:
    def mentions(operand: object) -> bool:
        if isinstance(operand, Register) and isinstance(old, Register):
            return operand.number == old.number
        if isinstance(operand, Memory) and isinstance(old, Memory):
            return operand.base == old.base
        return isinstance(operand, tuple) and any(map(mentions, operand))

    body = builder.statements[start:]
    return any(mentions(step.operands) for step in body if isinstance(step, Instruction))

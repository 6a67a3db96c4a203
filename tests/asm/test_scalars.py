"""Run-time integers and structured control flow."""

import operator

import numpy as np
import pytest

from jitgen.asm.operands import RCX
from jitgen.asm.scalars import Int
from tests.asm.building import assembler, finish

NUMBERS = [0, 1, -1, 2, 7, 64, 130, -200, 2**31 - 1, 2**31, -(2**31), 2**40, 2**40 + 3]
RELATIONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def compiled(body):
    """A function of two integers that returns the values which `body(asm, a, b)` yields."""
    asm = assembler()
    out, count = asm.args.c, 0
    for value in body(asm, asm.args.a, asm.args.b):
        asm.MOV(out.at(count, 8), value)
        count += 1
    run, results = finish(asm), np.zeros(count, np.int64)

    def call(a, b=0):
        run(a, b, results)
        return results.tolist()

    return call


def test_arithmetic_matches_python():
    def body(_, a, b):
        for other in b, *NUMBERS:
            yield from (a + other, a - other, other - a, a * other, a & other, a | other, a ^ other)
        yield from (-a, a << 5, a >> 5, a << (b & 31), a >> (b & 31), a, b)

    run = compiled(body)
    for a in NUMBERS:
        for b in NUMBERS:
            assert run(a, b) == [wrapped(value) for value in body(None, a, b)]


def test_division_matches_python():
    def body(_, a, b):
        for divisor in b, 1, 3, 8, 2**33, 2**33 + 1:
            yield from (a // divisor, a % divisor, *divmod(a, divisor))

    run = compiled(body)
    for a in 0, 5, 8, 2**62 + 12345:
        for b in 1, 7, 2**35:
            assert run(a, b) == list(body(None, a, b))


def test_conditions_are_signed():
    def body(asm, a, b):
        for other in b, 7, 2**40:
            for relation in RELATIONS:
                moved, branched = asm.integer(0), asm.integer()
                moved.set_if(relation(a, other), 1)
                with asm.when(relation(a, other)):
                    branched.set(1)
                with asm.otherwise():
                    branched.set(0)
                yield from (moved, branched)
            yield from (a.at_most(other), a.at_least(other))

    run = compiled(body)
    for a in NUMBERS:
        expected = []
        for other in -1, 7, 2**40:
            expected += [relation(a, other) for relation in RELATIONS for _ in range(2)]
            expected += [min(a, other), max(a, other)]
        assert run(a, -1) == expected


def test_loops_run_as_often_as_python_ones():
    def body(asm, a, b):
        for count in a, asm.args["a"], -1, 0, 1, 5:
            trips = asm.integer(0)
            with asm.repeat(count, align=True):
                trips += 1
            yield trips
        for bounds in (a, b), (a, b, 3), (0, a), (2, 9, 4), (4, 4), (0, 9, b):
            total = asm.integer(0)
            for index in asm.range(*bounds):
                total += index + 100
            yield total
        doubled = asm.integer(1)
        with asm.loop() as loop:
            loop.exit_if(doubled > a)
            doubled *= 2
        yield doubled

    run = compiled(body)
    for a, b in (-3, 2), (0, 1), (1, 1), (2, 11), (9, 4):
        ranges = (a, b), (a, b, 3), (0, a), (2, 9, 4), (4, 4), (0, 9, b)
        totals = [sum(index + 100 for index in range(*bounds)) for bounds in ranges]
        assert run(a, b) == [*[max(a, 0)] * 2, 0, 0, 1, 5, *totals, 2 ** max(a, 0).bit_length()]


def test_switch_takes_one_case_and_the_last_by_default():
    def body(asm, a, _):
        total = asm.integer(0)
        for case in asm.switch(a, [3, 1, 2]):
            total += 10 * case
        yield total

    run = compiled(body)
    assert [run(a)[0] for a in range(5)] == [20, 10, 20, 30, 20]


def test_misuse_is_explained():
    asm = assembler()
    with pytest.raises(TypeError, match="known only at run time"):
        bool(asm.args.a < 1)
    with pytest.raises(AttributeError, match="no field 'rows'"):
        asm.args.rows  # noqa: B018
    with pytest.raises(ValueError, match="directly follow"), asm.otherwise():
        pass


def test_what_would_hang_or_trap_is_refused():
    asm = assembler()
    for step in 0, -1:
        with pytest.raises(ValueError, match="step must be positive"):
            next(asm.range(0, asm.args.a, step))
        for divide in operator.floordiv, operator.mod:
            with pytest.raises(ValueError, match="divisor must be positive"):
                divide(asm.args.a, step)
    with pytest.raises(ValueError, match="never end"), asm.loop(), asm.when(asm.args.a < 1):
        asm.comment("a branch that stays inside")


def test_two_live_values_cannot_be_pinned_to_one_register():
    asm = assembler()
    held = Int(asm, 1, pinned=RCX)
    held += asm.args.a << asm.args.b
    with pytest.raises(ValueError, match="pinned"):
        asm.finish()

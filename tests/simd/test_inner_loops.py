"""Tightened loops compute what they did before, with fewer loads and copies."""

import re

import numpy as np
import pytest

import jitgen
from jitgen.asm.operands import Label
from jitgen.simd.inner_loops import tighten
from jitgen.simd.vectors import Vectors
from tests.asm.building import assembler, finish

STEPS = 5


def run(asm, total):
    total.v.store(asm.args.a.at(), total)
    tighten(asm)
    finish(asm)(result := np.zeros(total.v.lanes, np.float32), STEPS)
    return set(result.tolist())


@pytest.mark.parametrize("constants", [3, 40])
def test_any_number_of_constants(isa, constants):
    v = Vectors(asm := assembler())
    total = v.zeros()
    with asm.repeat(asm.args.b):
        for n in range(constants):
            total.set(total + n)
    assert run(asm, total) == {STEPS * sum(range(constants))}


def test_a_copy_of_a_constant_may_change(isa):
    v = Vectors(asm := assembler())
    total = v.zeros()
    with asm.repeat(asm.args.b):
        term = v.constant(3).copy()
        term += 3
        total += 3 - term
    assert run(asm, total) == {-3 * STEPS}


def test_an_old_value_lasts_until_it_is_replaced(isa):
    v = Vectors(asm := assembler())
    a, b = v.zeros(), v.constant(1).copy()
    with asm.repeat(asm.args.b):
        following = a + b
        a.set(b)
        b.set(following)
    assert run(asm, b) == {8}


def test_a_loop_may_be_entered_in_the_middle(isa):
    v = Vectors(asm := assembler())
    total, left, middle = v.zeros(), asm.args.b, Label("middle")
    asm.JMP(middle)
    with asm.loop() as loop:
        total += 10
        asm.place(middle)
        total += 1
        left -= 1
        loop.exit_if(left == 0)
    assert run(asm, total) == {11 * STEPS - 10}


def test_a_loaded_vector_is_not_read_again_after_a_store(isa):
    v = Vectors(asm := assembler())
    total, slot = v.zeros(), asm.local(v.width)
    v.store(slot, v.constant(1))
    with asm.repeat(asm.args.b):
        total += v.load(slot)
        twice = v.load(slot)
        total += twice * twice
        old = v.load(slot)
        v.store(slot, v.constant(2))
        total += old
    assert run(asm, total) == {3 + (STEPS - 1) * 8}


def test_a_fused_loop_loads_only_its_data():
    function = jitgen.jit(lambda x: 0.9 * x + 0.1)
    listing = function.listing(np.ones(100, np.float32), isa="avx2")
    assert re.findall(r"(\d+) loads?, (\d+) stores?", listing) == [("4", "4"), ("1", "1")]

"""What keeps a kernel's author from garbage: checked fields, a warning, a helper, CPU features."""

import operator
import warnings
from typing import Annotated, NamedTuple

import numpy as np
import pytest

import jitgen
from jitgen.generator import F32, S32, Array, Pointer, Vectors, accumulate, spans
from jitgen.runtime.machine import cpu


class Arguments(NamedTuple):
    x: Annotated[int, Pointer(F32)]
    count: int
    total: Annotated[int, Pointer(F32, written=True)]


@jitgen.custom_kernel(Arguments)
def reduce_shifted(asm, *, largest=False, accumulators=4):
    v, x = Vectors(asm), Array(asm.args.x)
    how = (v.maximum, -np.inf) if largest else (operator.add, 0)
    total = accumulate(
        v, asm.args.count, lambda span: span.load(x) + 1, *how, accumulators=accumulators
    )
    total.v.store(asm.args.total.at(), total)


@pytest.mark.parametrize("accumulators", [1, 3])
def test_accumulate_takes_each_element_once(isa, guard, accumulators):
    total = np.zeros(1, np.float32)
    for count in 0, 1, 7, 16, 47, 48, 131:
        x = guard(-2 - np.arange(count, dtype=np.float32))
        reduce_shifted(x, count, total, accumulators=accumulators)
        assert total[0] == np.sum(x + 1.0, dtype=np.float64)
        reduce_shifted(x, count, total, accumulators=accumulators, largest=True)
        assert total[0] == (-1 if count else -np.inf)


@pytest.mark.parametrize(
    ("x", "total", "error", "message"),
    [
        (
            np.ones(4),
            np.ones(1, "f4"),
            TypeError,
            "x must be an array of float32; got dtype float64",
        ),
        (np.ones(4, ">f4"), np.ones(1, "f4"), TypeError, "x must be an array of float32"),
        (4096, np.ones(1, "f4"), TypeError, "got a number"),
        (np.ones(4, "f4"), np.frombuffer(bytes(4), "f4"), ValueError, "total is written"),
    ],
)
def test_a_declared_field_is_checked(x, total, error, message):
    for _ in range(3):
        reduce_shifted(np.frombuffer(bytes(16), "f4"), 4, np.ones(1, "f4"))
    with pytest.raises(error, match=message):
        reduce_shifted(x, 4, total)


def assigned(asm):
    v, x = Vectors(asm), Array(asm.args.x)
    total = v.zeros()
    for span in spans(v, asm.args.count):
        total = total + span.load(x)


def assigned_in_a_list(asm):
    totals = [asm.integer(0)]
    with asm.repeat(asm.args.count):
        totals[0] = totals[0] + 4


def assigned_from_a_constant(asm):
    total, left = Vectors(asm).constant(1), asm.args.count
    with asm.loop() as loop:
        total = total * 2
        left -= 1
        loop.exit_if(left <= 0)


@pytest.mark.parametrize("body", [assigned, assigned_in_a_list, assigned_from_a_constant])
def test_assigning_what_a_loop_should_carry_is_warned_of(body):
    with pytest.warns(
        RuntimeWarning, match=r"`totals?(\[0])?` is read and then assigned"
    ) as caught:
        jitgen.custom_kernel(Arguments)(body).listing()
    assert caught[0].filename == __file__


def test_carried_values_and_reused_names_are_not():
    @jitgen.custom_kernel(Arguments)
    def right(asm):
        v, x = Vectors(asm), Array(asm.args.x)
        total, value = v.zeros(), v.zeros()
        for span in spans(v, asm.args.count, tail="scalar"):
            value = span.load(x)
            value = value * value
            total += v.widened(value)
        for _ in range(3):  # Python's own loop is unrolled
            total = total + 1

    with warnings.catch_warnings(action="error"):
        right.listing()


class Word(NamedTuple):
    word: int


@jitgen.custom_kernel(Word, features=["popcnt", "bmi2"])
def count_odd_bits(asm):
    place, bits = asm.args.word.at(), asm.integer()
    asm.PEXT(bits, asm.integer(place), asm.integer(0x2AAA_AAAA_AAAA_AAAA))
    asm.POPCNT(bits, bits)
    asm.MOV(place, bits)


@jitgen.elementwise(dtype="int32", features="avx512_vpopcntdq")
def count_bits(v, x):
    result = v.of(S32).new()
    v.asm.VPOPCNTD(result, x)
    return result


@pytest.mark.linux
def test_a_kernel_may_ask_for_more_features(monkeypatch):
    x, word = np.arange(37, dtype=np.int32) ** 5, np.array([0b1011_1110])
    with jitgen.use_isa("avx512", emulate=True):
        np.testing.assert_array_equal(count_bits(x), np.bitwise_count(x))
        count_odd_bits(word)
    assert word[0] == 4
    assert "for sse41+bmi2+popcnt" in count_odd_bits.listing("sse41")
    with pytest.raises(ValueError, match="needs avx512_vpopcntdq, and so an avx512 level"):
        count_bits.listing("avx2")
    with pytest.raises(ValueError, match="features must be among popcnt"):
        jitgen.elementwise(features=["sse5"])(lambda v, x: x)
    monkeypatch.setattr(cpu, "features", lambda lacking=cpu.features() - {"bmi2"}: lacking)  # noqa: B008
    with pytest.raises(RuntimeError, match="needs bmi2, which this CPU lacks"):
        count_odd_bits(word)


def test_a_listing_takes_the_formats():
    assert ".globl count_odd_bits" in count_odd_bits.listing(format="gas")
    assert count_odd_bits.listing(["sse41", "avx2"], format="html").count("<section>") == 3
    assert count_odd_bits.listing(format="bin").endswith(b"\xc3")
    with pytest.raises(ValueError, match="format must be one of"):
        count_odd_bits.listing(format="pdf")
    own = jitgen.elementwise(lambda v, x, *, format=1: x * format)
    assert "f32_7" in own.listing(format=7)

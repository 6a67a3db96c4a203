"""Vector arithmetic, masks, folds and broadcasts against NumPy, on every ISA level and width."""

import operator

import numpy as np
import pytest

from jitgen import generator
from jitgen.asm.assembler import Assembler
from jitgen.dtypes import BF16, DTYPES, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64
from jitgen.isa import LEVELS
from jitgen.simd.loops import spans
from jitgen.simd.maths import activations
from jitgen.simd.vectors import Vectors
from tests.asm.building import Slots, assembler, assert_same_values, every_width, finish, numpy_type
from tests.guard import guarded

COUNT = 128
LANE_TYPES = [dtype for dtype in DTYPES if dtype not in (F16, BF16)]
INTEGERS = [S8, U8, S16, U16, S32, U32, S64, U64]
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}


def evaluate(v, operations, a, b):
    """Each `operation(v, a, b)` over whole arrays, by name."""
    asm, size = v.asm, v.dtype.size
    first, second, results = asm.args.a, asm.args.b, asm.args.c
    for index in asm.range(0, a.size, v.lanes):
        for row, operation in enumerate(operations.values()):
            value = operation(v, v.load(first.at(index, size)), v.load(second.at(index, size)))
            v.store(results.at(index, size) + row * a.nbytes, value)
    out = np.empty((len(operations), a.size), a.dtype)
    finish(asm)(a, b, out)
    return dict(zip(operations, out))


def check(dtype, cases, a, b):
    """`cases` holds an operation and its expected result by name."""
    for v in every_width(dtype):
        results = evaluate(v, {name: case[0] for name, case in cases.items()}, a, b)
        for name, (_, expected) in cases.items():
            assert_same_values(results[name], expected.astype(a.dtype), f"{name}, {v.width} bytes")


def operands(dtype):
    """Random values, after every pair of the awkward ones."""
    rng, kind = np.random.default_rng(0), numpy_type(dtype)
    if dtype.is_float:
        awkward = np.array([0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan, 1e-40], kind)
        a, b = (10 * rng.standard_normal((2, COUNT))).astype(kind)
    else:
        low, high = dtype.limits
        awkward = np.array([0, 1, 2, 3, high // 2 + 1, high, low, low + 1], kind)
        a, b = rng.integers(low, high, (2, COUNT), kind, endpoint=True)
    a[:64], b[:64] = np.repeat(awkward, 8), np.tile(awkward, 8)
    return a, b


@pytest.mark.parametrize("dtype", [F32, F64], ids=repr)
@np.errstate(all="ignore")
def test_float_arithmetic(isa, dtype):
    a, b = operands(dtype)
    cases = {
        "add": (lambda v, a, b: a + b, a + b),
        "subtract": (lambda v, a, b: a - b, a - b),
        "multiply": (lambda v, a, b: a * b, a * b),
        "divide": (lambda v, a, b: a / b, a / b),
        "numbers": (
            lambda v, a, b: 3 / (2 - a) + 0.5 * (1 + b) / 7,
            3 / (2 - a) + 0.5 * (1 + b) / 7,
        ),
        "operands survive": (lambda v, a, b: (a - b) * a / b, (a - b) * a / b),
        "add in place": (lambda v, a, b: operator.iadd(a, b), a + b),
        "subtract in place": (lambda v, a, b: operator.isub(a, b), a - b),
        "square in place": (lambda v, a, b: operator.imul(a, a), a * a),
        "into the second": (lambda v, a, b: v.arithmetic("SUB", a, b, into=b), a - b),
        "negate": (lambda v, a, b: -a, -a),
        "abs": (lambda v, a, b: abs(a), abs(a)),
        "minimum": (lambda v, a, b: v.minimum(a, b), np.where(a < b, a, b)),
        "maximum": (lambda v, a, b: v.maximum(a, b), np.where(a > b, a, b)),
        "clamp": (lambda v, a, b: v.clamp(a, -2, 3), np.clip(a, -2, 3)),
        "sqrt": (lambda v, a, b: v.sqrt(a), np.sqrt(a)),
        "round": (lambda v, a, b: v.round(a), np.rint(a)),
        "zeros": (lambda v, a, b: v.zeros(), np.zeros_like(a)),
        "a number": (lambda v, a, b: 2.5, np.full_like(a, 2.5)),
    }
    check(dtype, cases, a, b)


@pytest.mark.parametrize("dtype", LANE_TYPES, ids=repr)
def test_multiply_add(isa, dtype):
    a, b = np.random.default_rng(0).integers(1, 20, (2, COUNT)).astype(numpy_type(dtype))

    def accumulate(v, a, b):
        slot = v.asm.local(v.width)
        v.store(slot, b)
        b.add_product(a, slot)
        b.add_product(a, a)
        b.add_product(2, a)
        return b

    cases = {
        "registers": (lambda v, a, b: v.fma(a, b, a) + a, a * b + 2 * a),
        "constants": (lambda v, a, b: v.fma(2, b, 3) + v.fma(a, 4, b), 3 * b + 3 + 4 * a),
        "negated": (lambda v, a, b: v.fma(a, b, b, negate=True), b - a * b),
        "negated constant": (lambda v, a, b: v.fma(a, b, 1, negate=True), 1 - a * b),
        "accumulate": (accumulate, b + a * b + a * a + 2 * a),
        "polynomial": (lambda v, a, b: v.polynomial(a, [1, 2, 3]), 1 + 2 * a + 3 * a * a),
    }
    check(dtype, cases, a, b)


@pytest.mark.parametrize("dtype", INTEGERS, ids=repr)
def test_integer_arithmetic(isa, dtype):
    a, b = operands(dtype)
    cases = {
        "add": (lambda v, a, b: a + b + 3, a + b + 3),
        "subtract": (lambda v, a, b: operator.isub(a, b), a - b),
        "multiply": (lambda v, a, b: 3 * a * b, 3 * a * b),
        "square in place": (lambda v, a, b: (operator.imul(a, a), a)[1], a * a),
        "negate": (lambda v, a, b: -a, -a),
        "abs": (lambda v, a, b: abs(a), abs(a)),
        "minimum": (lambda v, a, b: v.minimum(a, b), np.minimum(a, b)),
        "maximum": (lambda v, a, b: v.maximum(a, b), np.maximum(a, b)),
        "clamp": (lambda v, a, b: v.clamp(a, 2, 100), np.clip(a, 2, 100)),
        "round": (lambda v, a, b: v.round(a), a),
    }
    check(dtype, cases, a, b)


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_bits_of_any_type(isa, dtype):
    unsigned = UNSIGNED[dtype.size]
    a, b = operands(unsigned)
    bits = 8 * dtype.size
    half = 2 ** (bits - 1)
    counts = np.resize(np.r_[: bits + 2, 128, -1, -bits].astype(a.dtype), COUNT)
    one = np.ones(1, numpy_type(dtype)).view(a.dtype)

    def on(operation):
        return lambda v, a, b: operation(v.of(dtype), a.view(dtype), b.view(dtype))

    cases = {
        "logic": (on(lambda v, a, b: (a & b) ^ (~a | v.bits(5))), (a & b) ^ (~a | 5)),
        "numbers": (on(lambda v, a, b: (1 & a) ^ (1 | b) ^ 1), (one & a) ^ (one | b) ^ one),
        "copies": (on(lambda v, a, b: (c := a.copy(), a.set(b), c ^ a | v.zeros())[2]), a ^ b),
        "where": (
            on(lambda v, a, b: v.where(a.view(unsigned) < half, a, b)),
            np.where(a < half, a, b),
        ),
        "all active": (on(lambda v, a, b: v.where(v.active(), a, b)), a),
    }
    for n in 0, 3, bits - 1, bits, 256:
        kept = n < bits
        cases[f"<< {n}"] = on(lambda v, a, b, n=n: a << n), (a << n % bits) * kept
        cases[f">> {n}"] = on(lambda v, a, b, n=n: a >> n), (a >> n % bits) * kept
    check(unsigned, cases, a, b)
    each = {
        "<<": (lambda v, a, b: a.view(dtype) << b, a << counts),
        ">>": (lambda v, a, b: a.view(dtype) >> b.view(v.integers().dtype), a >> counts),
    }
    check(unsigned, each, a, counts)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=repr)
def test_16_bit_floats_hold_values(isa, dtype):
    a, b = operands(dtype)
    numbers = [0.1, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3e-7, 1e-39, np.inf, np.nan]
    cases = {n: (lambda v, a, b, n=n: n, np.full(COUNT, n, np.float32)) for n in numbers}
    cases["negate"] = lambda v, a, b: -a, -a
    cases["abs"] = lambda v, a, b: abs(a), abs(a)
    check(dtype, cases, a, b)


ARITHMETIC = [
    *(lambda v, a, f=f: f(a, a) for f in (operator.add, operator.isub, operator.mul, operator.lt)),
    lambda v, a: a == 1,
    lambda v, a: a.add_product(a, a),
    lambda v, a: v.fma(a, a, a),
    lambda v, a: v.polynomial(a, [1, 2]),
    lambda v, a: v.minimum(a, a),
    lambda v, a: v.clamp(a, 0, 1),
    lambda v, a: v.round(a),
    lambda v, a: v.is_nan(a),
    lambda v, a: v.fold(a, operator.add),
]
OF_FLOATS = [lambda v, a: a / a, lambda v, a: 1 / a, lambda v, a: v.sqrt(a)]
OF_TWO = "arctan2", "copysign", "fmod", "hypot", "power"
FUNCTIONS = [
    lambda v, a, name=name: getattr(generator, name)(*[a] * (1 + (name in OF_TWO)))
    for name in generator.__all__
    if name.islower() and name not in ("accumulate", "spans")
]


@pytest.mark.parametrize("dtype", [F16, BF16, *INTEGERS], ids=repr)
def test_what_a_lane_type_lacks_is_refused_by_name(isa, dtype):
    for v in every_width(dtype):
        for operation in OF_FLOATS + FUNCTIONS + ARITHMETIC * dtype.is_float:
            with pytest.raises(TypeError, match=f"{dtype} lanes"):
                operation(v, v.zeros())


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda v: v.zeros() < 256, ValueError, "u8 lanes hold 0 to 255; got 256"),
        (lambda v: v.maximum(v.zeros(), -1), ValueError, "hold 0 to 255; got -1"),
        (lambda v: v.zeros() + 0.5, TypeError, "whole numbers"),
        (lambda v: v.zeros() + "1", TypeError, "a vector or a number"),
        (lambda v: v.zeros() << -1, ValueError, "must not be negative"),
        (lambda v: v.zeros() >> v.of(F32).zeros(), TypeError, "got f32 lanes"),
        (lambda v: v.zeros() >> v.asm.args.a, TypeError, "shift by an integer"),
        (lambda v: v.bits(256), OverflowError, "pattern of 8 bits"),
        (lambda v: v.table([1, 2]), ValueError, "a value for each"),
        (lambda v: v.polynomial(v.zeros(), []), ValueError, "at least one"),
        (lambda v: v.compare(1, "=", 1), KeyError, "relation must be"),
        (lambda v: v.constant(1).set(2), ValueError, "constant cannot be changed"),
        (lambda v: operator.iadd(v.constant(1), 2), ValueError, "constant cannot be changed"),
        (lambda v: v.of(F32).constant(1).add_product(2, 3), ValueError, "cannot be changed"),
        (lambda v: v.first(v.lanes + 1), ValueError, "count must be from 0"),
        (lambda v: v.first(-1), ValueError, "count must be from 0"),
        (lambda v: v.fitting(v.lanes + 1), ValueError, "has no vectors of"),
        (lambda v: v.fitting(16).halves(v.zeros()), ValueError, "no vectors of 8 bytes"),
        (lambda v: Vectors(v.asm, np.float32), TypeError, "such as F32"),
        (lambda v: v.fold(v.zeros(), lambda a, b: None), TypeError, "must return a vector"),
        (lambda v: bool(v.zeros() < 1), TypeError, "where"),
        (lambda v: next(spans(v, 9, tail="mask")), ValueError, "tail must be"),
        (lambda v: next(spans(v, 9, interleave=0)), ValueError, "at least 1"),
        (lambda v: next(spans(v, -1)), ValueError, "must not be negative"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    for level in LEVELS:
        with pytest.raises(error, match=message):
            misuse(Vectors(Assembler("misuse", level, Slots), U8))


@pytest.mark.parametrize("isa", ["avx", "avx2", "avx512"], indirect=True)
def test_narrow_vectors_take_wider_operands_but_not_the_reverse(isa):
    v = Vectors(asm := assembler())
    narrow, wide = v.fitting(4), v.table(range(v.lanes))
    chosen = narrow.where(wide.copy() > 1, narrow.fma(wide, wide, wide), narrow.sqrt(wide))
    narrow.store(asm.args.a.at(), chosen)
    for operation in operator.add, operator.iadd, operator.and_, operator.lt, v.maximum:
        for operand in chosen, narrow.constant(1):
            with pytest.raises(ValueError, match="16 bytes cannot be an operand"):
                operation(v.zeros(), operand)
    finish(asm)(out := np.zeros(4, np.float32))
    assert out.tolist() == [0, 1, 6, 12]


@pytest.mark.parametrize("dtype", LANE_TYPES, ids=repr)
def test_comparisons_choose_lanes(isa, dtype):
    a, b = operands(dtype)
    relations = {
        "<": (lambda v, a, b: a < b, a < b),
        "<=": (lambda v, a, b: a <= b, a <= b),
        ">": (lambda v, a, b: a > b, a > b),
        ">=": (lambda v, a, b: a >= b, a >= b),
        "==": (lambda v, a, b: a == b, a == b),
        "!=": (lambda v, a, b: a != b, a != b),
        "number": (lambda v, a, b: a > 1, a > 1),
        "and": (lambda v, a, b: (a > 1) & (b > 2), (a > 1) & (b > 2)),
        "or": (lambda v, a, b: (a > 1) | (b > 2), (a > 1) | (b > 2)),
        "not": (lambda v, a, b: ~(a > 1), ~(a > 1)),
        "xor": (lambda v, a, b: (a > 1) ^ (b > 2), (a > 1) ^ (b > 2)),
        "nan": (lambda v, a, b: v.is_nan(a), np.isnan(a)),
    }
    cases = {
        name: (lambda v, a, b, test=test: v.where(test(v, a, b), a, 77), np.where(holds, a, 77))
        for name, (test, holds) in relations.items()
    }
    check(dtype, cases, a, b)


@pytest.mark.parametrize("dtype", LANE_TYPES, ids=repr)
def test_fold_takes_each_lane_once(isa, dtype):
    for v in every_width(dtype):
        combines = operator.add, v.maximum, lambda a, b, v=v: v.where(a < b, a, b)
        source, target = v.asm.args.a, v.asm.args.b
        for index, combine in enumerate(combines):
            total = v.fold(v.load(source.at()), combine)
            total.v.store(target.at(index, dtype.size), total)
        run, out = finish(v.asm), guarded(np.zeros(3, numpy_type(dtype)), "back")
        values = np.random.default_rng(0).permutation(100)[: v.lanes].astype(out.dtype)
        for turn in range(v.lanes):
            run(np.roll(values, turn), out)
            assert out.tolist() == [values.sum(dtype=out.dtype), values.max(), values.min()]


BROADCASTS = [(dtype, dtype) for dtype in DTYPES] + [
    *((F32, stored) for stored in (F16, BF16, S32, S8, U8)),
    *((F64, F32), (S32, S8), (S16, U8), (S64, S32)),
]


def test_broadcast_reads_one_element(isa, guard):
    for lanes, stored in BROADCASTS:
        for v in every_width(lanes):
            v.store(v.asm.args.b.at(), v.broadcast(v.asm.args.a.at(), stored))
            value = guard(np.array([-37]).astype(numpy_type(stored)))
            out = guard(np.zeros(v.lanes, numpy_type(lanes)))
            finish(v.asm)(value, out)
            assert (out == value.astype(out.dtype)).all(), (lanes, stored, v.width)


@pytest.mark.parametrize("dtype", [U8, U16, U32, U64], ids=repr)
def test_broadcast_of_an_integer_register(isa, dtype):
    for v in every_width(dtype):
        v.store(v.asm.args.b.at(), v.broadcast(v.asm.args.a))
        out = np.zeros(v.lanes, numpy_type(dtype))
        finish(v.asm)(0x0102030405060708, out)
        assert (out == 0x0102030405060708 % 256**dtype.size).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_tables_halves_and_joins(isa, dtype):
    for v in every_width(dtype):
        value = v.table(range(v.lanes))
        if v.width > 16:
            value = v.join(*reversed(v.halves(value)))
        v.store(v.asm.args.a.at(), value)
        finish(v.asm)(out := np.zeros(v.lanes, numpy_type(dtype)))
        assert (out == np.roll(np.arange(v.lanes), v.lanes // 2 * (v.width > 16))).all()


def test_activations(isa):
    edges = [0, 1e-30, -1e-30, 30, -30, np.inf, -np.inf, np.nan]
    x = np.concatenate([edges, np.linspace(-18, 18, 4088)]).astype(np.float32)
    operations = {
        "tanh": lambda v, a, b: activations.tanh(a),
        "sigmoid": lambda v, a, b: activations.gate_sigmoid(a),
        "relu": lambda v, a, b: activations.relu(a),
        "leaky": lambda v, a, b: activations.relu(a, 0.25),
    }
    results = evaluate(Vectors(next(every_width(F32)).asm), operations, x, x)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(results["tanh"], np.tanh(exact), rtol=5e-7)
    np.testing.assert_allclose(results["sigmoid"], 1 / (1 + np.exp(-exact)), rtol=0, atol=3e-7)
    np.testing.assert_array_equal(results["relu"], np.maximum(x, 0))
    np.testing.assert_array_equal(results["leaky"], np.where(x < 0, x / 4, x))
    assert np.nanmax(abs(results["tanh"])) == 1

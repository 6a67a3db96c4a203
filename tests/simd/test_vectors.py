"""Vector arithmetic, masks, folds and broadcasts against NumPy, on every ISA level and width."""

import operator

import numpy as np
import pytest

from jitgen.dtypes import BF16, DTYPES, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64
from jitgen.simd.maths import activations
from jitgen.simd.vectors import Vectors
from tests.asm.building import assert_same_values, every_width, finish, numpy_type

COUNT = 128
LANE_TYPES = [dtype for dtype in DTYPES if dtype not in (F16, BF16)]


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


@pytest.mark.parametrize("dtype", [F32, F64], ids=repr)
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


@pytest.mark.parametrize("dtype", [S8, U8, S16, U16, S32, U32, S64, U64], ids=repr)
def test_integer_arithmetic(isa, dtype):
    a, b = operands(dtype)
    cases = {
        "add": (lambda v, a, b: a + b + 3, a + b + 3),
        "subtract": (lambda v, a, b: operator.isub(a, b), a - b),
        "negate": (lambda v, a, b: -a, -a),
        "bits": (lambda v, a, b: (a & b) ^ (a | 5), (a & b) ^ (a | 5)),
    }
    if dtype.size > 1:
        cases["left"] = (lambda v, a, b: a << 3, a << 3)
        cases["right"] = (lambda v, a, b: a >> 3, a.view(f"u{dtype.size}") >> 3)
    if dtype.size < 8:
        cases["minimum"] = (lambda v, a, b: v.minimum(a, b), np.minimum(a, b))
        cases["maximum"] = (lambda v, a, b: v.maximum(a, b), np.maximum(a, b))
        cases["abs"] = (lambda v, a, b: abs(a), abs(a))
    if dtype.size in (2, 4):
        cases["multiply"] = (lambda v, a, b: a * b, a * b)
    check(dtype, cases, a, b)


@pytest.mark.parametrize("dtype", [F32, F64, S8, U8, S16, S32, U32], ids=repr)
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
    }
    if dtype.is_float:
        relations["nan"] = (lambda v, a, b: v.is_nan(a), np.isnan(a))
    cases = {
        name: (lambda v, a, b, test=test: v.where(test(v, a, b), a, 77), np.where(holds, a, 77))
        for name, (test, holds) in relations.items()
    }
    check(dtype, cases, a, b)


def test_a_mask_is_no_python_condition(isa):
    v = next(every_width(F32))
    with pytest.raises(TypeError, match="where"):
        bool(v.zeros() < 1)


@pytest.mark.parametrize("dtype", LANE_TYPES, ids=repr)
def test_fold_takes_each_lane_once(isa, dtype, guard):
    for v in every_width(dtype):
        total = v.fold(v.load(v.asm.args.a.at()), operator.add)
        total.v.store(v.asm.args.b.at(), total)
        values = guard(np.random.default_rng(0).integers(1, 100, v.lanes).astype(numpy_type(dtype)))
        out = guard(values[:1])
        finish(v.asm)(values, out)
        assert out[0] == values.sum(dtype=values.dtype)


BROADCASTS = [(dtype, dtype) for dtype in LANE_TYPES] + [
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


def test_tables_halves_and_joins(isa):
    for v in every_width(F32):
        value = v.table(range(v.lanes))
        if v.width > 16:
            value = v.join(*reversed(v.halves(value)))
        v.store(v.asm.args.a.at(), value)
        finish(v.asm)(out := np.zeros(v.lanes, np.float32))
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

"""Graphs of every dtype, and of several at once, against NumPy."""

import operator
import zlib
from functools import cache, partial

import numpy as np
import pytest

from jitgen.dtypes import BF16, BOOL, DTYPES, F16, F32, F64, S8, S32, S64, U8, U16, U64
from jitgen.expr import division, elements, integers, ops
from jitgen.expr.graph import constant, variable
from jitgen.expr.lower import Lowering
from jitgen.simd.loops import spans
from tests.asm.building import assembler, assert_same_values, finish, numpy_type
from tests.guard import guarded

TYPES = [*DTYPES, BOOL]
COUNT = 1024 + 67

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own

# Each operation on nodes, and the kinds of operand that it takes. NumPy's has the same name.
BINARY = {
    "add": (operator.add, "fiub"),
    "subtract": (operator.sub, "fiu"),
    "multiply": (operator.mul, "fiub"),
    "divide": (operator.truediv, "f"),
    "floor_divide": (division.floor_divide, "fiu"),
    "remainder": (division.remainder, "fiu"),
    "fmod": (division.fmod, "fiu"),
    "left_shift": (integers.left_shift, "iu"),
    "right_shift": (integers.right_shift, "iu"),
    "bitwise_and": (operator.and_, "iub"),
    "bitwise_or": (operator.or_, "iub"),
    "bitwise_xor": (operator.xor, "iub"),
    "minimum": (ops.minimum, "fiub"),
    "maximum": (ops.maximum, "fiub"),
    "less": (operator.lt, "fiub"),
    "greater_equal": (operator.ge, "fiub"),
    "equal": (ops.equal, "fiub"),
    "not_equal": (ops.not_equal, "fiub"),
}
UNARY = {
    "negative": (operator.neg, "fiu"),
    "absolute": (abs, "fiub"),
    "invert": (operator.invert, "iub"),
    "isnan": (ops.isnan, "fiub"),
    "sqrt": (ops.sqrt, "f"),
    "floor": (ops.floor, "f"),
}


@cache
def samples(dtype):
    """Two arrays: every pair of 32 awkward values, then random ones of every magnitude."""
    rng, kind = np.random.default_rng(0), numpy_type(dtype)
    if dtype == BOOL:
        return rng.random((2, COUNT)) < 0.5
    small = [0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 33, 63, 64, 127, -128, 255]
    if dtype.is_float:
        ties = [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-20, 65519.9, 2**31 - 0.5, 2**32 - 0.5]
        odd = [-0.0, 0.1, -0.9, 2.5, np.inf, -np.inf, np.nan, 3e-8, 1e-40, -(2**63), 1.8e19]
        awkward = np.array(small + ties + odd).astype(kind)
        drawn = rng.standard_normal((2, COUNT)) * 2.0 ** rng.integers(
            -8, 8 * dtype.size, (2, COUNT)
        )
    else:
        edges = [2 ** (bits - 1) + step for bits in (16, 32, 64) for step in (-1, 0, 1)]
        ties = [2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**60 + 2**36, -(2**60) - 2**36 - 1]
        awkward = np.array(
            [n % 2**64 for n in [*small, *edges, *ties, 2049, 2**63 + 2**39 + 1]], "u8"
        )
        drawn = rng.integers(-(2**63), 2**63, (2, COUNT)) >> rng.integers(0, 64, (2, COUNT))
    values = drawn.astype(kind)
    values[:, :1024] = np.repeat(awkward.astype(kind), 32), np.tile(awkward.astype(kind), 32)
    return values


def evaluate(roots, values, *, known_count=False, overlap=False):
    """Each root's values. An array of one element is broadcast."""
    count = max(map(len, values.values()))
    results = [guarded(np.zeros(count, numpy_type(root.dtype)), "back") for root in roots]
    arrays = [guarded(array, "back") for array in values.values()] + results
    asm = assembler()
    table = asm.args.a

    def place(span, index, dtype):
        return asm.integer(table.at(index, 8)).at(span.index, dtype.size) + span.ahead * dtype.size

    def load(span, index, dtype):
        if len(arrays[index]) < count:
            return elements.broadcast(span.v, asm.integer(table.at(index, 8)).at(), dtype)
        return elements.load(span.v, place(span, index, dtype), dtype)

    v = elements.vectors_for(asm, roots)
    for span in spans(v, count if known_count else asm.args.b):
        loads = {node: partial(load, span, index, node.dtype) for index, node in enumerate(values)}
        lowering = Lowering(span.v, loads)
        if overlap:
            lowering.overlap(roots)
        for index, root in enumerate(roots, len(values)):
            value = lowering.value(root)
            elements.store(span.v, place(span, index, root.dtype), value, root.dtype)
    finish(asm)(np.array([array.ctypes.data for array in arrays]), count)
    return results


def check(cases, values, **options):
    """`cases` has a label, a node, its values and optionally where those are defined."""
    results = evaluate([case[1] for case in cases], values, **options)
    for found, (label, _, expected, *defined) in zip(results, cases):
        where = defined[0] if defined else slice(None)
        assert_same_values(found[where], expected[where], label)


def fits(x, dtype):
    """Where `x.astype(dtype)` is defined."""
    if x.dtype.kind in "iub" or dtype.kind not in "iu":
        return np.ones(x.shape, bool)
    whole = np.trunc(x.astype(np.float64))
    return (whole >= dtype.limits[0]) & (whole < float(dtype.limits[1] + 1))


@pytest.mark.parametrize("source", TYPES, ids=repr)
def test_every_conversion(isa, source):
    x, a = samples(source)[0][::-1].copy(), variable("a", source)
    for sizes in (1, 2, 4), (8,):  # the widest type decides how full the registers are
        targets = [dtype for dtype in TYPES if dtype.size in sizes]
        cases = [(t, a.astype(t), x.astype(numpy_type(t)), fits(x, t)) for t in targets]
        check(cases, {a: x}, known_count=source.kind == "u")


@pytest.mark.parametrize("dtype", TYPES, ids=repr)
def test_every_operation(isa, dtype):
    (x, y), a, b = samples(dtype), variable("a", dtype), variable("b", dtype)
    cases = [("where", ops.where(a < b, b, a), np.where(x < y, y, x))]
    for table, nodes, arrays in (BINARY, (a, b), (x, y)), (UNARY, (a,), (x,)):
        for name, (function, kinds) in table.items():
            if dtype.kind in kinds:
                # NumPy leaves the sign of the extreme of two zeros open.
                defined = (x != 0) | (y != 0) | (name not in ("minimum", "maximum"))
                cases.append((name, function(*nodes), getattr(np, name)(*arrays), defined))
    check(cases, {a: x, b: y}, known_count=True)


@pytest.mark.parametrize("dtype", [S8, U8, U16, S32, S64, U64], ids=repr)
def test_constant_counts_and_divisors(dtype):
    x, a = samples(dtype)[0], variable("a", dtype)
    names = "floor_divide", "remainder", "left_shift", "right_shift"
    numbers = [0, 1, 4, 7, 64, *dtype.limits, *[-1, -4] * (dtype.kind == "i")]
    cases = [((f, n), BINARY[f][0](a, n), getattr(np, f)(x, n)) for f in names for n in numbers]
    check(cases, {a: x})


@pytest.mark.parametrize("dtype", [S8, U8], ids=repr)
def test_every_pair_of_bytes_divides(dtype):
    x, y = np.indices((256, 256)).reshape(2, -1).astype(numpy_type(dtype))
    a, b = variable("a", dtype), variable("b", dtype)
    check([("//", division.floor_divide(a, b), x // y)], {a: x, b: y})


def test_int64_compares_exactly_with_uint64(isa):
    x, y, a, b = samples(S64)[0], samples(U64)[1], variable("a", S64), variable("b", U64)
    cases = []
    for name in "less", "less_equal", "equal", "not_equal":
        cases.append((name, integers.compare(name, a, b), getattr(np, name)(x, y)))
        cases.append((name, integers.compare(name, b, a), getattr(np, name)(y, x)))
    check(cases, {a: x, b: y})


@pytest.mark.parametrize("dtype", [F16, BF16], ids=repr)
def test_a_half_type_rounds_its_constants_and_every_step(isa, dtype):
    (x, y), a, b = samples(dtype), variable("a", dtype), variable("b", dtype)
    number = numpy_type(dtype).type
    cases = [(n, a + n - a, x + number(n) - x) for n in (0.1, 1e-7, 65519.0, 65520.0, -3.4e38)]
    cases.append(("steps", (a * b + a) / 3, (x * y + x) / number(3)))
    cases.append(
        (
            "bits",
            (a.view(U16) ^ 0x8001).view(dtype),
            (x.view("u2") ^ 0x8001).view(x.dtype),
            np.isfinite(x),
        )
    )
    check(cases, {a: x, b: y})


def test_any_byte_but_zero_is_true(isa):
    x, a = np.arange(256).astype(np.uint8), variable("a", BOOL)
    roots = [a ^ constant(1, BOOL), a | constant(0, BOOL), a.astype(F64)]
    for found, expected in zip(evaluate(roots, {a: x.view(bool)}), [x == 0, x != 0, x != 0]):
        assert found.tobytes() == expected.astype(found.dtype).tobytes()


def random_graph(rng, count):
    """Variables with their arrays, and cases in which each step converts and combines others."""
    values, steps = {}, []
    for index in range(4):
        dtype = TYPES[rng.integers(len(TYPES))]
        array = values[node := variable(f"x{index}", dtype)] = rng.choice(
            samples(dtype)[0], 1 if index == 3 else count
        )
        steps.append((node.attributes[0], node, np.resize(array, count), np.ones(count, bool)))

    def drawn(dtype):
        _, node, x, defined = steps[-1 - min(len(steps) - 1, int(rng.exponential(3)))]
        return node.astype(dtype), x.astype(numpy_type(dtype)), defined & fits(x, dtype)

    for _ in range(8):
        dtype = TYPES[rng.integers(len(TYPES))]
        (a, x, x_defined), (b, y, y_defined) = drawn(dtype), drawn(dtype)
        name = rng.choice(
            [name for name in BINARY if dtype.kind in BINARY[name][1]] + ["where"] * 3
        )
        defined = x_defined & y_defined
        if name == "where":
            condition, holds, holds_defined = drawn(BOOL)
            steps.append(
                (name, ops.where(condition, a, b), np.where(holds, x, y), defined & holds_defined)
            )
        else:
            defined &= (x != 0) | (y != 0) | (name not in ("minimum", "maximum"))
            steps.append((name, BINARY[name][0](a, b), getattr(np, name)(x, y), defined))
    return values, steps[4:]


def test_random_graphs(isa, fuzz):
    for seed in range(60 if fuzz else 4):
        rng = np.random.default_rng([seed, zlib.crc32(isa.encode())])
        values, steps = random_graph(rng, int(rng.integers(2, 150)))
        cases = [(f"{seed}, {name}: {node}", node, *rest) for name, node, *rest in steps]
        check(cases, values, known_count=seed % 2, overlap=seed % 4 > 1)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (ops.exp, S32),
        (operator.neg, BOOL),
        (lambda a: a / a, U8),
        (lambda a: a - a, BOOL),
        (lambda a: a & a, F16),
        (lambda a: integers.left_shift(a, 1), F32),
        (lambda a: division.remainder(a, a), BOOL),
    ],
)
def test_an_operation_names_the_type_that_it_does_not_take(function, dtype):
    a = variable("a", dtype)
    with pytest.raises(TypeError, match=f"does not take {dtype}"):
        evaluate([function(a)], {a: samples(dtype)[0]})

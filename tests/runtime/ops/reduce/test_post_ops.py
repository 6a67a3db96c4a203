"""Post-ops, the error of each activation, and conversion to `out_dtype`."""

import math

import numpy as np
import pytest

import jitgen
from jitgen import Accumulate, Binary, Eltwise
from tests.runtime.ops.reduce.oracle import BFLOAT16, FLOATS, INTEGERS

DISTINCT = pytest.mark.parametrize("isa", ["sse41", "avx", "avx2", "avx512"], indirect=True)
SPECIAL = [np.inf, -np.inf, np.nan, 0, 1e-45, -1e-45, 3.4e38, -3.4e38]


def logistic(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def finite_below(x):
    return np.maximum(x, -1e300)


# Each function in float64, and the most error that docs/accuracy.md allows it, in last places.
ACTIVATIONS = {
    "exp": (np.exp, 1.1),
    "log": (np.log, 1),
    "sigmoid": (logistic, 2.5),
    "tanh": (np.tanh, 3),
    "gelu": (lambda x: finite_below(x) * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, 4),
    "swish": (lambda x: finite_below(x) * logistic(x), 4),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 2),
    "soft_relu": (lambda x: np.logaddexp(0, x), 2.5),
    "mish": (lambda x: finite_below(x) * np.tanh(np.logaddexp(0, x)), 4),
    "round": (np.rint, 0),
    "sqrt": (np.sqrt, 0.5),
    "square": (np.square, 0.5),
    "abs": (np.abs, 0),
    "relu": (lambda x: np.maximum(x, 0), 0),
}


def each(x, *post_ops, **options):
    return jitgen.max(x, (), post_ops=post_ops, **options)


@DISTINCT
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_error(isa, name, fuzz):
    patterns = np.arange(0, 2**32, 4_099 if fuzz else 1_000_003).astype(np.uint32)
    x = np.concatenate([patterns.view(np.float32), np.linspace(-105, 90, 4_001, dtype=np.float32)])
    x = np.append(x, np.float32(SPECIAL))
    function, allowed = ACTIVATIONS[name]
    got = each(x, Eltwise(name))
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        distance = abs(got - exact)
        errors = distance / np.spacing(np.minimum(abs(rounded), 3e38))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    if name in ("swish", "mish"):  # its gate is subnormal there
        assert np.all(distance[x < -87] < 1e-42)
        finite &= x >= -87
    assert errors[finite].max() <= allowed


@DISTINCT
def test_activations_with_an_absolute_error(isa):
    x = np.float32([*np.linspace(-12, 12, 2_001), *SPECIAL])
    wide = finite_below(x.astype(np.float64))
    hard, bounded = (wide / 6 + 0.5).clip(0, 1), wide.clip(-100, 100)
    smooth = (1 + np.tanh(math.sqrt(2 / math.pi) * (bounded + 0.044715 * bounded**3))) / 2
    for name, exact in (
        ("hardsigmoid", hard),
        ("hardswish", wide * hard),
        ("gelu_tanh", wide * smooth),
    ):
        np.testing.assert_allclose(each(x, Eltwise(name)), exact, rtol=2e-7, atol=2e-7)


@pytest.mark.parametrize("beta", [-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3])
@pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"], indirect=True)
def test_pow(isa, beta):
    x = np.float32([*np.linspace(-9, 9, 101), np.inf, np.nan, 1e-10, 1e30])
    with np.errstate(all="ignore"):
        expected = (-2 * x.astype(np.float64) ** beta).astype(np.float32)
    np.testing.assert_allclose(each(x, Eltwise("pow", -2, beta)), expected, 2.4e-7, 1e-44)


@DISTINCT
def test_comparisons_and_prelu(isa):
    x = np.float32([-np.inf, -2, -0.0, 0, 0.5, np.inf, np.nan])
    x, y = np.broadcast_arrays(x, x[:, None])
    relations = np.greater_equal, np.greater, np.less_equal, np.less, np.equal, np.not_equal
    for name, relation in zip(("ge", "gt", "le", "lt", "eq", "ne"), relations, strict=True):
        np.testing.assert_array_equal(each(x, Binary(name, y)), relation(x, y))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(each(x, Binary("prelu", y)), np.where(x > 0, x, x * y))


@DISTINCT
def test_alpha_and_beta(isa):
    x = np.float32([-3, -0.5, 0, 2, np.nan])
    for post_op, expected in [
        (Eltwise("relu", 0.25), np.where(x < 0, x / 4, x)),
        (Eltwise("linear", 2, -1), 2 * x - 1),
        (Eltwise("linear", beta=3), x + 3),
        (Eltwise("clip", -1, 1), x.clip(-1, 1)),
        (Eltwise("clip", beta=0), np.minimum(x, 0)),
        (Eltwise("swish", -1.5), x * logistic(-1.5 * x)),
        (Eltwise("elu", 0.5), np.where(x > 0, x, np.expm1(x) / 2)),
        (Eltwise("soft_relu", 3), np.log1p(np.exp(3 * x)) / 3),
        (Eltwise("soft_relu", -1), np.log(logistic(x))),
        (Eltwise("hardsigmoid", 0.25, 0.625), (x / 4 + 0.625).clip(0, 1)),
        (Eltwise("hardswish", -0.5, 0.75), x * (0.75 - x / 2).clip(0, 1)),
    ]:
        np.testing.assert_allclose(each(x, post_op), expected, rtol=1e-6)


@DISTINCT
def test_binary_operations_keep_nan(isa):
    x, y = np.float32([1, 8, np.nan, 2]), np.float32([4, -2, 1, np.nan])
    functions = np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum
    for name, function in zip(("add", "sub", "mul", "div", "min", "max"), functions):
        np.testing.assert_array_equal(each(x, Binary(name, y)), function(x, y))


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 1_100, 3), 2), ((5, 20, 37), 1), ((5, 700, 3), 1)], ids=str
)
def test_a_chain_with_broadcast_operands(isa, guard, shape, axis):
    rng = np.random.default_rng(0)
    a = guard(rng.standard_normal(shape, np.float32))[::-1]
    means = a.mean(axis, np.float64)
    bias, scale, full, out = (
        guard(rng.uniform(1, 2, size).astype(np.float32))
        for size in (means.shape[1], (5, 1), means.shape[::-1], means.shape)
    )
    expected = (np.tanh((means + bias) * scale) + 0.5 * out - full.T) / 3 + out
    chain = [Binary("add", bias), Binary("mul", scale), Eltwise("tanh"), Accumulate(0.5)]
    chain += [Binary("sub", full.T), Binary("div", 3), Accumulate()]
    assert jitgen.mean(a, axis, out=out, post_ops=chain) is out
    np.testing.assert_allclose(out, expected, atol=1e-6)


def test_the_longest_chain():
    chain = [Binary("add", np.arange(5) * step) for step in range(32)]
    got = jitgen.sum(np.ones((3, 5), np.float32), 0, post_ops=chain)
    assert got.tolist() == [3 + 496 * index for index in range(5)]


def test_an_operand_may_be_out_and_is_read_at_each_call():
    out = np.arange(3_000, dtype=np.float32)
    a, chain = np.ones((2, 3_000), np.float32), [Binary("add", out[::-1])]
    for _ in range(2):
        expected = out[::-1] + 2
        np.testing.assert_array_equal(jitgen.sum(a, 0, out=out, post_ops=chain), expected)


def test_accumulate_adds_once_though_an_overflow_repeats_the_reduction():
    a, out = np.ones((3_000, 2), np.float32), np.full(3_000, 10, np.float32)
    a[-1] = 3e38
    jitgen.mean(a, 1, out=out, post_ops=[Accumulate()])
    assert out.tolist() == [11] * 2_999 + [a[-1, 0]]


def test_post_ops_see_unrounded_and_wrapped_results():
    halve = [Eltwise("linear", 0.5)]
    assert jitgen.sum(np.full(2, 60_000, np.float16), post_ops=halve) == 60_000
    assert jitgen.sum(np.int8([100, 100]), post_ops=halve, out_dtype=np.int16) == 100
    assert jitgen.sum(np.int8([100, 100]), dtype=np.int8, post_ops=halve, out_dtype=float) == -28


def test_integers_that_become_floats_do_not_wrap():
    hundreds, large = (
        np.full(10, 100, np.int8),
        np.int64([[2**62] * 4, [2**62 + 1, -(2**62), 0, 0]]),
    )
    assert jitgen.prod(hundreds, out_dtype=np.float32) == np.float32(1e20)
    assert jitgen.prod(hundreds, initial=-2, out=np.ones((), "f4"), out_dtype="f4") == np.float32(
        -2e20
    )
    assert jitgen.prod(hundreds, post_ops=[Eltwise("linear", 1e-18)], out_dtype=np.int8) == 100
    assert jitgen.sum(large, 1, keepdims=True, out_dtype=float).tolist() == [[2**64], [1]]
    assert jitgen.sum(np.uint64([2**63] * 3), out_dtype=BFLOAT16) == 3 * 2.0**63
    assert jitgen.sum([True], initial=2**63 - 1, out_dtype=float) == 2**63
    assert jitgen.prod([3] * 39, out_dtype=float) == float(3**39)
    assert jitgen.prod(np.float32([2**100, 2**100]), out_dtype=float) == 2.0**200
    for options in {"out_dtype": np.int64}, {"dtype": np.int64, "out_dtype": float}:
        assert jitgen.prod(hundreds, **options) == np.prod(hundreds)


def saturated(value, dtype):
    limits = np.iinfo(dtype)
    return 0 if math.isnan(value) else round(min(max(value, limits.min), limits.max))


@pytest.mark.parametrize("source", ["float32", "float64", "int64", "uint64", "int8"])
@pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"], indirect=True)
def test_out_dtype_rounds_to_even_and_saturates(isa, source):
    edges = [sign * 2**bits + step for sign in (1, -1) for bits in range(65) for step in (-1, 0, 1)]
    if source.startswith("float"):
        x = np.array([*map(float, edges), 0.5, 1.5, 2.5, -0.5, -1.5, 2**32 - 0.5, *SPECIAL], source)
    else:
        x = np.array([saturated(edge, source) for edge in edges], source)
    for dtype in INTEGERS:
        assert each(x, out_dtype=dtype).tolist() == [saturated(n, dtype) for n in x.tolist()]
    for dtype in FLOATS:
        with np.errstate(over="ignore"):
            expected = x.astype(np.float64).astype(dtype).astype(np.float64)
        np.testing.assert_array_equal(each(x, out_dtype=dtype).astype(np.float64), expected)


@DISTINCT
def test_float64_is_rounded_to_a_half_type_only_once(isa):
    for dtype, last_place in (np.float16, 2.0**-10), (BFLOAT16, 2.0**-7):
        x = 1 + last_place / 2 + np.array([2.0**-40, 0, -(2.0**-40)])
        assert each(x, out_dtype=dtype).tolist() == [1 + last_place, 1, 1]


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Eltwise("softplus"), ValueError, "one of relu"),
        (lambda: Eltwise("tanh", 2), ValueError, "takes no alpha"),
        (lambda: Eltwise("relu", "0.1"), TypeError, "alpha"),
        (lambda: Eltwise("linear", np.nan), ValueError, "alpha"),
        (lambda: Eltwise("clip", 1, 0), ValueError, "alpha <= beta"),
        (lambda: Eltwise("soft_relu", 0), ValueError, "divides by alpha"),
        (lambda: Binary("pow", 2), ValueError, "one of add"),
        (lambda: Binary("add", 1j), TypeError, "real numbers"),
        (lambda: Binary("add", np.ma.ones(3)), TypeError, "masked"),
        (lambda: Accumulate(1e39), ValueError, "scale"),
        (lambda: each(ONES, Accumulate()), ValueError, "pass out="),
        (lambda: each(ONES, "relu"), TypeError, r"post_ops\[0\]"),
        (lambda: each(ONES, *[Eltwise("abs")] * 33), ValueError, "at most 32"),
        (lambda: each(ONES, Binary("add", np.ones(2))), ValueError, r"\(2,\).*\(2, 3\)"),
        (lambda: each(ONES, Binary("add", np.ones((1, 2, 3)))), ValueError, "broadcast"),
        (lambda: each(np.ones(3), Eltwise("abs")), TypeError, "float64.*out_dtype"),
        (lambda: each([1, 2], Eltwise("abs")), TypeError, "int64.*out_dtype"),
        (lambda: each(ONES, Eltwise("abs"), out=ONES.astype(int)), TypeError, "out_dtype"),
        (lambda: jitgen.sum(ONES, post_ops=Eltwise("abs")), TypeError, "list or tuple"),
    ],
)
def test_bad_post_ops_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()

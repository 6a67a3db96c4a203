"""Each thing that can be traced means what it does in NumPy, and the rest is refused by name."""

import functools
import inspect
import math
import operator

import numpy as np
import pytest
import scipy.special
from numpy import asarray
from numpy.lib.stride_tricks import sliding_window_view

import jitgen
from jitgen.expr.numpy_functions import ON_FLOATS, ON_INTEGERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 5, 21))
GAPS = np.where(RNG.random(X.shape) < 0.2, np.nan, X)
GAPS[0] = np.nan
INTEGERS = RNG.integers(-100, 100, (7, 19), np.int8)


def assert_as_numpy(function, *arguments, rtol=1e-12):
    results, expected = jitgen.jit(function)(*arguments), function(*arguments)
    for n, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert type(result) is type(wanted), n
        np.testing.assert_allclose(result, wanted, rtol, rtol, err_msg=str(n), strict=True)


def ufuncs(table):
    return [getattr(np, x, None) or getattr(scipy.special, x) for x in sorted(table) if x != "clip"]


def test_every_ufunc_of_floats():
    def function(x, y):
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs(ON_FLOATS)]

    assert_as_numpy(function, X[1].ravel(), GAPS[2].ravel())


def test_every_ufunc_of_integers():
    def function(x, y):
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs(ON_INTEGERS)]

    assert_as_numpy(function, INTEGERS[0] | 1, abs(INTEGERS[1]) % 9)


def test_python_numbers_are_weak_and_numpy_scalars_are_not():
    def function(x, n, h, typed):
        u = x.astype(np.uint8)
        return x + 1, x * n, x * h, x + typed, u < 300, u > -n, np.sqrt(h) * x.astype("f4"), x**n

    assert_as_numpy(function, INTEGERS, 3, 0.5, np.int32(4))
    with pytest.raises(OverflowError, match="300 out of bounds for int8"):
        jitgen.jit(lambda x, n: x + n)(INTEGERS, 300)


@pytest.mark.parametrize("exponent", [-1, INTEGERS])
def test_an_integer_has_no_negative_power(exponent):
    with pytest.raises(ValueError, match="negative integer powers"):
        jitgen.jit(lambda x, n: x**n)(INTEGERS, exponent)


def test_element_wise_functions():
    def function(x, n):
        return (
            *divmod(x, 0.3),
            np.clip(x, None, 0.5) + x.clip(min=n[0, 0]) + np.clip(0.1, x, 1),
            np.clip(n, -1000, 50),
            np.round(x, 2) + np.around(x * 100, -1),
            np.nan_to_num(1 / np.rint(x), nan=3, neginf=-7),
            np.isclose(x, np.round(x, 1), atol=0.02, equal_nan=True),
            np.full_like(n, 3) + np.ones_like(n, np.float32) + np.zeros_like(n),
            np.select([x > 1, x > 0], [x, 2], 3) + np.sinc(x),
            np.asarray(n, float) + np.array(n) if isinstance(n, np.ndarray) else 0,
            n.view(np.uint8) + np.dot(n[0], n[1]) + (n > 0) ** 2,
            np.outer(n[0], n[:2]),
            np.add(n, 100, dtype=np.int16),
            x * np.arange(x.shape[-1]) + [1.5],
        )

    assert_as_numpy(function, GAPS, INTEGERS)


def test_views():
    def function(x):
        y = x * 2
        return (
            y[1:, ::-2, -3:100] + y[0, ..., None, 2][::2],
            y[-1, 2, 3],
            y[4:2],
            y.T + y.transpose(2, 1, 0),
            np.moveaxis(y, 0, -1).mT.swapaxes(0, 1),
            y.reshape(x.shape[0] // 2, -1, 3, 7),
            y.T.reshape(-1),
            (y + x[0]).ravel(),
            y.sum(-1).flatten(),
            np.squeeze(np.expand_dims(y, (0, 2))),
            np.flip(y, 1) - np.broadcast_to(x[0, 0], x.shape),
            np.diff(x, 2, axis=1),
            x,
        )

    assert_as_numpy(function, X)


def test_views_that_numpy_builds_from_others():
    def function(x):
        y = x[0] * 2
        return (
            np.fliplr(y) + np.flipud(y),
            *(np.rot90(x, k, (2, 0)) for k in (1, 2, -1)),
            *np.split(y, 3, 1),
            *np.array_split(y, 4, axis=-1),
            *np.split(y, [1, 3, 99]),
            *np.meshgrid(y[0], y[:, 0], x[:2, 0, 0]),
            *np.meshgrid(y[0], y[:, 0], sparse=True, indexing="ij"),
            *np.broadcast_arrays(y[:, :1], y[0]),
            *(np.diagonal(x, k, 2, 0) for k in (0, 2, -18, 30)),
            np.atleast_2d(y[0]) + np.atleast_1d(y.trace(1)),
            sliding_window_view(y, (2, 4)).max((-1, -2)),
            sliding_window_view(x.sum(0), 18, -1).mean(-1),
        )

    assert_as_numpy(function, X)


def test_formulas():
    def function(x, gaps, n):
        p, y = x[..., :3], x[0]
        return (
            np.polyval([1, 2.5, y[0, 0]], x) + np.polyval(y[0, :4], x),
            np.polyval([1, 2], n),
            np.cross(p, p[0, 1]),
            np.cross(n[:3], n[3:6], axis=0),
            np.trapezoid(x) + np.trapezoid(x, y[0]) + np.trapezoid(x, x * x),
            np.trapezoid(x, y[:, 0], axis=1) + np.trapezoid(x, dx=0.5, axis=1),
            *np.gradient(y, 2, 0.5),
            np.gradient(n, axis=-1),
            np.triu(x, 2) + np.tril(x, -1),
            np.tril(n[0]),
            np.subtract.outer(y, n[0]),
            np.dot(x, y[0]) + x.dot(2)[..., 0],
            np.isposinf(1 / np.rint(x)) ^ np.isneginf(1 / np.rint(y)),
            np.nanargmax(gaps[1:], -1) + np.nanargmin(gaps),
            np.array([np.allclose(x, x + 1e-9), np.allclose(x, y), np.array_equal(x, y)]),
            np.array([np.array_equal(gaps, gaps), np.array_equal(gaps, gaps, equal_nan=True)]),
        )

    assert_as_numpy(function, X, GAPS, INTEGERS)


@pytest.mark.parametrize("dtype", ["float64", "int8", "bool"])
def test_einsum(dtype):
    def function(x):
        y, square = x[0], x[:5, :, :5]
        return (
            np.einsum("ij,ij->i", y, y),
            np.einsum("...k, ...k", x, y),
            np.einsum("Bij,kj,i->kB", x, y, y[:, 0]),
            np.einsum("ji", y),
            np.einsum("iji->ji", square),
            np.einsum("iii", square),
        )

    assert_as_numpy(function, np.rint(X * 9).astype(dtype))


def test_simple_powers_at_the_ends_of_the_range():
    x = np.array([0, 5e-324, 1e-155, 1e-80, 0.3, 1e77, 1e160, np.inf, np.nan])
    powers = jitgen.jit(lambda x: (x**-2, x**-0.5, x**4))
    for y in x, -x:
        np.testing.assert_allclose(powers(y), powers.__wrapped__(y), 1e-15, 1e-323)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_reductions(axis):
    def function(x, gaps):
        mask = x[0] > 0
        plain = np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.ptp
        skipping = np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin
        return (
            *(reduce(x, axis) for reduce in plain),
            *(reduce(gaps, axis, keepdims=True) for reduce in skipping),
            x.std(axis, ddof=1, where=mask),
            np.nanvar(gaps, axis, correction=2),
            x.max(axis, initial=0.5, where=mask),
            x.sum(axis, initial=3, where=mask),
            np.linalg.vector_norm(x, axis=axis, ord=3),
            np.add.reduce(x, axis),
            np.average(x, axis, weights=abs(x)),
        )

    assert_as_numpy(function, X, GAPS)


def test_norms_dot_products_and_positions():
    def function(x, gaps):
        return (
            *(np.linalg.norm(x, order, 1) for order in (None, 0, 1, math.inf, -math.inf, 0.5)),
            *(np.linalg.norm(x[0], order) for order in (None, "fro", 1, -math.inf)),
            np.vecdot(x, x[0]),
            np.linalg.vecdot(x, x, axis=0),
            np.average(x, 1, weights=np.arange(5)),
            gaps.argmax(),
            gaps[1:].T.argmin(0, keepdims=True),
            np.rint(x).T.argmax(),
        )

    assert_as_numpy(function, X, GAPS)


def test_reductions_of_no_elements():
    assert_as_numpy(
        lambda x: (x.sum(0), x.prod(), x.mean(0), x.any(0), x.max(1), x.min(initial=2), x + 1),
        np.ones((0, 3)),
    )
    for name in "max", "argmin":
        with pytest.raises(ValueError, match=r"zero-size|empty"):
            jitgen.jit(lambda x, name: getattr(x, name)(0))(np.ones((0, 3)), name)


def test_a_temporary_may_change_in_place():
    def function(x, n):
        y = same = n.astype(np.float32)
        y += x
        np.multiply(y, y, out=y)
        total = 0
        for row in n[:3]:
            total += row
        return same, total

    assert_as_numpy(function, X[0, 0, :19], INTEGERS)


def test_ufuncs_and_functions_may_store_in_a_temporary():
    def function(x, n):
        y, z, filled = x * 2, x / np.rint(x), np.empty_like(x)
        np.clip(y, -1, 1, out=y)
        np.copyto(y, 7, where=n > 50)
        np.nan_to_num(z, copy=False, posinf=9, neginf=-9)
        filled.fill(x.nbytes)
        return np.divide(x, n % 3, out=np.ones_like(x), where=n % 3 != 0), y, z, filled

    assert_as_numpy(function, X[0, :, :19], INTEGERS[0])


def test_less_usual_spellings():
    def function(x):
        return (
            np.sum([x, x * 2], axis=0) + np.mean([x.max(), 1]) + x.imag + np.fix(x * 3),
            np.diff(x, prepend=0, append=x[..., :2]),
            x.take(-2, axis=1) + np.take(x, 30) + np.vdot(x, x) + round(x.sum(), 1),
            asarray(x).astype("f4", casting="same_kind").ravel("C") * np.isrealobj(x),
        )

    assert_as_numpy(function, X)


def test_constants_convert_to_every_dtype(isa):
    def function(x):
        return [x[:0].sum(dtype="f2"), *(np.ones_like(x).astype(each) for each in "?bHiQefd")]

    assert_as_numpy(function, np.ones(3, np.float32))


def _assign(x):
    x[0] = 1


def _add_in_place(x):
    x += 1


def _read_an_old_view(x):
    y = x.copy()
    row, y[0, 0] = y[0], 1
    return row + 1


REFUSED = [
    (lambda x: x if x.sum() > 0 else -x, "truth"),
    (lambda x: x[x > 0], "indexing with an array"),
    (lambda x: x[[0, 1]], "indexing with an array"),
    (lambda x: x @ x.T, "matrix product @"),
    (lambda x: np.sort(x), "sort"),
    (lambda x: x.cumsum(), "cumsum"),
    (lambda x: np.add.accumulate(x), r"add\.accumulate"),
    (lambda x: math.exp(x[0, 0]), "Python number"),
    (lambda x: np.float32(x), "conversion"),
    (lambda x: np.dot(x, x.T), "matrix product"),
    (lambda x: np.pad(x, 1, "median"), "padding by"),
    (lambda x: np.negative(y := x.copy().T, out=y), "view that is no slice"),
    (_read_an_old_view, "changed since"),
    (lambda x: x.reshape(-1, order="F"), "this call of reshape"),
    (_assign, "in place"),
    (_add_in_place, "in place"),
]


@pytest.mark.parametrize(("function", "operation"), REFUSED)
def test_what_cannot_be_traced_is_named_with_its_line(function, operation):
    lines, first = inspect.getsourcelines(function)
    place = rf"{operation}.*test_numpy\.py, line {first + len(lines) - 1}\)"
    with pytest.raises(TypeError, match=place):
        jitgen.jit(function)(X[0])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x + x.T, ValueError),
        (lambda x: x[9], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x.sum(2), np.exceptions.AxisError),
        (lambda x: x.reshape(4, -1), ValueError),
        (lambda x: x & 1, TypeError),
        (lambda x: np.concatenate([x, x.T]), ValueError),
        (lambda x: np.stack([x, x[1:]]), ValueError),
        (lambda x: np.split(x, 2), ValueError),
        (lambda x: np.pad(x, -1), ValueError),
        (lambda x: np.einsum("ij,j->k", x, x[0]), ValueError),
        (lambda x: np.einsum("i", x), ValueError),
        (lambda x: np.einsum("ii", x), ValueError),
        (lambda x: np.nanargmax(x * np.nan, 1), ValueError),
        (lambda x: sliding_window_view(x, 6, 0), ValueError),
        (lambda x: operator.setitem(x.copy(), 0, x), ValueError),
        (lambda x: operator.setitem(x.copy(), x[0] > 0, 1), IndexError),
        (lambda x: x.max(where=x > 0), ValueError),
    ],
)
def test_mistakes_raise_what_numpy_raises(function, error):
    for each in function, jitgen.jit(function):
        with pytest.raises(error):
            each(X[0])


@pytest.mark.parametrize("step", [np.sin, lambda x: x[1:] + x[:-1], lambda x: x - x.mean()])
def test_a_huge_expression_is_refused(step):
    def function(x):
        for _ in range(10**6):
            x = step(x)
        return x

    with pytest.raises(ValueError, match=r"more than \d+ .*split it"):
        jitgen.jit(function)(np.ones(5000))


def test_maths_functions_count_by_their_length():
    with pytest.raises(ValueError, match="more than 8192 instructions"):
        jitgen.jit(lambda x: functools.reduce(lambda y, _: np.sin(y), range(999), x))(X)


@pytest.mark.parametrize("dtype", ["u4", "i8", "f8"])
def test_a_conversion_to_bfloat16_rounds_once(dtype):
    beside_ties = np.array([2**31 + 2**23 + 1, 2**31 + 3 * 2**23 - 1], dtype)
    result = jitgen.jit(lambda x: x.astype("bfloat16"))(beside_ties)
    assert result.astype("f8").tolist() == [129 * 2**24] * 2

"""The statistics, and `where=`, against NumPy and SciPy in float64."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jitgen
from tests.guard import PAGE, protect

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 37, 40)).astype(np.float32)
GAPS = np.where(RNG.random(X.shape) < 0.1, np.float32("nan"), X)
GAPS[:, 0] = np.nan
MASK = X[0] > -1

NUMPYS = ["var", "std", "argmax", "argmin", "any", "all", "count_nonzero", "nansum", "nanmean"]
NUMPYS += ["nanmax", "nanmin", "nanvar", "nanstd"]


def assert_like(result, expected):
    assert type(result) is type(expected)
    assert_allclose(result, expected, 2e-5, 2e-5, strict=True)


@pytest.mark.parametrize("name", [*NUMPYS, "logsumexp", "softmax"])
def test_as_numpy_or_scipy(name):
    theirs = getattr(np, name, None) or getattr(scipy.special, name)
    for x, axis in (X, None), (X, 1), (GAPS, 0), (GAPS, -1), ((X * 9).astype(np.int16), -1):
        expected = theirs(x.astype("f8") if x.dtype.kind == "i" and name not in NUMPYS else x, axis)
        assert_like(getattr(jitgen, name)(x, axis), expected)


def test_options():
    out = np.empty((5, 1, 1))
    assert jitgen.var(X, (1, 2), np.float64, out, 1, True, where=MASK) is out
    assert_allclose(out, np.var(X, (1, 2), np.float64, None, 1, True, where=MASK), 1e-13)
    assert_like(jitgen.std(X, 0, mean=X[:1], correction=0.5), X.std(0, mean=X[:1], ddof=0.5))
    assert_like(jitgen.nanmax(GAPS, 0, initial=1), np.nanmax(GAPS, 0, initial=1))
    assert_like(jitgen.all(X > 0, 0, where=~MASK), np.all(X > 0, 0, where=~MASK))
    assert_like(jitgen.argmax([[1, 3], [3, 2]], keepdims=True), np.array([[1]]))


def test_logsumexp_at_the_edges():
    inf, nan = np.inf, np.nan
    a = np.array([[0, -40], [-inf, -inf], [inf, 1], [inf, inf], [nan, 1], [1e4, 1e4], [1, 2]])
    plain = np.array([[0, -40], [3, 3], [1, 2.0]])
    assert_allclose(jitgen.logsumexp(a, 1), scipy.special.logsumexp(a, 1), 1e-14)
    for b in [1.0, -1.0], [3.0, -1.0], [0.0, 2.0]:
        for signed in False, True:
            options = {"b": np.array(b), "return_sign": signed}
            expected = scipy.special.logsumexp(plain, 1, **options)
            assert_allclose(jitgen.logsumexp(plain, 1, **options), expected, 1e-14)
    assert jitgen.logsumexp(np.empty(0)) == -inf


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_variance_is_accurate_far_from_zero(axis):
    x = (1e4 + RNG.standard_normal((700, 900))).astype(np.float32)
    assert_allclose(jitgen.var(x, axis), x.astype("f8").var(axis), 1e-5)


def test_half_types_are_reduced_in_float32():
    for dtype in np.float16, ml_dtypes.bfloat16:
        x = np.tile([-256, 256], 1000).astype(dtype)
        assert (jitgen.std(x).dtype, jitgen.std(x)) == (dtype, 256)


@pytest.mark.linux
def test_any_and_all_stop_early():
    """They would fault on the second half."""
    x = np.ones(2**22 + PAGE, bool)
    x, threads = x[-x.ctypes.data % PAGE :][: 2**22], jitgen.get_num_threads()
    x[: 2**20] = False
    jitgen.set_num_threads(1)
    protect(x.ctypes.data + 2**21, 2**21, 0)
    try:
        assert all(jitgen.any(x) and not jitgen.all(x) for _ in range(3))
    finally:
        protect(x.ctypes.data + 2**21, 2**21, 3)
        jitgen.set_num_threads(threads)


def test_a_search_starts_afresh_in_each_call():
    x = np.zeros(500_000, np.float32)
    for place in [0, 499_999, 250_001] * 2:
        assert not jitgen.any(x)
        x[place] = np.nan
        assert jitgen.any(x)
        assert jitgen.argmax(x) == place
        x[place] = 0


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min"])
def test_where(name):
    options = {"where": MASK} | ({} if name == "mean" else {"initial": 2})
    for x in X, (X * 9).astype(np.int8):
        assert_like(getattr(jitgen, name)(x, 0, **options), getattr(np, name)(x, 0, **options))


def test_where_with_the_other_options():
    kept = np.where(MASK, X, 0)
    assert_like(jitgen.vector_norm(X, axis=2, ord=3, where=MASK), np.linalg.norm(kept, 3, 2))
    out = np.empty((37, 40), np.uint8)
    jitgen.sum(X, 0, out=out, where=MASK, out_dtype=np.uint8, post_ops=[jitgen.Eltwise("abs")])
    assert_array_equal(out, np.rint(abs(kept.sum(0))))


def test_inside_a_jit_function():
    function = jitgen.jit(lambda x: jitgen.sum(jitgen.softmax(x, -1) * x, -1) + jitgen.var(x, 2))
    assert function.explain(X).startswith("kernel 1 of 1")
    assert_like(function(X), (scipy.special.softmax(X, -1) * X).sum(-1) + X.var(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jitgen.var(X, 3), np.exceptions.AxisError, "axis 3"),
        (lambda: jitgen.var(X, "0"), TypeError, "axis"),
        (lambda: jitgen.var(X, ddof="1"), TypeError, "ddof"),
        (lambda: jitgen.var(X, dtype="complex64"), TypeError, "dtype"),
        (lambda: jitgen.std(X * 1j), TypeError, "complex"),
        (lambda: jitgen.argmax(X, (0, 1)), TypeError, "integer"),
        (lambda: jitgen.argmax(X[:0], 0), ValueError, "empty"),
        (lambda: jitgen.sum(X, where=X), TypeError, "where"),
        (lambda: jitgen.sum(X, where=MASK.T), ValueError, "broadcast"),
        (lambda: jitgen.max(X, where=MASK), ValueError, "initial"),
        (lambda: jitgen.softmax(np.ma.array(X)), TypeError, "masked"),
        (lambda: jitgen.var(pd.Series([1, np.nan, 2])), TypeError, "missing"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_star_import_leaves_any_and_all_alone():
    assert {"any", "all"} <= set(dir(jitgen)) - set(jitgen.__all__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_positions_in_long_rows_with_nans_infinities_and_ties(isa, dtype):
    rng = np.random.default_rng(0)
    a = rng.integers(-20, 20, (24, 203)).astype(dtype)
    for row, value in zip(rng.integers(4, 24, 90), [np.nan, np.inf, -np.inf, np.inf, -np.inf] * 18):
        a[row, rng.integers(203)] = value
    a[0], a[1, :150] = -np.inf, np.inf
    np.testing.assert_array_equal(jitgen.argmax(a, 1), a.argmax(1))
    np.testing.assert_array_equal(jitgen.argmin(a, 1), a.argmin(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("first", [np.nan, -0.0])
def test_the_first_nan_or_zero_is_found_wherever_it_is(isa, guard, dtype, first):
    rows, columns = np.indices((150, 150))
    later = np.where((columns - rows) % 16 == 0, abs(first), -1 / (1 + columns))
    a = np.select([columns == rows, columns > rows], [first, later], -2).astype(dtype)
    np.testing.assert_array_equal(jitgen.argmax(guard(a), 1), np.arange(150))
    np.testing.assert_array_equal(jitgen.argmin(guard(-a), 1), np.arange(150))

"""Rounding error, range, special values, and independence from threads and alignment."""

import math
from fractions import Fraction

import numpy as np
import pytest

import jitgen
from tests.runtime.ops.reduce.oracle import BFLOAT16, FLOATS, assert_reduces

WIDTHS = pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"], indirect=True)
NATIVE_WIDTHS = [name for name in ("sse41", "avx2", "avx512") if name in jitgen.supported_isas()]


@pytest.fixture
def set_threads():
    before = jitgen.get_num_threads()
    yield jitgen.set_num_threads
    jitgen.set_num_threads(before)


def error_ratios(terms, dtype, lowest, outputs):
    """The RMS error of sums in each layout, over that of NumPy's on contiguous rows."""
    rows = np.random.default_rng(terms).uniform(lowest, 1, (outputs, terms)).astype(dtype)
    exact = rows.sum(1, np.longdouble)
    spaced = np.repeat(rows, 2, 1)[:, ::2]
    narrow = np.ascontiguousarray(rows.reshape(-1, 3, terms).transpose(0, 2, 1))
    sums = {
        "rows": jitgen.sum(rows, 1),
        "columns": jitgen.sum(np.asfortranarray(rows), 1),
        "three columns": jitgen.sum(narrow, 1).ravel(),
        "strided": jitgen.sum(spaced, 1),
    }
    pairwise = np.linalg.norm(rows.sum(1) - exact)
    return {name: float(np.linalg.norm(got - exact) / pairwise) for name, got in sums.items()}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.linux)])
@pytest.mark.parametrize("terms", [7, 16, 64, 128, 1_000, 2_048, 20_000])
@pytest.mark.parametrize("name", NATIVE_WIDTHS)
def test_error_is_within_twice_that_of_pairwise_summation(name, terms, dtype):
    with jitgen.use_isa(name):
        for lowest in 0, -1:
            ratios = error_ratios(terms, dtype, lowest, outputs=150 if terms > 5_000 else 600)
            assert max(ratios.values()) < 2, ratios


def test_mean_of_twenty_million_rows():
    assert jitgen.mean(np.ones((20_000_000, 2), np.float32), 0).tolist() == [1, 1]


def test_narrow_types_accumulate_widely(isa):
    assert jitgen.sum(np.ones(1000, BFLOAT16)) == 1000
    assert jitgen.sum(np.ones((3000, 2), np.float16), 0).tolist() == [3000, 3000]
    assert jitgen.mean(np.full(100, 60_000, np.float16)) == 60_000
    assert jitgen.sum(np.full(100, 2**31 - 1, np.int32)) == 100 * (2**31 - 1)


def test_sum_of_int32_does_not_overflow():
    assert jitgen.sum(np.arange(5_000_000, dtype=np.int32)) == 12499997500000


@WIDTHS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_wins_wherever_it_sits(isa, dtype):
    for length in 2, 37, 150:
        a = np.where(np.eye(length + 40, length), np.nan, 2).astype(dtype)
        for function in jitgen.max, jitgen.min:
            for got in function(a, 1), function(a.T.copy(), 0):
                np.testing.assert_array_equal(got.astype(float), [np.nan] * length + [2] * 40)


@WIDTHS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinities_and_zeros_are_as_in_numpy(isa, dtype):
    inf, nan = np.inf, np.nan
    pairs = [[-inf, -inf], [inf, inf], [inf, -inf], [inf, 0], [nan, inf], [0, 0], [-0.0, -0.0]]
    a = np.array(pairs * 5, dtype)
    with np.errstate(invalid="ignore"):
        for name in "sum", "mean", "prod", "max", "min":
            np.testing.assert_array_equal(getattr(jitgen, name)(a, 1), getattr(np, name)(a, 1))
        for order in 0.3, 1, 2, 3, inf:
            expected = np.linalg.vector_norm(a, axis=1, ord=order)
            np.testing.assert_array_equal(jitgen.vector_norm(a, axis=1, ord=order), expected)
    assert not np.signbit(jitgen.sum(a, 1)[6])


@pytest.mark.parametrize(
    ("dtype", "huge", "tolerance"), [("float32", 1e37, 1e-6), ("float64", 1e307, 1e-15)]
)
def test_only_the_result_can_leave_the_range(isa, dtype, huge, tolerance):
    def check(got, expected, roundings=1):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, expected, rtol=tolerance * roundings)

    top = np.finfo(dtype).max * 0.75
    check(jitgen.mean(np.full(2, top)), top)
    check(jitgen.sum(np.array([top, top, -top, -top, top] * 2 + [-top], dtype)), top)
    check(jitgen.sum(np.full(40, top)), np.inf)
    for scale in huge, 1 / huge, float(np.finfo(dtype).smallest_subnormal):
        check(jitgen.vector_norm(np.array([3 * scale, -4 * scale], dtype)), 5 * scale)
        check(jitgen.vector_norm(np.array([3, 4, 5, 0], dtype) * scale, ord=3), 6 * scale)
    factors = np.array([huge, 1 / huge] * 64, dtype)
    check(jitgen.prod(factors), float(math.prod(map(Fraction, factors.tolist()))), 16)
    check(jitgen.prod(np.sort(factors), initial=-2), -2, 64)
    check(jitgen.prod(np.array([huge] * 40 + [0], dtype)), 0)


@WIDTHS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_may_fall_far_below_the_range_and_return(isa, dtype):
    powers = np.random.default_rng(0).integers(1, 40, (100, 11))
    a = np.ldexp(1.0, np.concatenate([-powers, powers])).astype(dtype)
    a[7], a[8, 0], a[9, 1] = a[7] * np.arange(1, 12), 0, -np.inf
    a[[0, 100], 2] = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).smallest_normal ** -1
    expected = [0, -np.inf, 3 * np.finfo(dtype).eps, *range(4, 12)]
    for layout in a, np.asfortranarray(a):
        np.testing.assert_array_equal(jitgen.prod(layout, 0), expected)
        np.testing.assert_array_equal(jitgen.prod(layout[:, 3:], 0), expected[3:])


@pytest.mark.parametrize("shape", [(4, 3), (40, 5_000), (600_000, 3)], ids=str)
@pytest.mark.linux
def test_one_overflow_leaves_other_results_right(shape):
    a = np.random.default_rng(0).uniform(1, 2, shape)
    a[:, 0] *= 8e307
    a[:, 1] *= 1e-300
    a[0, 2] = np.inf
    for layout in a, np.asfortranarray(a):
        assert_reduces("mean", layout, 0)
        assert_reduces("vector_norm", layout, 0)


def test_cancelling_huge_values_leave_the_small_ones():
    a = np.array([[1.5e308, 1.5e308, 0], [0, 0, 3e-300]])
    np.testing.assert_allclose(jitgen.mean(a, 1), [1e308, 1e-300], rtol=1e-15)


@pytest.mark.parametrize("order", [1e-3, 0.1, 1.7, 8, 100, 1e4, 1e12, 1e300])
@pytest.mark.linux
def test_extreme_orders(order):
    a = np.array([[3e-200, 0, 0], [1e150, -2e150, 0], [0.25, 1, 1e-300]])
    largest = abs(a).max(1, keepdims=True).astype(np.longdouble)
    sums = ((abs(a) / largest) ** order).sum(1)
    with np.errstate(over="ignore"):
        expected = (largest[:, 0] * sums ** (1 / np.longdouble(order))).astype(float)
    got = jitgen.vector_norm(a, axis=1, ord=order)
    np.testing.assert_allclose(got, expected, rtol=1e-15 / min(order, 1))


def test_subnormals_are_kept(isa):
    tiny = np.finfo(np.float32).smallest_subnormal
    assert jitgen.sum(np.full(100, tiny)) == 100 * tiny
    assert jitgen.max(np.array([0, tiny], np.float32)) == tiny


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1_500_001,), 0), ((1_001, 999), 0), ((1_001, 999), 1), ((400_000, 3), 0), ((9_000, 77), 1)],
    ids=str,
)
def test_bits_depend_on_neither_threads_nor_alignment(shape, axis, set_threads):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    results = set()
    for threads, offset in (1, 0), (2, 4), (3, 17), (7, 32):
        set_threads(threads)
        a = np.ndarray(shape, np.float32, np.empty(values.nbytes + offset, np.uint8), offset)
        a[...] = values
        results.add(jitgen.sum(a, axis).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"], indirect=True)
def test_zeros_have_numpys_sign(isa):
    layouts = [((1,), 0), ((0, 3), 0), ((37,), 0), ((20, 3), 1), ((3, 20), 0)]
    for shape, axis in layouts + [((2**21,), 0)] * (isa in jitgen.supported_isas()):
        a = np.full(shape, -0.0, np.float32)
        for options in {}, {"initial": -0.0}, {"initial": 0.0}:
            found, expected = jitgen.sum(a, axis, **options), np.sum(a, axis, **options)
            assert found.tobytes() == expected.tobytes(), (shape, options)
    for name in "max", "min", "prod":
        assert np.signbit(getattr(jitgen, name)(np.float32([-0.0]), initial=0.0))


def test_a_sum_of_negative_zeros_keeps_its_sign_beside_one_that_overflows():
    for dtype in np.float32, np.float64:
        largest = np.finfo(dtype).max
        a = np.array(
            [[-0.0] * 4, [largest, largest, -largest, -largest], [largest, -largest] * 2], dtype
        )
        assert np.signbit(jitgen.sum(a, 1, initial=-0.0)).tolist() == [True, False, False]

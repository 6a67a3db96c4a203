"""How functions are fused: their kernels, their memory, and the order of their sums."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitgen
from jitgen.benchmarks import formulas
from jitgen.runtime.machine import arrays, tuning
from tests.guard import guarded

RNG = np.random.default_rng(0)


def uniform(*shape):
    return RNG.random(shape, np.float32)


def peak_bytes(function, *arguments):
    """Beyond the results."""
    compiled = jitgen.jit(function)
    jitgen.jit(function)(*arguments)  # generates the code, and starts the threads
    arrays._spare.buffers.clear()
    tracemalloc.start()
    results = compiled(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - results.nbytes


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (formulas.softmax, [(500, 4000)]),
        (formulas.layer_norm, [(500, 4000), (4000,), (4000,)]),
        (formulas.cosine, [(500, 4000)] * 2),
        (formulas.nan_zscore, [(100_000, 20)]),
        (formulas.nearest, [(20_000, 3), (32, 3)]),
        (formulas.nearest, [(200_000, 3), (32, 3)]),
        (formulas.nearest, [(2000, 64), (500, 64)]),
        (lambda x: np.exp(x).sum() * x.reshape(1000, -1).T, [(2_000_000,)]),
    ],
)
def test_no_temporary_is_like_an_input_in_size(function, shapes):
    arguments = [uniform(*shape) for shape in shapes]
    assert peak_bytes(function, *arguments) < 2**18


def test_siblings_share_a_pass_and_a_row_is_finished_at_once():
    listing = jitgen.jit(formulas.softmax).explain(uniform(100, 100))
    assert (listing.count("kernel"), listing.count("exp(")) == (1, 1)
    with jitgen.trace() as kernels:
        jitgen.jit(lambda x, y: (x * y).sum() + x.max() + y.min())(uniform(99), uniform(99))
    assert [kernel.asm.count("blocks:") for kernel in kernels] == [1]


@pytest.mark.parametrize("shape", [(20_000,), (5, 4000)])
@pytest.mark.parametrize("truth", [np.any, np.all])
def test_a_row_that_is_decided_early_is_still_computed_to_its_end(truth, shape):
    def function(x):
        costly = np.exp(x)
        return costly + truth(costly > 2, axis=-1, keepdims=True)

    x = uniform(*shape)
    result = jitgen.jit(function)(x, out=np.full_like(x, np.nan))
    assert_allclose(result, function(x.astype("f8")), 1e-6)


@pytest.mark.parametrize("isa", ["sse41", "avx", "avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("length", [2, 3, 4])
def test_short_axes(isa, length):
    def function(x):
        return x - x.max(1, keepdims=True), x[:, ::-1] > 50, x.sum(0), x.argmin(1)

    dtype = {2: np.float64, 3: np.uint8, 4: np.float16}[length]
    x = guarded(RNG.integers(0, 8, (139, length)).astype(dtype), "back")
    assert "< 139 in lanes" in jitgen.jit(function).explain(x)
    for result, expected in zip(jitgen.jit(function)(x), function(x)):
        assert_array_equal(result, expected, strict=True)


def test_rows_that_are_stored_late_or_at_once(isa, guard):
    compiled = jitgen.jit(formulas.softmax)
    for shape in (1, 70), (2, 1024), (2, 1025), (2, 3, 70):
        x = guard(uniform(*shape))
        expected = formulas.softmax(x.astype(np.float64))
        assert_allclose(compiled(x[..., ::-1, :]), expected[..., ::-1, :], rtol=1e-6)
        assert_allclose(compiled(x, out=x), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_a_row_that_is_stored_late_keeps_its_own_values_of_any_type(isa, dtype):
    def function(x):
        second = np.where(x < x.max(1, keepdims=True), x, 0).max(1, keepdims=True)
        return np.where(second > 95, x - second, second)

    x = RNG.integers(0, 100, (9, 70)).astype(dtype)
    assert_array_equal(jitgen.jit(function)(x), function(x), strict=True)


def test_rows_and_strides_stay_inside_their_arrays(isa, guard):
    x = guard(uniform(7, 45))
    for view in x, x.T, x[::-1, ::2]:
        assert_allclose(jitgen.jit(formulas.softmax)(view), formulas.softmax(view), 1e-6)


def spread(x, axis):
    return (x - x.mean(axis, keepdims=True)).std(axis), x.argmax(axis)


LONG = [
    ((700_001,), None),
    ((3, 200_003), 1),
    ((40_001, 19), 0),
    ((300, 1100), 0),
    ((90_000, 3), 0),
]


@pytest.mark.parametrize(("shape", "axis"), LONG)
def test_the_bits_do_not_depend_on_the_threads(shape, axis, monkeypatch):
    x, compiled, before = uniform(*shape), jitgen.jit(spread), jitgen.get_num_threads()
    x[-2:] = 1  # a tie, in the last part
    results = []
    try:
        for threads in 1, 2, 3, 3:
            jitgen.set_num_threads(threads)
            results.append(compiled(x, axis))
            monkeypatch.setattr(tuning, "SLICE_COST", 2**22)
    finally:
        jitgen.set_num_threads(before)
    assert all(np.array_equal(result, results[0]) for result in results)
    assert_allclose(results[0], spread(x.astype("f8"), axis), 3e-7)


@pytest.mark.parametrize("length", [3, 11, 100, 140_000])
def test_a_row_does_not_depend_on_its_batch(length):
    x, compiled = uniform(70, length), jitgen.jit(formulas.frame_db)
    assert_array_equal(compiled(x)[:2], [compiled(x[n : n + 1])[0] for n in range(2)])


@pytest.mark.parametrize(
    ("shape", "axis"), [((5_000_000,), 0), ((40, 100_000), 1), ((500_000, 8), 0), ((9000, 9), 0)]
)
def test_sums_are_as_accurate_as_the_plain_ones(shape, axis):
    total = jitgen.jit(lambda x, axis: x.sum(axis))
    for x in uniform(*shape), np.full(shape, 0.1, np.float32):
        assert_allclose(total(x, axis), x.sum(axis, np.float64), 4e-7)


def test_infinities_survive_the_compensation():
    x = uniform(4, 3000)
    x[0, 5] = x[1, 5] = x[2, 5] = math.inf
    x[1, 2000], x[2, 2999], x[3] = -math.inf, math.nan, 3e38
    assert_array_equal(jitgen.jit(lambda x: x.sum(1))(x), [math.inf, math.nan, math.nan, math.inf])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dividing_by_a_norm_rounds_as_a_division_does(dtype):
    def function(x, y):
        return x / np.sqrt(y.max(1, keepdims=True))

    x, y = RNG.standard_normal((2, 40, 50)).astype(dtype)
    x[:, :5] = 0, -0.0, math.inf, -math.inf, math.nan
    y[:6] = np.array([0, math.inf, -1, 1e-44, 1e38, 49**2])[:, None]
    x[5, 5:] = 49
    with np.errstate(all="ignore"):
        result, expected = jitgen.jit(function)(x, y), function(x, y)
    assert_array_equal(result, expected)
    assert_array_equal(*(np.signbit(each[each == 0]) for each in (result, expected)))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 60_000), 1), ((100_000,), 0), ((300, 300), None), ((5, 7, 9000), 2)]
)
def test_threads_do_not_share_out_an_axis_that_is_reduced(shape, axis):
    x, before = uniform(*shape), jitgen.get_num_threads()
    jitgen.set_num_threads(3)
    try:
        result = jitgen.softmax(x, axis)
    finally:
        jitgen.set_num_threads(before)
    powers = np.exp(x.astype("f8"))
    assert_allclose(result, powers / powers.sum(axis, keepdims=True), 1e-6)

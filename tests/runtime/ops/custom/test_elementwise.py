"""`jitgen.elementwise` against NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import jitgen
from jitgen import generator
from jitgen.runtime.machine import threads, tuning
from tests.processes import ROOT, run_python


@jitgen.elementwise
def axpy(v, a, x, y):
    """Scale and add."""
    a *= x  # in place, which must not change a broadcast value
    return a + y


@jitgen.elementwise(outputs=2)
def both(v, x, y, *, scale=1.0):
    return (x + y) * scale, x - y


@jitgen.elementwise(dtype="int32")
def hashed(v, x):
    return (x * 31) ^ 5


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(0, 10, shape).astype(dtype)


def test_every_length_with_one_kernel(isa, guard):
    with jitgen.trace() as kernels:
        for length in range(2, 71):
            x, y = map(guard, whole_numbers(2, length))
            result = axpy(length, x, y)
            assert result.dtype == np.float32 and (result == length * x + y).all()
    assert {(kernel.name, kernel.isa) for kernel in kernels} == {("axpy", isa)}
    assert len(set(kernels)) == 1


@pytest.mark.parametrize(
    "dtype",
    ["f2", ml_dtypes.bfloat16, "i4", "i2", "u2", "i1", "u1"],
    ids=lambda d: np.dtype(d).name,
)
def test_inputs_and_out_are_converted(isa, guard, dtype):
    x, out = guard(whole_numbers(37, dtype=dtype)), guard(np.zeros(37, dtype))
    assert axpy(x[3], x, 2, out=out) is out
    assert (out == int(x[3]) * x.astype(int) + 2).all()


def test_other_lane_types(isa, guard):
    third = jitgen.elementwise(dtype=np.float64)(lambda v, x, y: x / 3 + y)
    x = guard(np.random.default_rng(0).random(21))
    assert (third(x, x.astype(np.float32)) == x / 3 + x.astype(np.float32)).all()
    assert hashed(list(range(21))).tolist() == [n * 31 ^ 5 for n in range(21)]
    assert hashed(np.int8([-9, 1, 9]), out=np.empty(3, np.uint8)).tolist() == [0, 26, 255]


def test_random_broadcasts_and_strides(guard, fuzz):
    rng = np.random.default_rng(0)

    def operand(shape):
        shape = [n if rng.random() < 0.7 else 1 for n in shape[rng.integers(len(shape)) :]]
        steps = rng.choice([1, 1, 1, -1, 2], len(shape))
        dtype = rng.choice(["f4", "f4", "f8", ">f4", "u1", "?"])
        array = guard(rng.integers(0, 10, np.multiply(shape, abs(steps))).astype(dtype))
        array = array[tuple(slice(None, None, step) for step in steps)]
        views = array, array, np.asfortranarray(array), np.broadcast_to(array[..., :1], shape)
        return views[rng.integers(len(views))]

    for _ in range(2000 if fuzz else 100):
        shape = rng.choice([1, 2, 3, 19], rng.integers(1, 5))
        a, x, y = (operand(shape) for _ in range(3))
        expected = (a.astype(np.float64) * x + y).astype(np.float32)
        np.testing.assert_array_equal(axpy(a, x, y), expected, strict=True)


@pytest.mark.parametrize("shapes", [[(200_003,)] * 2, [(3, 70_001), (3, 1)], [(50_001, 3), (3,)]])
def test_threads_and_parts_change_nothing(shapes, guard, monkeypatch):
    x, y = (guard(whole_numbers(*shape)) for shape in shapes)
    for count, elements_per_call in (1, 2**23), (3, 2**23), (2, 9000):
        monkeypatch.setattr(threads, "_requested", count)
        monkeypatch.setattr(tuning, "SLICE_COST", elements_per_call * tuning.SLOW_ELEMENT_COST)
        assert (axpy(2, x, y) == 2 * x + y).all()


def test_out_may_overlap_the_inputs_or_be_strided():
    for source, target in np.s_[:40, :40], np.s_[:40, 1:41], np.s_[39::-1, :40], np.s_[:40, ::2]:
        memory, expected = whole_numbers(80) + 1, whole_numbers(80) + 1
        expected[target] = expected[0] * expected[source] + 1
        axpy(memory[:1], memory[source], 1, out=memory[target])
        assert (memory == expected).all()


def test_rows_more_than_2_to_the_31_bytes_apart(isa):
    x = np.zeros((2, 2**31 + 64), np.uint8)[:, :21]  # the untouched pages cost nothing
    x[:] = [[1], [2]]
    assert axpy(3, x, 1).tolist() == [[4] * 21, [7] * 21]


def test_scalars_and_empty_arrays():
    assert repr(axpy(2, 3, 4)) == "np.float32(10.0)"
    assert axpy(2, np.ones((0, 3)), np.ones(3)).shape == (0, 3)
    assert jitgen.elementwise(lambda v, x: 7)(np.ones(3)).tolist() == [7, 7, 7]


def test_several_outputs_and_options():
    x, y = whole_numbers(2, 9) + 1
    assert np.array_equal(both(x, y, scale=2), [2 * (x + y), x - y])
    assert [np.signbit(both(x, y, scale=zero)[0][0]) for zero in (0.0, -0.0)] == [False, True]
    expected = [x + y, x - y]
    both(x, y, out=(y, x))
    assert np.array_equal([y, x], expected)


def test_it_passes_for_the_function():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Scale and add.")
    assert pickle.loads(pickle.dumps(axpy)) is axpy


def test_listings_for_any_isa():
    assert "zmm" in axpy.listing("AVX512") and "ymm" not in axpy.listing("sse41")
    assert "f32_3" in both.listing(scale=3)


def test_an_instruction_that_the_isa_lacks_is_refused():
    @jitgen.elementwise
    def fused(v, x):
        v.asm.VFMADD231PS(x, x, x)
        return x

    assert "vfmadd231ps" in fused.listing("avx2")
    with pytest.raises(ValueError, match="(?i)fused.*vfmadd231ps.*fma"):
        fused.listing("avx")


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: axpy(1, ONES), TypeError, r"3 values \(a, x, y\); got 2"),
        (lambda: axpy(1, ONES, np.ones(3)), ValueError, r"x \(4,\), y \(3,\)"),
        (lambda: axpy(1, "text", 1), TypeError, "^x must hold real"),
        (lambda: axpy(1j, ONES, 1), TypeError, "^a must hold real"),
        (lambda: axpy(1, ONES, 1, out=[0] * 4), TypeError, "^out .* got list"),
        (lambda: axpy(1, ONES, 1, out=np.ones(4)), TypeError, "^out .* got float64"),
        (lambda: axpy(1, ONES, 1, out=np.ones(4, ">f4")), TypeError, "^out .* got >f4"),
        (lambda: axpy(1, ONES, 1, out=ONES[:3]), ValueError, r"^out must have shape \(4,\)"),
        (lambda: axpy(1, ONES, 1, out=np.broadcast_to(ONES, 4)), ValueError, "read-only"),
        (lambda: axpy(1, ONES, 1, scale=2), TypeError, "no option 'scale'"),
        (lambda: both(ONES, 1, scale=[2]), TypeError, "scale must be hashable"),
        (lambda: both(ONES, 1, out=ONES), ValueError, "^out must be 2"),
        (lambda: both(ONES, 1, out=(ONES, ONES)), ValueError, "overlap"),
        (lambda: hashed(ONES), TypeError, "^x must hold integers"),
        (lambda: hashed([2**31]), ValueError, "^x must fit in int32"),
        (lambda: jitgen.elementwise("float64"), TypeError, "takes a function"),
        (lambda: jitgen.elementwise(lambda v: 1), TypeError, "at least one input"),
        (lambda: jitgen.elementwise(lambda v, *xs: 1), TypeError, "must name each"),
        (lambda: jitgen.elementwise(lambda v, x, *, out: 1), TypeError, "named 'out'"),
        (lambda: jitgen.elementwise(lambda v, x, *, n: x)(1), TypeError, "needs a value"),
        (lambda: jitgen.elementwise(dtype="int8")(lambda v, x: x), TypeError, "^dtype"),
        (lambda: jitgen.elementwise(lambda v, x: (x, x))(1), TypeError, "outputs=2"),
        (lambda: jitgen.elementwise(lambda v, x: x > 0)(1), TypeError, "a vector or a number"),
        (lambda: jitgen.elementwise(lambda v, x: max(x, 0))(1), TypeError, "v.where"),
        (lambda: jitgen.elementwise(lambda v, x: x + ONES)(1), TypeError, "a vector or a number"),
        (lambda: jitgen.elementwise(dtype="i4")(lambda v, x: x * 0.5)(1), TypeError, "0.5"),
        (lambda: jitgen.elementwise(dtype="i4")(lambda v, x: x / 2)(1), TypeError, "divi"),
        (
            lambda: jitgen.elementwise(dtype="i4")(lambda v, x: generator.exp(x))(1),
            TypeError,
            "exp takes .* f32 or f64 lanes; got s32",
        ),
    ],
)
def test_mistakes_are_explained_before_code_runs(call, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        call()
    assert not kernels


def test_the_example():
    output = run_python((ROOT / "examples/custom_kernel.py").read_text())
    assert "sse41: matches NumPy" in output and "vrndscaleps" in output


def test_a_result_keeps_its_inputs_order_in_memory():
    @jitgen.elementwise
    def add(v, x, y):
        return x + y

    x = whole_numbers(4, 5, 6)
    for a, b in (x.T, x.T), (x.transpose(1, 2, 0), 2.0), (x[0, :, :1].T, x.T[:, :, 0]), (x, x[0]):
        found, expected = add(a, b), a + b
        np.testing.assert_array_equal(found, expected)
        assert found.strides == expected.strides


def test_a_small_result_in_fortran_order_is_no_view():
    double = jitgen.elementwise(lambda v, x: x * 2)
    for rows in 3, 3, 3, 5:  # planned, traced and replayed
        x = np.arange(rows * 28, dtype=np.float32).reshape(7, 4, rows).T
        result = double(x)
        assert result.strides == x.strides
        assert result.base is None
        np.testing.assert_array_equal(result, x * 2)

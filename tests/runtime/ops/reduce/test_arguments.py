"""NumPy's arguments, every kind of array, and what is refused."""

import mmap
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgen
from tests.runtime.ops.reduce import oracle
from tests.runtime.ops.reduce.oracle import BFLOAT16, NAMES, assert_reduces

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("name", NAMES)
def test_degenerate_shapes(name):
    assert_reduces(name, np.array(-3.0), None)
    assert_reduces(name, -MATRIX, ())
    assert_reduces(name, np.ones((0, 3)), 1)
    assert_reduces(name, np.full((1,) * 63 + (2,), 3.0), -1)
    assert_reduces(name, MATRIX, np.int8(-1), keepdims=True)


def test_empty_reductions(isa):
    empty = np.ones((40, 0), np.float32)
    assert jitgen.sum(empty, 1).tolist() == [0] * 40
    assert jitgen.prod(empty.astype(int)) == 1
    assert jitgen.vector_norm(empty) == jitgen.vector_norm(empty, ord=np.inf) == 0
    assert jitgen.max(empty, 1, initial=-2).tolist() == [-2] * 40
    with pytest.warns(RuntimeWarning, match="Mean of empty slice"):
        assert np.isnan(jitgen.mean(empty, 1)).all()


def test_lists_scalars_and_subclasses(tmp_path):
    assert jitgen.sum([[1, 2], [3, 4]], 0).tolist() == [4, 6]
    assert jitgen.max(2.5, 0) == 2.5
    MATRIX.tofile(tmp_path / "matrix")
    mapped = np.memmap(tmp_path / "matrix", np.float32, "r", shape=MATRIX.shape)
    assert jitgen.sum(mapped, 1).tolist() == [6, 22, 38]


def test_any_nonzero_byte_is_true():
    a = np.array([0, 2, 255, 1] * 20, np.uint8).view(bool)
    assert jitgen.sum(a) == 60
    assert jitgen.max(a).tobytes() == b"\1"


def test_fields_of_packed_records(isa):
    records = np.zeros(100, [("tag", "u1"), ("value", ">f8")])
    records["value"] = np.arange(100)
    assert jitgen.sum(records["value"]) == 4950


def test_a_result_keeps_the_order_of_its_source():
    a = np.ones((3, 4, 5, 6), np.float32).transpose(2, 0, 3, 1)
    assert jitgen.sum(a, 1).strides == np.sum(a, 1).strides


@pytest.mark.linux
def test_more_than_two_billion_elements():
    length = 2**31 + 77
    a = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), np.uint8)  # untouched, so free
    a[[5, 2**31 + 1, -1]] = 3, 9, 4
    assert jitgen.max(a) == 9
    assert jitgen.sum(a[1 :: 2**30]) == 9
    far_apart = np.lib.stride_tricks.as_strided(a, (2, 77), (2**31, 1))
    assert jitgen.sum(far_apart, 1).tolist() == [3, 13]
    assert jitgen.sum(np.broadcast_to(np.int8(1), (2**21 + 1, 2**10))) == 2**31 + 2**10


@pytest.mark.linux
def test_a_long_call_can_be_interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt

    endless = np.broadcast_to(np.ones(2**12), (2**26, 2**12))  # minutes of work
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            jitgen.sum(endless)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert jitgen.sum(endless[:100]) == 100 * 2**12


def test_threads_share_plans():
    def work(value):
        small, large = np.full(16, value, np.float32), np.full((600, 1000), value, np.float32)
        return all(
            jitgen.sum(small) == 16 * value and (turn % 50 or jitgen.mean(large) == value)
            for turn in range(500)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_repeated_call_notices_every_change():
    a = np.arange(16, dtype=np.int32).reshape(4, 4)
    changes = [(a.T, 1), (a[:3], 1), (a.view(np.uint32), 1), (a, 0), (a + 1, 1), (a.tolist(), 1)]
    for array, axis in changes:
        jitgen.sum(a, 1)
        np.testing.assert_array_equal(jitgen.sum(array, axis), np.sum(array, axis), strict=True)
    assert jitgen.sum(a, 1) is not jitgen.sum(a, 1)
    assert jitgen.sum(a, 1, keepdims=True).shape == (4, 1)
    for axis in 1.0, True:
        jitgen.sum(a, 1)
        with pytest.raises(TypeError, match="axis"):
            jitgen.sum(a, axis)
    with jitgen.use_isa("sse41"), jitgen.trace() as kernels:
        jitgen.sum(a, 1)
    assert [str(kernel.isa) for kernel in kernels] == ["sse41"]


@pytest.mark.parametrize("source", ["float32", "float64", "int8", "uint64", "bool"])
@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
def test_dtype(isa, source):
    a = np.random.default_rng(0).uniform(0, 100, (9, 20))
    a = (a > 80 if source == "bool" else a).astype(source)
    for dtype in "float64", "float32", "int64", "uint8", "int8", "bool":
        for name in "sum", "mean":
            got, expected = getattr(jitgen, name)(a, 1, dtype), getattr(np, name)(a, 1, dtype)
            assert got.dtype == dtype
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=1e-6)
    assert jitgen.prod(a, 1, bool).tolist() == np.prod(a, 1, bool).tolist()


def test_dtype_widens_the_arithmetic():
    a = np.float32([2**24, 1])
    assert jitgen.sum(a, dtype=np.float64) == jitgen.sum(a, out=np.zeros(())) == 2**24 + 1
    assert jitgen.sum(np.float32([-2.7, -1.9]), dtype=int) == -3


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint64"])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
def test_initial(name, dtype):
    a = oracle.values(np.random.default_rng(0), (3_000, 3), np.dtype(dtype), name)
    initial = {"max": 127, "min": 0}.get(name, 3)
    assert_reduces(name, a, 0, initial=initial)
    assert_reduces(name, a, 1, initial=initial)


@pytest.mark.parametrize("dtype", ["float32", ">f4", "float64", BFLOAT16, "int16", "bool"], ids=str)
def test_out_of_any_type_and_stride(dtype):
    memory = np.ones(9, dtype)
    out = memory[-2::-2]
    assert jitgen.sum(MATRIX + 0.5, 0, out=out) is out
    assert out.tolist() == np.array([13.5, 16.5, 19.5, 22.5]).astype(dtype).tolist()
    assert memory[::2].tolist() == [1] * 5


def test_out_may_overlap_the_input():
    a = np.arange(6_000.0).reshape(3, -1)
    expected = a.sum(0)
    jitgen.sum(a, 0, out=a[1, ::-1])
    np.testing.assert_array_equal(a[1, ::-1], expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("name", "a", "options", "error", "message"),
    [
        ("sum", np.ma.masked_less(MATRIX, 3), {}, TypeError, "a is a masked array"),
        ("sum", MATRIX, {"where": 0.5}, TypeError, "where"),
        ("sum", MATRIX * 1j, {}, TypeError, "a's dtype.*complex"),
        pytest.param(
            "sum", np.ones(2, np.longdouble), {}, TypeError, "a's dtype", marks=pytest.mark.linux
        ),
        ("max", ["a"], {}, TypeError, "a's dtype"),
        ("sum", [None], {}, TypeError, "a's dtype.*object"),
        ("sum", MATRIX, {"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ("sum", MATRIX, {"axis": (0, -2)}, ValueError, "at most once"),
        ("sum", MATRIX, {"axis": [0]}, TypeError, "axis"),
        ("sum", MATRIX, {"axis": (0.0,)}, TypeError, "axis"),
        ("sum", MATRIX, {"keepdims": "yes"}, TypeError, "keepdims"),
        ("sum", MATRIX, {"dtype": "nonsense"}, TypeError, "dtype"),
        ("sum", MATRIX, {"dtype": complex}, TypeError, "dtype"),
        ("sum", MATRIX, {"initial": [1, 2]}, TypeError, "initial"),
        ("max", np.uint8([1]), {"initial": -1}, ValueError, "initial.*uint8"),
        ("max", np.ones((0, 3)), {"axis": 0}, ValueError, "zero-size.*initial"),
        ("sum", MATRIX, {"out": [0]}, TypeError, "out must be a NumPy array"),
        ("sum", MATRIX, {"out": np.ones(3)}, ValueError, r"shape, \(\); got \(3,\)"),
        ("sum", MATRIX, {"out": read_only(np.ones(()))}, ValueError, "read-only"),
        ("sum", MATRIX, {"out": np.ma.ones(())}, TypeError, "out is a masked array"),
        ("sum", MATRIX, {"out": np.ones((), complex)}, TypeError, "out's dtype"),
        ("sum", MATRIX, {"out": np.ones(()), "out_dtype": "f4"}, TypeError, "agree"),
        ("sum", MATRIX, {"out_dtype": bool}, TypeError, "out_dtype"),
        ("vector_norm", MATRIX, {"ord": 0}, ValueError, "ord"),
        ("vector_norm", MATRIX, {"ord": np.nan}, ValueError, "ord"),
        ("vector_norm", MATRIX, {"ord": "fro"}, TypeError, "ord"),
    ],
)
def test_bad_input_is_refused_before_any_code_runs(name, a, options, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        getattr(jitgen, name)(a, **options)
    assert not kernels

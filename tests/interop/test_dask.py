"""Reductions of Dask arrays."""

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from distributed import Client, LocalCluster

import jitgen
from jitgen.interop import dask as jitgen_dask

NAMES = ["sum", "mean", "prod", "max", "min", "vector_norm"]


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def numpy_function(name):
    return np.linalg.vector_norm if name == "vector_norm" else getattr(np, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own
@pytest.mark.parametrize("name", sorted({*jitgen_dask.__all__, "any", "all"} - {*NAMES}))
def test_statistics_over_uneven_chunks(name):
    a = np.random.default_rng(0).integers(-2, 5, (13, 9)).astype(np.float32)
    a[:8, 1] = a[:, 2] = np.nan
    theirs = getattr(np, name, None) or getattr(scipy.special, name)
    for x, axis in (a, 0), (a[:, 3:] + 1e4, None), (a[:, 3:].astype(np.int64), 1):
        chunked, keepdims = da.from_array(x, ((1, 0, 7, 5), 4)), axis == 1
        lazy = getattr(jitgen_dask, name)(chunked, axis, keepdims=keepdims, split_every=2)
        expected = theirs(x, axis, keepdims=keepdims)
        assert (lazy.dtype, lazy.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(lazy.compute(), expected, 1e-5, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_numpy_over_uneven_chunks(name, dtype):
    a = np.random.default_rng(0).uniform(0.9, 1.1, (13, 9, 5))
    a = (a if dtype == "float32" else a > 1 if dtype == "bool" else a * 100).astype(dtype)
    chunked = da.from_array(a, ((1, 0, 7, 5), (4, 5), (2, 2, 1)))
    for axis, keepdims in (None, False), (0, True), ((0, -1), False), (1, False), ((), False):
        lazy = getattr(jitgen_dask, name)(chunked, axis=axis, keepdims=keepdims, split_every=2)
        got, expected = lazy.compute(), numpy_function(name)(a, axis=axis, keepdims=keepdims)
        assert lazy.dtype == got.dtype == expected.dtype
        assert lazy.shape == got.shape == expected.shape
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=1e-5)
        else:
            np.testing.assert_array_equal(got, expected)


def test_chunks_run_on_kernels():
    lazy = jitgen_dask.sum(da.ones((40, 40), chunks=20))
    with jitgen.trace() as kernels:
        assert lazy.compute() == 1600
    assert len(kernels) >= 4


def test_partial_results_are_not_rounded_and_do_not_overflow():
    ones = da.from_array(np.ones(1000, ml_dtypes.bfloat16), 1)
    assert jitgen_dask.sum(ones[:600], split_every=2).compute() == 600
    for huge in np.float32(3e38), np.float64(1.5e308):
        assert jitgen_dask.mean(da.from_array(np.full(8, huge), 2)).compute() == huge
    sides = da.from_array(np.float32([3e20, 4e20]), 1)
    assert jitgen_dask.vector_norm(sides).compute() == pytest.approx(5e20)
    assert jitgen_dask.mean(da.from_array(np.full(8, 2**62), 4)).compute() == 2.0**62


def test_dtype():
    a = np.arange(100, dtype=np.int8)
    for name, dtype in ("sum", "int8"), ("sum", "float32"), ("mean", "int32"), ("mean", "float32"):
        got = getattr(jitgen_dask, name)(da.from_array(a, 30), dtype=dtype).compute()
        assert (got, got.dtype) == (getattr(np, name)(a, dtype=dtype), dtype)


def test_unknown_chunk_sizes():
    a = da.arange(100, chunks=10)
    assert jitgen_dask.mean(a[a > 84]).compute() == 92
    assert jitgen_dask.min(a[a > 84]).compute() == 85
    assert jitgen_dask.prod(a[a > 100]).compute() == 1
    with pytest.raises(ValueError, match="zero-size"):
        jitgen_dask.max(a[a > 100]).compute()


def test_bad_arguments_are_refused_before_computing():
    with pytest.raises(TypeError, match="Dask array"):
        jitgen_dask.sum(np.ones(3))
    with pytest.raises(TypeError, match="masked"):
        jitgen_dask.sum(da.ma.masked_less(da.ones(3), 0))
    with pytest.raises(TypeError, match="complex"):
        jitgen_dask.sum(da.ones(3, dtype=complex))
    with pytest.raises(np.exceptions.AxisError):
        jitgen_dask.sum(da.ones(3), axis=1)
    with pytest.raises(ValueError, match="zero-size"):
        jitgen_dask.max(da.ones(0))


def test_an_array_larger_than_the_cluster_s_memory(tmp_path):
    rows, columns, chunks, memory_limit = 4096, 1024, 80, 500 * 10**6

    def chunk(block_id=None):
        rng = np.random.default_rng(block_id[0])
        return rng.random((rows, columns), np.float32)

    a = da.map_blocks(chunk, chunks=((rows,) * chunks, columns), meta=np.empty((0, 0), np.float32))
    assert a.nbytes > 2 * memory_limit
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=memory_limit,
        ) as cluster,
        Client(cluster) as client,
    ):
        ranges = a.map_blocks(jitgen.jit(lambda x: x.max(1) - x.min(1)), drop_axis=1)
        lazy = [jitgen_dask.mean(a, 0), jitgen_dask.max(a, 1), ranges]
        means, maxima, ranges = client.compute(lazy, sync=True)

    totals = np.zeros(columns)
    for index in range(chunks):
        values = chunk((index, 0))
        totals += values.sum(0, np.float64)
        np.testing.assert_array_equal(maxima[index * rows : (index + 1) * rows], values.max(1))
        np.testing.assert_array_equal(ranges[index * rows : (index + 1) * rows], np.ptp(values, 1))
    np.testing.assert_allclose(means, totals / (rows * chunks), rtol=2e-7)

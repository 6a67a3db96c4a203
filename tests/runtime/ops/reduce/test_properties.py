"""Seeded random reductions against NumPy, on every ISA level and against guard pages."""

import zlib

import numpy as np
import pytest

import jitgen
from tests.runtime.ops.reduce import oracle
from tests.runtime.ops.reduce.oracle import assert_reduces

ORDERS = [1, 2, 2, 3, 0.5, 2.5, 0.3, 11.7, np.inf]


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def test_any_shape_strides_axes_and_dtype(isa, guard, rng, fuzz):
    for _ in range(600 if fuzz else 30):
        name, dtype = rng.choice(oracle.NAMES), oracle.DTYPES[rng.integers(len(oracle.DTYPES))]
        shape = oracle.random_shape(rng, 40_000)
        options = {"keepdims": bool(rng.integers(2))}
        if name == "vector_norm":
            options["ord"] = ORDERS[rng.integers(len(ORDERS))]
        a = oracle.random_view(rng, shape, dtype, name, guard)
        assert_reduces(name, a, oracle.random_axes(rng, a.ndim), **options)


@pytest.mark.parametrize("name", ["sum", "max"])
def test_every_tail(isa, guard, rng, name):
    for length in range(1, 71):
        for shape, axis in ((37, length), 1), ((11, length), 0), ((length,), 0):
            assert_reduces(name, guard(oracle.values(rng, shape, np.dtype("f4"))), axis)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("isa", ["sse41", "avx", "avx2", "avx512"], indirect=True)
def test_every_type_in_every_layout(isa, rng, dtype, fuzz):
    for name in oracle.NAMES if fuzz else ["sum", "max"]:
        a = oracle.values(rng, (70, 132), dtype, name)
        for view, axis in (a, 0), (a, 1), (a[:, ::2], 1), (a.reshape(-1, 3), 1):
            assert_reduces(name, view, axis)


CUTS = {
    "sliced run": ((600_001,), 0),
    "sliced columns": ((2_051, 257), 0),
    "outermost axis kept": ((7, 3, 30_000), (0, 2)),
    "sliced outer axis": ((1_100, 2, 260), (0, 1)),
    "widened columns": ((2, 5_003, 3), 1),
    "widened, then sliced": ((200_003, 3), 0),
    "short runs kept": ((70, 9, 7), (0, 2)),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("isa", ["avx2", "avx512"], indirect=True)
def test_reductions_of_several_passes(isa, guard, rng, cut):
    shape, axis = CUTS[cut]
    for name, dtype in ("mean", "f4"), ("sum", "i4"), ("vector_norm", "f4"), ("min", "u1"):
        a = guard(oracle.values(rng, shape, np.dtype(dtype), name))
        with jitgen.trace() as kernels:
            assert_reduces(name, a, axis)
        assert len(kernels) > 1


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_source_large_enough_to_prefetch(guard, rng, axis):
    assert_reduces("sum", guard(oracle.values(rng, (2_100, 1_001), np.dtype("f4"))), axis)


def test_new_shapes_share_few_kernels(rng):
    memory, code = np.ones(2**22, np.float32), set()
    for _ in range(2_000):
        ndim = rng.integers(1, 5)
        shape = np.exp(rng.uniform(0, np.log(memory.size) / ndim, ndim)).astype(int)
        a, axes = memory[: shape.prod()].reshape(shape), oracle.random_axes(rng, ndim)
        name = rng.choice(["sum", "mean", "max"])
        with jitgen.trace() as kernels:
            result = getattr(jitgen, name)(a, axes)
        assert np.all(result == (a.size // result.size if name == "sum" else 1))
        code.update(kernel.code for kernel in kernels)
    assert len(code) <= 150

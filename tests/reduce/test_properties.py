"""Seeded random reductions against NumPy, on every ISA level and against guard pages."""

import zlib

import numpy as np
import pytest

from tests.reduce import oracle
from tests.reduce.oracle import assert_reduces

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

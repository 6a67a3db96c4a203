"""Random expressions, dtypes, shapes and strides, against NumPy."""

import zlib

import numpy as np
import pytest

import jitgen
from tests.runtime.ops.jit.programs import is_float, random_program

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own

TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-8, "float32": 2e-4, "float64": 1e-11}


def assert_identical(result, expected, message):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), message
    if is_float(expected):
        result, expected = (np.asarray(x, np.float64) for x in (result, expected))
        signs = (np.signbit(x) & (x == x) for x in (result, expected))
        np.testing.assert_array_equal(*signs, err_msg=message)
    np.testing.assert_array_equal(result, expected, err_msg=message)


def check(seed, most_elements, calls=1):
    program, arguments = random_program(seed, most_elements)
    *expected, rounded = program(*arguments)
    function, message = jitgen.jit(program), f"seed {seed}"
    for _ in range(calls):
        *results, last = function(*arguments)
        for result, exact in zip(results, expected):
            assert_identical(result, exact, message)
        assert (last.dtype, last.shape) == (rounded.dtype, rounded.shape), message
        tolerance = TOLERANCES.get(last.dtype.name, 0)
        np.testing.assert_allclose(
            last.astype("f8"), rounded.astype("f8"), tolerance, tolerance / 16, err_msg=message
        )


def test_small_arrays(isa, fuzz):
    first = zlib.crc32(isa.encode())
    for seed in range(first, first + (300 if fuzz else 12)):
        check(seed, 600)


def test_large_arrays_and_replayed_calls(fuzz):
    for seed in range(400 if fuzz else 16):
        check(seed, 300_000, calls=3)

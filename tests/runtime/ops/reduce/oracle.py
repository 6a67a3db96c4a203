"""Random arrays of every kind, and what reducing them must give."""

import math

import ml_dtypes
import numpy as np

import jitgen

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f4"), np.dtype("f8"), np.dtype("f2"), BFLOAT16]
INTEGERS = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
NAMES = ["sum", "mean", "prod", "max", "min", "vector_norm"]


def values(rng, shape, dtype, name="sum"):
    """Data in which every element shows in the result."""
    if dtype.kind == "b":
        chance = {"max": 0.05, "min": 0.95, "prod": 0.95}.get(name, 0.5)
        return rng.random(shape) < chance
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        drawn = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.asarray(drawn | 1 if name == "prod" else drawn)
    signs = rng.choice([-1, 1], shape)
    if name == "prod":
        return np.asarray(signs * np.exp(rng.normal(0, 0.02, shape))).astype(dtype)
    return np.asarray(signs * rng.uniform(1, 2, shape)).astype(dtype)


def random_shape(rng, elements):
    lengths = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70, 129, 300, 1100, 5000]
    while True:
        shape = tuple(rng.choice(lengths, rng.integers(1, 5)).tolist())
        if math.prod(shape) <= elements:
            return shape


def random_axes(rng, ndim):
    return tuple(int(axis) for axis in rng.permutation(ndim)[: rng.integers(1, ndim + 1)])


def random_view(rng, shape, dtype, name, guard):
    """An array with any order, steps and byte order, whose two ends are those of its memory."""
    if rng.random() < 0.4:
        return guard(values(rng, shape, dtype, name))
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, -1, 2, -3, 0], len(shape))
    stored = [(shape[axis] - 1) * abs(step) + 1 for axis, step in zip(order, steps)]
    memory = values(rng, stored, dtype, name)
    if dtype != BFLOAT16 and rng.random() < 0.2:
        memory = memory.astype(dtype.newbyteorder())
    view = guard(memory)[tuple(slice(None, None, step or 1) for step in steps)]
    return np.broadcast_to(view.transpose(np.argsort(order)), shape)


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_reduces(name, a, axis, **options):
    """Integers must equal NumPy's, and floats be near the result in extended precision."""
    got = getattr(jitgen, name)(a, axis=axis, **options)
    function = np.linalg.vector_norm if name == "vector_norm" else getattr(np, name)
    context = f"{name} of {a.dtype} {a.shape}, strides {a.strides}, axis {axis}, {options}"
    with np.errstate(all="ignore"):
        numpys = function(a, axis=axis, **options)
        dtype = a.dtype if name == "vector_norm" and a.dtype == BFLOAT16 else numpys.dtype
        assert (got.dtype, got.shape) == (dtype.newbyteorder("="), numpys.shape), context
        assert isinstance(got, np.ndarray) == isinstance(numpys, np.ndarray), context
        if dtype.kind in "iub" or name in ("max", "min"):
            np.testing.assert_array_equal(got, numpys, context)
            return
        options.pop("dtype", None)
        exact = (a if a.dtype.kind in "iu" else a.astype(np.float64)).astype(np.longdouble)
        expected = function(exact, axis=axis, **options)
        scale = abs(function(abs(exact), axis=axis, **options))
        roundings = (
            a.size // (got.size or 1) if name == "prod" else 4 / min(options.get("ord", 1), 1)
        )
        working = epsilon(np.float64 if dtype.itemsize == 8 else np.float32)
        if np.dtype(np.longdouble).itemsize == 8:  # on Windows, the oracle rounds as float64 does
            scale = scale * (1 + a.size // (got.size or 1) * epsilon(np.float64) / working)
        allowed = scale * roundings * working + abs(expected) * epsilon(dtype)
        allowed += float(ml_dtypes.finfo(dtype).smallest_subnormal)
        got = np.asarray(got, np.float64)
        rounded = expected.astype(np.float64).astype(dtype).astype(np.float64)
        assert np.all((abs(got - expected) <= allowed) | (got == rounded)), context

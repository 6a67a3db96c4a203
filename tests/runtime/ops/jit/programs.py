"""Random NumPy programs, whose results do not depend on the order of any sum.

So they must be the same to the bit, but for a last step that is marked as rounding.
"""

import math
import operator
from itertools import zip_longest

import ml_dtypes
import numpy as np

DTYPES = [*map(np.dtype, [*"?bhiqBHIQefffdd", ml_dtypes.bfloat16])]
LENGTHS = [1, 2, 3, 4, 5, 8, 13, 17, 32, 37, 70]

UNARY = [np.negative, np.absolute, np.square, np.sqrt, np.floor, np.rint, np.isnan]
UNARY += [lambda x: np.sign(x) + False]  # bfloat16's keeps the sign of a zero
UNARY += [np.isfinite, np.invert, np.logical_not]
BINARY = ["add", "sub", "mul"] * 2 + ["truediv", "floordiv", "mod", "and_", "or_", "xor"]
BINARY += ["lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne"]
KINDS = ["unary", "binary", "binary", "scalar", "choice", "cast", "view", "reduce", "reduce"]
SCALARS = [0, 1, 2, 3, -1, 7, 100, 0.5, -2.25, 0.1, True, np.float32(1.5), np.int8(-3)]
ROUNDING = ["exp", "log1p", "sin", "tanh", "arctan", "cbrt"]
STATISTICS = ["mean", "var", "std", "nanmean", "nanstd", "sum"]


def is_float(x):
    return x.dtype.kind not in "iub"


def strided(rng, values):
    """The same values in another order in memory, with gaps or backwards."""
    order = rng.permutation(values.ndim) if rng.random() < 0.3 else np.arange(values.ndim)
    steps = rng.choice([1, 1, 1, 1, 1, 2, -1, -3], values.ndim)
    whole = np.zeros([values.shape[n] * abs(steps[n]) for n in order], values.dtype)
    view = whole.transpose(np.argsort(order))[(*(slice(None, None, n) for n in steps), ...)]
    view[...] = values
    return view


def random_array(rng, shape):
    dtype = DTYPES[rng.integers(len(DTYPES))]
    if dtype.kind in "iub":
        values = rng.integers(-(2**63), 2**63, shape) >> rng.choice([0, 58, 61, 61])
        return strided(rng, np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype))
    values = np.array(rng.integers(-40, 40, shape) / rng.choice([1, 4, 7]))
    if rng.random() < 0.4:
        odd = rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
        values = np.where(rng.random(shape) < 0.03, odd, values)
    return strided(rng, values.astype(dtype))


def random_axes(rng, ndim):
    if not ndim or rng.random() < 0.15:
        return None
    axes = rng.permutation(ndim)[: rng.integers(1, ndim + 1)] - ndim * rng.integers(2)
    return int(axes[0]) if rng.random() < 0.6 else tuple(map(int, axes))


def tame(x):
    """Small whole numbers, whose sums are exact."""
    return np.rint(np.clip(x.astype(np.float32), -8, 8)) if is_float(x) else x


def finite(x):
    return np.where(np.isfinite(x), x, 1).astype(np.float64) if is_float(x) else x


def random_step(rng, values):
    """A function of the values so far."""

    def pick(options):
        return options[rng.integers(len(options))]

    a, b, c = (
        len(values) - 1 - rng.integers(min(2, len(values))),
        *rng.integers(len(values), size=2),
    )
    lengths = zip_longest(*(values[n].shape[::-1] for n in (a, b, c)), fillvalue=1)
    if math.prod(map(max, lengths)) > 2**24:  # broadcast together, they would fill the memory
        b = c = a
    x, kind = values[a], pick(KINDS)
    if kind == "unary":
        ufunc = pick(UNARY)
        return lambda v: ufunc(v[a])
    if kind in ("binary", "scalar"):
        function, scalar, side = getattr(operator, pick(BINARY)), pick(SCALARS), pick([1, -1])
        return lambda v: function(*(v[a], v[b] if kind == "binary" else scalar)[::side])
    if kind == "choice":
        return pick(
            [
                lambda v: np.where(v[c] > 0, v[a], v[b]),
                lambda v: np.where(v[c], 2, v[a]),
                lambda v: np.maximum(v[a], v[b]) + False,  # a tie of zeros may take either sign
                lambda v: np.fmin(v[a], v[b]) + False,
                lambda v: np.clip(v[a], 1, 5),
            ]
        )
    if kind == "cast":
        dtype = pick(DTYPES)
        if is_float(x) and dtype.kind in "iu":
            return lambda v: np.clip(finite(v[a]), 0, 127).astype(dtype)
        return lambda v: v[a].astype(dtype)
    if kind == "view":
        parts = [slice(None), slice(1, None), slice(None, -1), slice(None, None, -2), 0, -1, None]
        key, order = tuple(pick(parts) for _ in x.shape), tuple(map(int, rng.permutation(x.ndim)))
        return pick(
            [
                lambda v: v[a][key],
                lambda v: v[a][key],
                lambda v: v[a].transpose(order),
                lambda v: v[a].reshape(-1, v[a].shape[-1]),
                lambda v: v[a].reshape(v[a].shape[0], -1),
                lambda v: v[a].reshape(*v[a].shape[:-1], 2, -1),
                lambda v: v[a][1:] * v[a][:-1],
            ]
        )
    over = {"axis": random_axes(rng, x.ndim), "keepdims": bool(rng.random() < 0.6)}
    extreme, truth = pick([np.max, np.min, np.nanmax]), pick([np.any, np.all, np.count_nonzero])
    position = pick([np.argmax, np.argmin])
    return pick(
        [
            lambda v: tame(v[a]).sum(**over),
            lambda v: np.nansum(tame(v[a]), where=v[b] > 1, **over),
            lambda v: np.sign(tame(v[a])).prod(**over),
            lambda v: extreme(v[a], **over) + False,
            lambda v: position(v[a], **over),
            lambda v: truth(v[a] > 3, **over),
        ]
    )


def rounding_step(rng, last):
    if rng.random() < 0.4:
        ufunc = getattr(np, ROUNDING[rng.integers(len(ROUNDING))])
        return lambda v: ufunc(v[-1])
    function, axis = getattr(np, rng.choice(STATISTICS)), random_axes(rng, last.ndim)
    if last.size > 2000:  # NumPy's float32 sums of long columns drift
        return lambda v: function(abs(tame(v[-1]) % 9).astype(np.float64), axis)
    return lambda v: function(abs(tame(v[-1]) % 9), axis)


def random_program(seed, most_elements, length=6):
    """A function and its arguments. Its last result rounds, and the others are exact."""
    rng = np.random.default_rng(seed)
    shape = rng.choice(LENGTHS, rng.integers(1, 5))
    while shape.prod() > most_elements:
        shape[rng.integers(len(shape))] = rng.choice(LENGTHS[:5])
    if rng.random() < 0.3:
        shape[rng.integers(len(shape))] *= most_elements // shape.prod()
    others = (np.where(rng.random(len(shape)) < 0.25, 1, shape)[rng.integers(2) :] for _ in "yz")
    arguments = [random_array(rng, tuple(each)) for each in (*others, shape)]

    values, steps = list(arguments), []
    while len(steps) < length:
        step = random_step(rng, values)
        try:
            value = np.asarray(step(values))
        except (TypeError, ValueError, IndexError, OverflowError):
            continue  # NumPy does not take it either
        if 0 < value.size <= 4 * most_elements:
            steps.append(step)
            values.append(value)
    steps.append(rounding_step(rng, values[-1]))

    def program(*arrays):
        values = list(arrays)
        for step in steps:
            values.append(step(values)[...])
        return tuple(values[-4:])

    return program, arguments

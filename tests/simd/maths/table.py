"""Each maths function's range and error bound, and how the error is measured."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import mpmath
import numpy as np
import scipy.special

import jitgen
from jitgen import generator

ALL = (-np.inf, np.inf)
POSITIVE = (0, np.inf)
UNIT = (-1, 1)


def by_mpmath(function, in_float64):
    """An oracle for a function that NumPy lacks in long double."""

    def one(x):
        with mpmath.workprec(80):
            return np.longdouble(mpmath.nstr(function(mpmath.mpf(float(x))), 24))

    def oracle(x):
        result = in_float64(x.astype(np.float64)).astype(x.dtype)
        if x.dtype == np.longdouble:
            ordinary = (abs(x) < 40) & (x != 0)
            result[ordinary] = [one(value) for value in x[ordinary]]
        return result

    return oracle


def logistic(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def gelu(x):
    return np.maximum(x, -1e300) * scipy.special.ndtr(x)


class Row(NamedTuple):
    oracle: Callable
    domain: tuple[float, float]  # of the first argument; outside it, the result is NaN
    float32: float  # the bound, in units in the last place
    float64: float
    arguments: int = 1


TABLE = {
    "exp": Row(np.exp, ALL, 1.1, 1.1),
    "exp2": Row(np.exp2, ALL, 1.3, 1.3),
    "expm1": Row(np.expm1, ALL, 2, 2.5),
    "log": Row(np.log, POSITIVE, 1, 1),
    "log2": Row(np.log2, POSITIVE, 2, 2),
    "log10": Row(np.log10, POSITIVE, 2.5, 3.5),
    "log1p": Row(np.log1p, (-1, np.inf), 1.5, 1.5),
    "power": Row(np.power, ALL, 2, 2, arguments=2),
    "cbrt": Row(np.cbrt, ALL, 1, 1),
    "hypot": Row(np.hypot, ALL, 1.5, 1.5, arguments=2),
    "sin": Row(np.sin, ALL, 3, 3),
    "cos": Row(np.cos, ALL, 3, 3),
    "tan": Row(np.tan, ALL, 4, 4),
    "arcsin": Row(np.arcsin, UNIT, 2.5, 2.5),
    "arccos": Row(np.arccos, UNIT, 1.5, 1.5),
    "arctan": Row(np.arctan, ALL, 2.5, 3.5),
    "arctan2": Row(np.arctan2, ALL, 2.5, 3.5, arguments=2),
    "sinh": Row(np.sinh, ALL, 2.5, 2.5),
    "cosh": Row(np.cosh, ALL, 2, 2),
    "tanh": Row(np.tanh, ALL, 3, 3),
    "arcsinh": Row(np.arcsinh, ALL, 2.5, 2.5),
    "arccosh": Row(np.arccosh, (1, np.inf), 3, 3),
    "arctanh": Row(np.arctanh, UNIT, 2.5, 2.5),
    "erf": Row(by_mpmath(mpmath.erf, scipy.special.erf), ALL, 2.5, 2.5),
    "erfc": Row(by_mpmath(mpmath.erfc, scipy.special.erfc), ALL, 4, 4),
    "sigmoid": Row(logistic, ALL, 2.5, 2.5),
    "gelu": Row(by_mpmath(lambda x: x * mpmath.ncdf(x), gelu), ALL, 4, 4),
    "floor": Row(np.floor, ALL, 0, 0),
    "ceil": Row(np.ceil, ALL, 0, 0),
    "trunc": Row(np.trunc, ALL, 0, 0),
    "rint": Row(np.rint, ALL, 0, 0),
    "copysign": Row(np.copysign, ALL, 0, 0, arguments=2),
    "fmod": Row(np.fmod, ALL, 0, 0, arguments=2),
}


@functools.cache
def compiled(name, dtype):
    function = getattr(generator, name)
    if TABLE[name].arguments == 1:
        return jitgen.elementwise(lambda v, x: function(x), dtype=dtype)
    return jitgen.elementwise(lambda v, x, y: function(x, y), dtype=dtype)


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    values = [0, info.smallest_subnormal, info.tiny - info.smallest_subnormal, info.tiny, info.eps]
    values += [0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, whole - 0.5, whole + 1]
    values += [2 * whole - 1, 2 * whole, info.max, np.inf, np.nan]
    return np.concatenate([np.array(values, dtype), -np.array(values, dtype)])


def numbers(rng, dtype, count):
    """`count` numbers of each kind: any bits, ordinary ones, and those near awkward places."""
    info, size = np.finfo(dtype), np.dtype(dtype).itemsize

    def offsets():
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant - 2, 0, count)

    limits = np.log([info.smallest_subnormal, info.tiny, info.max]).astype(float)
    limits = [*limits, *-np.array(limits), *np.sqrt(np.abs(limits)), info.maxexp, info.minexp]
    with np.errstate(invalid="ignore"):
        any_bits = np.frombuffer(rng.bytes(count * size), dtype) * 1  # which makes NaN quiet
    kinds = [
        any_bits,
        offsets() * info.tiny,
        offsets() * 2.0**info.nmant,
        offsets(),
        *(rng.uniform(-limit, limit, count) for limit in (1, 2, 6, 40, 1.5 * limits[2])),
        rng.choice([-1, -0.5, 0.5, 1], count) + offsets(),
        rng.choice(limits, count) + offsets(),
        np.round(2 ** rng.uniform(0, info.nmant, count)) * (np.pi / 2),
    ]
    return np.concatenate(kinds, dtype=dtype)


def arguments(name, dtype, count, seed=0):
    rng, special = np.random.default_rng(seed), special_values(dtype)
    x = numbers(rng, dtype, count)
    if TABLE[name].arguments == 1:
        return (np.concatenate([special, x]),)
    y = numbers(rng, dtype, count)
    pairs = [np.array(list(itertools.product(special, special))).T, (x, y), (x, rng.permutation(y))]
    if name == "power":  # results all over the range, and whole exponents
        with np.errstate(all="ignore"):
            exponents = rng.uniform(-1.1, 1.1, x.size) * np.finfo(dtype).maxexp / np.log2(abs(x))
            pairs += [(abs(x), exponents.astype(dtype)), (x, exponents.round().astype(dtype))]
    return tuple(np.concatenate(side) for side in zip(*pairs))


def exact(name, *operands):
    wider = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return TABLE[name].oracle(*(operand.astype(wider) for operand in operands))


def errors(got, expected):
    """In units in the last place of the exact result. A wrong NaN or sign is an infinite error."""
    info = np.finfo(got.dtype)
    beyond = np.ldexp(expected.dtype.type(1), info.maxexp)  # infinity, as the next number
    with np.errstate(all="ignore"):
        bounded = expected.clip(-beyond, beyond)
        exponent = np.frexp(np.maximum(abs(bounded), info.tiny))[1].clip(max=info.maxexp)
        distance = abs(got.astype(expected.dtype).clip(-beyond, beyond) - bounded)
        result = np.ldexp(distance, info.nmant + 1 - exponent).astype(np.float64)
    result[(np.signbit(got) != np.signbit(expected)) | np.isnan(result)] = np.inf
    result[np.isinf(expected) & (got != expected)] = np.inf
    result[np.isnan(got) & np.isnan(expected)] = 0
    return result

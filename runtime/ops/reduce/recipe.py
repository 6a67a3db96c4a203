"""NumPy's type rules, and the arithmetic that carries each reduction out."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jitgen.dtypes import DTYPES, F32, F64, S64, U8, U64, DType
from jitgen.expr.post_ops import Chain
from jitgen.kernels.loops.reduce.config import OPERATIONS, Finish, Formula, Source

NumpyType = np.dtype[Any]

_TYPES = {dtype.numpy_name: dtype for dtype in DTYPES} | {"bool": U8}
_LARGEST_PLAIN_POWER = 7  # a float32 raised to it is nearly always within float64's range
_ORDER_LIKE_INFINITY = 2.0**60  # the root of any count rounds to 1
_ORDER_LIKE_ZERO = 2.0**-100  # the root of 2 overflows, whatever it multiplies


class Options(NamedTuple):
    """What a call asks for beyond an array and its axes."""

    order: float = 2.0
    dtype: NumpyType | None = None
    initial: bool = False
    chain: Chain = ()
    out_dtype: NumpyType | None = None


class Recipe(NamedTuple):
    formulas: tuple[Formula, ...]  # each is tried if the one before leaves its range
    source: Source
    finish: Finish
    result: NumpyType  # before any conversion
    written: NumpyType  # by the kernel


@lru_cache(maxsize=256)  # NumPy takes microseconds to spell a dtype's name
def element_type(dtype: NumpyType, argument: str) -> DType:
    if dtype.name not in _TYPES:
        raise TypeError(f"{argument} must be one of {', '.join(_TYPES)}; got {dtype}")
    return _TYPES[dtype.name]


def _result_dtype(name: str, source: NumpyType, dtype: NumpyType | None) -> NumpyType:
    """The dtype that NumPy's function of this name returns."""
    element = element_type(source, "a's dtype")
    if dtype is not None:
        return dtype
    if element.is_float or name in ("max", "min"):
        return source.newbyteorder("=") if not source.isnative else source
    if name in ("sum", "prod"):
        return np.dtype(np.uint64 if source.kind == "u" else np.int64)
    return np.dtype(np.float64)


def recipe_for(name: str, source: NumpyType, options: Options, out: NumpyType | None) -> Recipe:
    dtype = _result_dtype(name, source, options.dtype)
    element, result = element_type(source, "a's dtype"), element_type(dtype, "dtype")
    written = _written_dtype(dtype, options, out)
    target = element_type(written, "out_dtype")
    # As in NumPy, a float `out` takes the place of integer arithmetic, or widens a float's.
    widens = target == F64 or (target.is_float and not result.is_float)
    if widens and out is not None and options.dtype is None and options.out_dtype is None:
        dtype, result = np.dtype(np.float64), F64
    finish = Finish(options.initial, name == "mean", True, result, options.chain, target)
    formulas = _formulas(name, element, result, options.order)
    return Recipe(
        formulas, Source(element, not source.isnative, source.kind == "b"), finish, dtype, written
    )


def _written_dtype(result: NumpyType, options: Options, out: NumpyType | None) -> NumpyType:
    """An integer `out` of another type gets a cast of the result, unless out_dtype asks for it."""
    out = out if out is None or out.isnative else out.newbyteorder("=")
    if options.out_dtype is not None:
        if options.out_dtype.kind == "b":
            raise TypeError("out_dtype must be a float or integer type; got bool")
        if out is not None and out != options.out_dtype:
            raise TypeError(
                f"out_dtype must agree with out's dtype, {out}; got {options.out_dtype}"
            )
        return options.out_dtype
    if options.chain and (result.kind in "iub" or result.itemsize > F32.size):
        raise TypeError(
            f"post_ops compute in float32, which would lose digits of this {result} result; pass "
            "out_dtype to accept that"
        )
    if out is not None and out.kind not in "iub":
        return out
    if out is not None and options.chain:
        raise TypeError(f"out is {out}: pass out_dtype too, to round what the post_ops give")
    return result


def _formulas(name: str, element: DType, result: DType, order: float) -> tuple[Formula, ...]:
    operation, power = OPERATIONS[name], None
    if name == "vector_norm":
        huge = order >= _ORDER_LIKE_INFINITY
        operation, power = ("max", 1.0) if huge else ("sum", max(order, _ORDER_LIKE_ZERO))

    if not result.is_float:
        wide = U64 if result.kind == "u" else S64
        return (Formula(operation, result if operation in ("max", "min") else wide),)
    single = element.is_float and max(element.size, result.size) <= F32.size
    if operation in ("max", "min"):
        return (Formula(operation, F32 if single else F64, power),)
    # An order below one magnifies the error of each power.
    precise = power is None or power < 2**-4 or not single
    formulas = [Formula(operation, F64, power, extended=True, precise=precise)]
    if power is None or (power % 0.5 == 0 and power <= _LARGEST_PLAIN_POWER):
        formulas.insert(0, Formula(operation, F64, power))
    if single and power in (None, 0.5, 1, 2):
        formulas.insert(0, Formula(operation, F32, power))
    return tuple(formulas)

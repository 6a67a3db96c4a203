"""The reducers whose partial result is one number."""

import math
from functools import cache, lru_cache

from jitgen.dtypes import DType
from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.kernels.loops.reduce import extended
from jitgen.kernels.loops.reduce.reducer import RangeErrors, Reducer, Words, define

_BOTH_ENDS = RangeErrors.OVERFLOW | RangeErrors.UNDERFLOW


@cache
def total(lanes: DType) -> Reducer:
    errors = RangeErrors.OVERFLOW if lanes.is_float else RangeErrors.NONE
    return define("sum", lanes, [0], _add, range_errors=errors)


@cache
def mean(lanes: DType) -> Reducer:
    return define(
        "sum",  # so that its first passes are a sum's kernels
        lanes,
        [0],
        _add,
        finish=lambda total, count: total[0] / count,
        range_errors=RangeErrors.OVERFLOW,
    )


@cache
def product(lanes: DType) -> Reducer:
    errors = _BOTH_ENDS if lanes.is_float else RangeErrors.NONE
    return define("prod", lanes, [1], lambda a, b: (a[0] * b[0],), range_errors=errors)


@cache
def maximum(lanes: DType) -> Reducer:
    return define("max", lanes, [-math.inf if lanes.is_float else lanes.limits[0]], _larger)


@cache
def minimum(lanes: DType) -> Reducer:
    highest = math.inf if lanes.is_float else lanes.limits[1]
    return define("min", lanes, [highest], lambda a, b: (ops.minimum(a[0], b[0]),))


@cache
def largest_magnitude(lanes: DType) -> Reducer:
    return define("max", lanes, [0], _larger, lift=lambda x: (abs(x),))


@lru_cache(maxsize=64)
def norm(lanes: DType, order: float) -> Reducer:
    """The order is a small multiple of a half. Float32 lanes take only 0.5, 1 and 2."""
    whole, half = divmod(order, 1)

    def lift(x: Node) -> Words:
        x = abs(x) if order % 2 else x
        if not half:
            return (_raised(x, int(whole)),)
        return (ops.sqrt(x) * _raised(x, int(whole)) if whole else ops.sqrt(x),)

    def finish(total: Words, _count: Node) -> Node:
        (x,) = total
        if order in (0.5, 1, 2):
            return ops.sqrt(x) if order == 2 else _raised(x, int(1 / order))
        return extended.root(extended.split(x), order)

    errors = RangeErrors.OVERFLOW if order == 1 else _BOTH_ENDS
    return define("sum", lanes, [0], _add, lift=lift, finish=finish, range_errors=errors)


def _add(a: Words, b: Words) -> Words:
    return (a[0] + b[0],)


def _larger(a: Words, b: Words) -> Words:
    return (ops.maximum(a[0], b[0]),)


def _raised(x: Node, power: int) -> Node:
    if power == 1:
        return x
    half = _raised(x, power // 2)
    return half * half * x if power % 2 else half * half

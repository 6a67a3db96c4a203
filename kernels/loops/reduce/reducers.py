"""The reducers whose partial result is one number."""

import math
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from jitgen.deferred import DeferredModule
from jitgen.dtypes import F32, S32, S64, DType
from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.kernels.loops.reduce.reducer import RangeErrors, Reducer, Words, define

if TYPE_CHECKING:
    from jitgen.kernels.loops.reduce import extended
else:
    extended = DeferredModule("jitgen.kernels.loops.reduce.extended")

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


@cache
def any_bits(lanes: DType) -> Reducer:
    """Of ones and zeros. A loop nest stops at the first one."""
    return define("any", lanes, [0], lambda a, b: (a[0] | b[0],))


@cache
def position(lanes: DType, *, largest: bool) -> Reducer:
    """The first extreme element or NaN, and the bits of its index as a signed integer."""
    index = S32 if lanes.size == 4 else S64

    def beats(a: Node, b: Node) -> Node:
        if not lanes.is_float:
            return a > b if largest else a < b
        return ops.not_at_most(*((a, b) if largest else (b, a))) & ops.equal(b, b)

    def chosen(takes_right: Node, left: Words, right: Words) -> Words:
        return tuple(ops.where(takes_right, new, old) for old, new in zip(left, right))

    def combine(a: Words, b: Words) -> Words:
        is_earlier = b[1].view(index) < a[1].view(index)
        return chosen(beats(b[0], a[0]) | is_earlier & ~beats(a[0], b[0]), a, b)

    worst = (maximum if largest else minimum)(lanes).identity[0].attributes[0]
    name = "argmax" if largest else "argmin"
    reducer = define(name, lanes, [worst, 0], combine, lift=lambda x: (x, x))
    left, right = map(reducer.words_named, ("left", "right"))
    reducer = reducer._replace(follow=chosen(beats(right[0], left[0]), left, right))
    if not lanes.is_float:
        return reducer
    extreme = (ops.fast_maximum if largest else ops.fast_minimum)(right[0], left[0])
    is_better = right[0] > left[0] if largest else right[0] < left[0]
    return reducer._replace(follow_numbers=(extreme, ops.where(is_better, right[1], left[1])))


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


@lru_cache(maxsize=64)
def single_norm(order: float) -> Reducer:
    """For any order above one, which is rounded to float32 as NumPy rounds it."""
    order = F32.nearest(order)
    inverse = F32.nearest(1 / order)

    def finish(total: Words, _count: Node) -> Node:
        root = ops.power(total[0], inverse)
        correction = root * ops.log(total[0]) * (1 / order - inverse)
        return ops.where(ops.isnan(correction) | ops.equal(root, math.inf), root, root + correction)

    def lift(x: Node) -> Words:
        return (ops.power(abs(x), order),)

    return define("sum", F32, [0], _add, lift=lift, finish=finish, range_errors=_BOTH_ENDS)


def _add(a: Words, b: Words) -> Words:
    return (a[0] + b[0],)


def _larger(a: Words, b: Words) -> Words:
    return (ops.maximum(a[0], b[0]),)


def _raised(x: Node, power: int) -> Node:
    if power == 1:
        return x
    half = _raised(x, power // 2)
    return half * half * x if power % 2 else half * half

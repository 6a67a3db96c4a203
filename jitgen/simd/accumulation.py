"""A reduction loop for kernel authors, with several accumulators to hide the latency of each."""

import operator
from collections.abc import Callable
from functools import reduce

from jitgen.asm.scalars import Integer
from jitgen.simd.loops import Span
from jitgen.simd.vectors import Vec, Vectors

_MOST_ACCUMULATORS = 32


def accumulate(
    v: Vectors,
    count: Integer,
    term: Callable[[Span], Vec],
    combine: Callable[[Vec, Vec], Vec] = operator.add,
    identity: float = 0,
    *,
    accumulators: int = 4,
) -> Vec:
    """Combine `term(span)` over `count` elements, in any order. The result has one active lane.

    The last elements are taken one by one, so that `term` never sees a lane past the end.
    """
    if not 1 <= operator.index(accumulators) <= _MOST_ACCUMULATORS:
        raise ValueError(f"accumulators must be from 1 to {_MOST_ACCUMULATORS}; got {accumulators}")
    asm, step = v.asm, accumulators * v.lanes
    length = asm.integer(count).at_least(0)
    totals = [v.constant(identity).copy() for _ in range(accumulators)]
    grouped, whole = length - length % step, length & -v.lanes
    for index in asm.range(0, grouped, step, "groups_of_vectors"):
        for number, total in asm.interleaved(enumerate(totals)):
            total.set(combine(total, term(Span(v, index, number * v.lanes))))
    total = reduce(combine, totals)
    for index in asm.range(grouped, whole, v.lanes, "vectors") if accumulators > 1 else ():
        total.set(combine(total, term(Span(v, index))))
    # Only the first lane counts from here, but `combine` may be a method of `v`.
    one, result = v.fitting(1), v.widened(v.fold(total, combine)).copy()
    for index in asm.range(whole, length, 1, "last_elements"):
        result.set(combine(result, v.widened(term(Span(one, index)))))
    return Vec(one, result.register.resized(16))

"""A reducer's graphs as vector code. A *state* is a vector of partial results."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from jitgen.expr.lower import lower
from jitgen.kernels.loops.reduce.reducer import Reducer, Words
from jitgen.simd.vectors import Mask, Vec, Vectors

State = tuple[Vec, ...]  # a register for each word

_EXTREMES = {"maximum": "MAX", "minimum": "MIN"}


def identity(reducer: Reducer, v: Vectors) -> State:
    return tuple(lower(v, reducer.identity, {}))


def lift(reducer: Reducer, element: State) -> State:
    return _emit(reducer, reducer.lift, element=element)


def combine(reducer: Reducer, left: State, right: State) -> State:
    return _emit(reducer, reducer.combine, left=left, right=right)


def follow(reducer: Reducer, earlier: State, later: State) -> State:
    return _emit(reducer, reducer.follow or reducer.combine, left=earlier, right=later)


def follow_all(reducer: Reducer, states: Sequence[State]) -> State:
    """Of states in order, as a balanced tree."""
    return combine_all(reducer._replace(combine=reducer.follow or reducer.combine), states)


def finish(reducer: Reducer, total: State, count: Vec) -> State:
    return _emit(reducer, reducer.finish, total=total, count=(count,))


def combine_all(reducer: Reducer, states: Sequence[State]) -> State:
    """Combine as a balanced tree."""
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    return combine(
        reducer, combine_all(reducer, states[:half]), combine_all(reducer, states[half:])
    )


def absorb(reducer: Reducer, total: State, terms: Sequence[State]) -> State:
    """Combine some terms as a tree, and then with a running total."""
    extremes = reducer.idempotent and all(word.op in _EXTREMES for word in reducer.combine)
    if extremes and reducer.lanes.is_float and len(terms) % 2 == 0:
        return tuple(
            _extreme(_EXTREMES[word.op], running, values)
            for word, running, values in zip(reducer.combine, total, zip(*terms))
        )
    few = reducer._replace(combine=reducer.among_few or reducer.combine)
    return combine(reducer, total, combine_all(few, terms))


def any_nan(values: Sequence[Vec]) -> Mask:
    """Of an even number of vectors, since one comparison examines two."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return reduce(Mask.__or__, (a.v.compare(a, "unordered", b) for a, b in pairs))


def _extreme(name: str, total: Vec, values: Sequence[Vec]) -> Vec:
    """A NaN in the total survives as the second operand."""
    v, nan = values[0].v, any_nan(values)
    result = v.arithmetic(name, reduce(partial(v.arithmetic, name), values), total)
    return v.where(nan, math.nan, result) if v.isa.avx512 else result | Vec(v, nan.operand)


def _emit(reducer: Reducer, roots: Words, **states: State) -> State:
    bindings = {
        word: value
        for name, state in states.items()
        for word, value in zip(reducer.words_named(name), state)
    }
    return tuple(lower(next(iter(bindings.values())).v, roots, bindings))

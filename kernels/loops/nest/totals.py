"""A reduction's partial results, in registers."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from jitgen.dtypes import S32
from jitgen.kernels.loops.reduce import states
from jitgen.kernels.loops.reduce.reducer import Reducer
from jitgen.kernels.loops.reduce.states import State
from jitgen.simd.maths.floats import when_any
from jitgen.simd.vectors import Vec, Vectors, moved_down


class Totals:
    """The running totals of one vector of results, as several chains that hide the latency.

    A sum of floats that is `blocked` keeps its error from growing with the length: after each
    block, the chains join a total by Kahan's compensated addition.
    """

    def __init__(self, reducer: Reducer, v: Vectors, chains: int, *, blocked: bool) -> None:
        self._reducer, self._v = reducer, v
        self._chains = [self._identity() for _ in range(1 if reducer.follow else chains)]
        self._compensated = (*self._identity(), *self._identity()) if blocked else ()

    def add(self, chain: int, term: State, tail: Vectors | None) -> None:
        """Only the active lanes of a `tail` count."""
        if self._reducer.adds_floats and tail is None:
            (total,) = self._chains[chain]
            total += term[0]
        else:
            self._join(self._reducer, chain, term, tail)

    def add_in_order(self, terms: Sequence[State], first: Vec | None, tail: Vectors | None) -> None:
        """For a reducer that can `follow`. The terms' last words count from `first`, if given."""
        reducer = self._reducer
        if reducer.follow_numbers and len(terms) % 2 == 0:
            # Once the total has a lane's NaN, the cheaper way leaves that lane alone.
            with when_any(states.any_nan([term[0] for term in terms]), "nan"):
                self._join(reducer, 0, _first_best(reducer, terms, first), tail)
            reducer = reducer._replace(follow=reducer.follow_numbers)
        self._join(reducer, 0, _first_best(reducer, terms, first), tail)

    def add_product(self, chain: int, a: Vec, b: Vec) -> None:
        self._chains[chain][0].add_product(a, b)

    def end_block(self) -> None:
        if not self._compensated:
            return
        total, error = self._compensated
        block = self._combined()[0] + error
        rounded = total + block
        lost = block - (rounded - total)
        error.set(lost.v.where(abs(lost) < math.inf, lost, 0))
        total.set(rounded)
        for (word,) in self._chains:
            word.set(0)

    def when_any(self) -> AbstractContextManager[None]:
        """Skip the body unless a lane is other than zero."""
        (word,) = self._combined()
        return when_any(word.view(S32) != 0, "found")

    def result(self, *, across_lanes: bool) -> State:
        state = self._compensated[:1] or self._combined()
        if not across_lanes:
            return state
        size = self._reducer.lanes.size
        distance = self._v.lanes * size // 2
        while distance >= size:
            moved = tuple(moved_down(word, distance) for word in state)
            state = states.combine(self._reducer, state, moved)
            distance //= 2
        return state

    def _join(self, reducer: Reducer, chain: int, term: State, tail: Vectors | None) -> None:
        old = self._chains[chain]
        new = states.follow(reducer, old, term)
        if tail is not None:
            lanes = tail.holding(reducer.lanes)
            active = lanes.active()
            new = tuple(lanes.where(active, *choice) for choice in zip(new, old))
        for word, value in zip(old, new):
            word.set(value)

    def _identity(self) -> State:
        return tuple(map(Vec.copy, states.identity(self._reducer, self._v)))

    def _combined(self) -> State:
        return states.combine_all(self._reducer, self._chains)


def _first_best(reducer: Reducer, terms: Sequence[State], first: Vec | None) -> State:
    *words, index = states.follow_all(reducer, terms)
    if first is not None:
        index = (index.view(first.v.dtype) + first).view(index.v.dtype)
    return (*words, index)

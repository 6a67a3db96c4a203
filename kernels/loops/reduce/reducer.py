"""A reducer: the graphs that turn elements into partial results, combine those and finish them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntFlag
from functools import cache
from typing import NamedTuple

from jitgen.dtypes import DType
from jitgen.expr.graph import Node, constant, substitute, variable
from jitgen.expr.ops import cost

Words = tuple[Node, ...]  # a partial result

_IDEMPOTENT = ("maximum", "minimum", "bitwise_and", "bitwise_or")
_COSTLY = 16  # from here on, the arithmetic of a vector takes longer than its load and its loop


class RangeErrors(IntFlag):
    """The CPU's exception flags, as MXCSR has them."""

    NONE = 0
    OVERFLOW = 0x08
    UNDERFLOW = 0x10


class Reducer(NamedTuple):
    """Made by `define`. Every word has the type `lanes`, and the variables are `words_named`."""

    name: str
    identity: Words
    lift: Words  # of the "element"
    combine: Words  # of "left" and "right"
    finish: Words  # of the "total" and the "count"; one word, unless another pass follows
    range_errors: RangeErrors  # any of them stops the kernel, so that a wider reducer can take over
    idempotent: bool  # whether an element may be combined twice
    costly: bool
    element_words: int = 1
    follow: Words = ()  # a cheaper `combine`, where the right's elements come after the left's
    follow_numbers: Words = ()  # a cheaper `follow`, where the right's first word is not NaN
    among_few: Words = ()  # a cheaper `combine`, for a few elements on their way to a total

    @property
    def lanes(self) -> DType:
        return self.identity[0].dtype

    @property
    def words(self) -> int:
        return len(self.identity)

    @property
    def rounds(self) -> bool:
        """Whether the order of operations matters."""
        return self.lanes.is_float and not self.idempotent

    @property
    def adds_floats(self) -> bool:
        return self.lanes.is_float and [word.op for word in self.combine] == ["add"]

    def joined(self, left: Words, right: Words) -> Words:
        """`combine`, of other nodes."""
        sides = (*self.words_named("left"), *self.words_named("right"))
        return tuple(substitute(self.combine, dict(zip(sides, (*left, *right)))))

    def words_named(self, name: str) -> Words:
        return _variables(name, self.lanes, self.words)

    def before_initial(self) -> Reducer:
        """For a total that will join an initial value: -0.0 is the zero that changes no sum."""
        if not self.rounds or self.identity[0] != constant(0, self.lanes):
            return self
        return self._replace(identity=(constant(-0.0, self.lanes), *self.identity[1:]))

    def writing_partials(self) -> Reducer:
        """For a pass whose results another will combine."""
        return self._replace(finish=self.words_named("total"))

    def reading_partials(self) -> Reducer:
        """For a pass whose elements are the results of another."""
        return self._replace(lift=self.words_named("element"), element_words=self.words)


def define(
    name: str,
    lanes: DType,
    identity: Sequence[float],
    combine: Callable[[Words, Words], Words],
    *,
    lift: Callable[[Node], Words] = lambda x: (x,),
    finish: Callable[[Words, Node], Node] = lambda total, _count: total[0],
    range_errors: RangeErrors = RangeErrors.NONE,
) -> Reducer:
    """`combine` must be associative and commutative, and leave the `identity` without effect.

    `finish` takes the total and the number of elements.
    """
    element, left, right, total, count = (
        _variables(role, lanes, len(identity))
        for role in ("element", "left", "right", "total", "count")
    )
    lifted, combined, result = lift(element[0]), combine(left, right), finish(total, count[0])
    if not len(identity) == len(lifted) == len(combined):
        raise ValueError(f"{name}'s identity, lift and combine must have as many words each")
    if any(word.dtype != lanes for word in (*lifted, *combined, result)):
        raise TypeError(f"every word of {name} must be {lanes}")
    idempotent = all(
        word.op in _IDEMPOTENT and word.args == sides
        for word, sides in zip(combined, zip(left, right))
    )
    return Reducer(
        name,
        tuple(constant(value, lanes) for value in identity),
        lifted,
        combined,
        (result,),
        range_errors,
        idempotent,
        costly=cost([*lifted, *combined]) >= _COSTLY,
    )


@cache
def _variables(name: str, lanes: DType, words: int) -> Words:
    return tuple(variable(f"{name}{word}", lanes) for word in range(words))

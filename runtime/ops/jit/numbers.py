"""Python's ints and floats, while a function is traced. Their values are no part of the code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jitgen.runtime.machine.steps import Steps, View, unwrapped, view_of_float
from jitgen.runtime.machine.symbols import example

_OPERATORS: dict[str, Callable[..., Any]] = {
    "absolute": abs,
    "add": operator.add,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "divide": operator.truediv,
    "equal": operator.eq,
    "floor_divide": operator.floordiv,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": operator.ne,
    "positive": operator.pos,
    "power": operator.pow,
    "remainder": operator.mod,
    "right_shift": operator.rshift,
    "subtract": operator.sub,
}
COMPARISONS = frozenset({"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"})
# A launch's symbols can repeat these.
_ON_SYMBOLS = COMPARISONS | {"absolute", "add", "floor_divide", "multiply", "negative"}
_ON_SYMBOLS |= {"remainder", "subtract"}


class Scalar:
    """An int, which may be a launch's symbol; or the view of a float, and what it was made from."""

    def __init__(self, given: int | View, sources: tuple[Scalar, ...] = ()) -> None:
        self.given, self._sources = given, sources

    @property
    def kind(self) -> type[int | float]:
        return float if isinstance(self.given, View) else int

    @property
    def is_argument(self) -> bool:
        return not self._sources

    def pinned(self, steps: Steps) -> int | float:
        """The value. The plan then serves only calls that have the same."""
        if not isinstance(self.given, View):
            return int(self.given)
        for origin in self._origins():
            int(steps.word(origin) if isinstance(origin, View) else origin)
        value: float = unwrapped(self.given)
        return value

    def _origins(self) -> Iterator[int | View]:
        pending, seen = [self], set[Scalar]()
        while pending:
            if (scalar := pending.pop()) not in seen:
                seen.add(scalar)
                pending += scalar._sources
                yield from () if scalar._sources else (scalar.given,)


def compute(steps: Steps, name: str, operands: tuple[Scalar | float, ...]) -> Scalar | float:
    """What Python makes of an operator. A plain number is one that the plan is pinned to."""
    function = _OPERATORS[name]
    given = [each.given if isinstance(each, Scalar) else each for each in operands]
    has_floats = any(isinstance(each, View | float) for each in given)
    if name in _ON_SYMBOLS and not has_floats:
        result = function(*given)
        if isinstance(result, bool) or abs(example(result)) < 2**63:
            return result if isinstance(result, bool) else Scalar(result)
    elif name not in COMPARISONS and (has_floats or name == "divide"):
        held = steps.before(_real_power if name == "power" else function, *given)
        view = view_of_float(held.pointer, held.value)
        return Scalar(view, tuple([each for each in operands if isinstance(each, Scalar)]))
    pinned: float = function(*(x.pinned(steps) if isinstance(x, Scalar) else x for x in operands))
    return pinned


def _real_power(base: float, exponent: float) -> float:
    result = base**exponent
    return math.nan if isinstance(result, complex) else float(result)

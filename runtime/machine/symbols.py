"""Symbolic integers, on which a planner is traced so that its plan serves a family of calls.

A `Symbol` acts as an `int`, and has the value that it has in the call at hand: its *example*.
Arithmetic on it is noted, for the launcher to repeat. A comparison gives the example's answer, and
adds a *guard*: later calls must give the same. Anything else, such as `int(x)`, `range(x)` or
`hash(x)`, guards that the value itself is the same. So any planner is traced rightly, and one that
keeps to arithmetic, `smaller` and `larger` has large families.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

from jitgen.kernels.system.launcher_commands import Operation

_MOST_GUARDS = 1024

Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf


class Term:
    """A word of the frame: an operation's result or, without one, a value supplied later."""

    __slots__ = ("example", "high", "low", "operands", "operation", "trace")

    def __init__(
        self,
        trace: Trace,
        operation: Operation | None,
        operands: tuple[Any, ...],
        example: int,
        bounds: Bounds,
    ) -> None:
        self.trace, self.operation, self.operands = trace, operation, operands
        self.example, (self.low, self.high) = example, bounds

    def symbol(self) -> int:
        return cast(int, _affine(self, 1, 0))


class Guard(NamedTuple):
    operation: Operation
    left: Any
    right: Any


class Trace:
    """The terms and guards of one run of a planner."""

    def __init__(self) -> None:
        self.input = Term(self, None, (), 0, UNBOUNDED)  # the launcher's, which is an address
        self.guards: list[Guard] = []
        self.is_open = True
        self._terms: dict[Hashable, Term] = {}
        self._guarded: set[Hashable] = set()

    def symbol(
        self,
        operation: Operation | None,
        operands: tuple[int, ...],
        example: int,
        bounds: Bounds = UNBOUNDED,
    ) -> int:
        """A symbol for an operation's result. Without an operation, it is like no other."""
        if not self.is_open or bounds[0] == bounds[1]:
            return example
        key = (operation, *map(_identity, operands)) if operation is not None else len(self._terms)
        if (term := self._terms.get(key)) is None:
            term = self._terms[key] = Term(self, operation, operands, example, bounds)
        return term.symbol()

    def load(self, address: int, example: int, bounds: Bounds = UNBOUNDED, mask: int = -1) -> int:
        """A symbol for the word at this address, which must not change during a call."""
        return self.symbol(Operation.LOAD, (address, mask), example, bounds)

    def guard(self, operation: Operation, left: int, right: int) -> None:
        if (key := (operation, _identity(left), _identity(right))) not in self._guarded:
            self._guarded.add(key)
            self.guards.append(Guard(operation, left, right))
            if len(self.guards) > _MOST_GUARDS:
                self.close()

    def close(self) -> None:
        """From now on each symbol is just its example, even one that a planner's memo has kept."""
        self.is_open = False
        for term in self._terms.values():
            term.low = term.high = term.example
        self._terms.clear()


def example(value: Any) -> Any:
    """The value in the call at hand. It adds no guard, so no plan may depend on it."""
    return value.term.example * value.scale + value.offset if type(value) is Symbol else value


def smaller(a: int, b: int) -> int:
    """`min`, without a guard."""
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return _extreme(Operation.SMALLER, min, _known(a), _known(b))


def larger(a: int, b: int) -> int:
    """`max`, without a guard."""
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return _extreme(Operation.LARGER, max, _known(a), _known(b))


def _binary(rule: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's two methods. The `rule` gets integers, of which at least one is a symbol."""

    def apply(a: Any, b: Any) -> Any:
        a, b = _known(a), _known(b)
        if type(a) is float or type(b) is float:
            return plain(float(a), float(b))
        if type(a) not in (int, Symbol) or type(b) not in (int, Symbol):
            return NotImplemented
        return plain(a, b) if type(a) is type(b) is int else rule(a, b)

    return apply, lambda b, a: apply(a, b)


def _specialised(plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _binary(lambda a, b: plain(int(a), int(b)), plain)


def _add(a: Any, b: Any) -> Any:
    if type(a) is int:
        a, b = b, a
    if type(b) is int:
        return _affine(a.term, a.scale, a.offset + b)
    if a.term is b.term:
        return _affine(a.term, a.scale + b.scale, a.offset + b.offset)
    low, high = map(operator.add, _bounds(a), _bounds(b))
    return _derived(Operation.ADD, a, b, example(a) + example(b), (low, high))


def _multiply(a: Any, b: Any) -> Any:
    if type(a) is int:
        a, b = b, a
    if type(b) is int:
        return _affine(a.term, a.scale * b, a.offset * b)
    corners = [x and y and x * y for x in _bounds(a) for y in _bounds(b)]  # 0 * inf is NaN
    return _derived(Operation.MULTIPLY, a, b, example(a) * example(b), (min(corners), max(corners)))


def _floor_divide(a: Any, b: Any) -> Any:
    if not b > 0:
        return int(a) // int(b)
    a, b = _known(a), _known(b)
    if type(a) is int and (type(b) is int or a == 0):
        return a // example(b)
    if type(b) is int and a.scale % b == 0:
        return _affine(a.term, a.scale // b, a.offset // b)
    if _identity(a) == _identity(b):
        return 1
    (low, high), (least, most) = _bounds(a), _bounds(b)
    least = max(1, least)
    corners = [x if abs(x) == math.inf else x // y for x in (low, high) for y in (least, most)]
    value, bounds = example(a) // example(b), (min(corners), max(corners))
    if type(b) is int and b.bit_count() == 1:
        return _derived(Operation.SHIFT_RIGHT, a, b.bit_length() - 1, value, bounds)
    return _derived(Operation.FLOOR_DIVIDE, a, b, value, bounds)


def _remainder(a: Any, b: Any) -> Any:
    if type(b) is int and b > 0 and b.bit_count() == 1:
        return a & b - 1
    return a - a // b * b


def _and(a: Any, b: Any) -> Any:
    masks = [high for low, high in (_bounds(a), _bounds(b)) if low >= 0]
    bounds = (0, min(masks)) if masks else UNBOUNDED
    return _derived(Operation.AND, a, b, example(a) & example(b), bounds)


def _extreme(operation: Operation, choose: Any, a: int, b: int) -> int:
    low, high = _difference_bounds(a, b)
    if high <= 0 or low >= 0:
        return a if (high <= 0) == (choose is min) else b
    low, high = map(choose, _bounds(a), _bounds(b))
    return _derived(operation, a, b, choose(example(a), example(b)), (low, high))


def _less(a: Any, b: Any) -> bool:
    holds: bool = example(a) < example(b)
    low, high = _difference_bounds(a, b)
    if low < 0 <= high:
        a, b = (a, b) if holds else (b, a + 1)
        _trace_of(a, b).guard(Operation.LESS, a, b)
        _narrow(a, -math.inf, _bounds(b)[1] - 1)
        _narrow(b, _bounds(a)[0] + 1, math.inf)
    return holds


def _equal(a: Any, b: Any) -> bool:
    holds: bool = example(a) == example(b)
    low, high = _difference_bounds(a, b)
    if low <= 0 <= high and low != high:
        _trace_of(a, b).guard(Operation.EQUAL if holds else Operation.UNEQUAL, a, b)
        for one, other in (a, b), (b, a):
            (low, high), (least, most) = _bounds(one), _bounds(other)
            if holds:
                _narrow(one, least, most)
            elif least == most:
                _narrow(one, low + (low == least), high - (high == least))
    return holds


def _comparison(rule: Callable[[Any, Any], bool], plain: Callable[[Any, Any], bool]) -> Any:
    compare = _binary(rule, plain)[0]
    return lambda a, b: plain(0, b) if type(b) is float and math.isinf(b) else compare(a, b)


class Symbol:
    """`term * scale + offset`. It is no subclass of `int`, or C code would read it unguarded."""

    __slots__ = ("offset", "scale", "term")
    __array_ufunc__ = None  # NumPy's scalars leave the operation to this class

    def __init__(self, term: Term, scale: int, offset: int) -> None:
        self.term, self.scale, self.offset = term, scale, offset

    __add__, __radd__ = _binary(_add, operator.add)
    __sub__, __rsub__ = _binary(lambda a, b: a + -b, operator.sub)
    __mul__, __rmul__ = _binary(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _binary(_remainder, operator.mod)
    __divmod__, __rdivmod__ = _binary(lambda a, b: (a // b, a % b), divmod)
    __and__, __rand__ = _binary(_and, operator.and_)
    __lshift__, __rlshift__ = _binary(lambda a, b: a * (1 << int(b)), operator.lshift)
    __rshift__, __rrshift__ = _binary(lambda a, b: a // (1 << int(b)), operator.rshift)
    __or__, __ror__ = _specialised(operator.or_)
    __pow__, __rpow__ = _specialised(operator.pow)
    __truediv__, __rtruediv__ = _specialised(operator.truediv)

    __lt__ = _comparison(_less, operator.lt)
    __gt__ = _comparison(lambda a, b: _less(b, a), operator.gt)
    __le__ = _comparison(lambda a, b: not _less(b, a), operator.le)
    __ge__ = _comparison(lambda a, b: not _less(a, b), operator.ge)
    __eq__ = _comparison(_equal, operator.eq)
    __ne__ = _comparison(lambda a, b: not _equal(a, b), operator.ne)

    def __neg__(self) -> Any:
        return _affine(self.term, -self.scale, -self.offset)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        value: int = example(self)
        _equal(self, value)
        return value

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        bits: int = example(self).bit_length()
        _ = 1 << bits >> 1 <= abs(self) < 1 << bits
        return bits


def _affine(term: Term, scale: int, offset: int) -> Any:
    is_fixed = scale == 0 or term.low == term.high
    return term.example * scale + offset if is_fixed else Symbol(term, scale, offset)


def _known(value: Any) -> Any:
    """A plain number wherever the guards so far leave only one."""
    if type(value) is Symbol:
        return example(value) if value.term.low == value.term.high else value
    is_integer = getattr(value, "ndim", 0) == 0 and hasattr(value, "__index__")
    return operator.index(value) if is_integer else value


def _identity(value: Any) -> Hashable:
    return (value.term, value.scale, value.offset) if type(value) is Symbol else value


def _trace_of(a: Any, b: Any) -> Trace:
    trace: Trace = (a if type(a) is Symbol else b).term.trace
    return trace


def _derived(operation: Operation, a: Any, b: Any, value: int, bounds: Bounds) -> int:
    return _trace_of(a, b).symbol(operation, (a, b), value, bounds)


def _bounds(value: Any) -> Bounds:
    if type(value) is not Symbol:
        return value, value
    low, high = (end * value.scale + value.offset for end in (value.term.low, value.term.high))
    return (low, high) if value.scale > 0 else (high, low)


def _difference_bounds(a: Any, b: Any) -> Bounds:
    if type(a) is type(b) is Symbol and a.term is b.term:
        return _bounds(_affine(a.term, a.scale - b.scale, a.offset - b.offset))
    (low, high), (least, most) = _bounds(a), _bounds(b)
    return low - most, high - least


def _narrow(value: Any, low: float, high: float) -> None:
    """Use what a guard has shown, so that the comparisons that it implies need none."""
    if type(value) is Symbol:
        term, scale = value.term, abs(value.scale)
        low, high = low - value.offset, high - value.offset
        low, high = (low, high) if value.scale > 0 else (-high, -low)
        if low > -math.inf:
            term.low = max(term.low, -(-low // scale))
        if high < math.inf:
            term.high = min(term.high, high // scale)

"""NumPy's `floor_divide`, `remainder` and `fmod`, on integers and floats.

An integer divided by zero gives zero. A quotient and its remainder share their division.
"""

from collections.abc import Callable
from functools import wraps

from jitgen.dtypes import F32, S8, S16, S32, S64, U8, U16, U32, U64
from jitgen.expr import ops
from jitgen.expr.graph import CONSTANT, Node, Term, alike
from jitgen.expr.integers import right_shift

_UNSIGNED = {S8: U8, S16: U16, S32: U32, S64: U64}


def _rounded_once(function: Callable[[Node, Node], Node]) -> Callable[[Term, Term], Node]:
    """Take numbers too, and compute a half type's several steps in float32."""

    @wraps(function)
    def on_terms(dividend: Term, divisor: Term) -> Node:
        a, b = alike(dividend, divisor)
        if a.dtype.kind == "b":
            raise TypeError(f"{function.__name__} does not take bool; convert it to an integer")
        wide = F32 if a.dtype.is_half else a.dtype
        return function(a.astype(wide), b.astype(wide)).astype(a.dtype)

    return on_terms


@_rounded_once
def floor_divide(a: Node, b: Node) -> Node:
    if power := _power_of_two(b):
        return right_shift(a, power.bit_length() - 1)
    if a.dtype.kind == "u":
        return ops.unsigned_divide(a, b)
    rest = fmod(a, b)
    if not a.dtype.is_float:
        return ops.where(_opposed(rest, b), _truncated(a, b) - 1, _truncated(a, b))
    nearly = (a - rest) / b
    nearly = ops.where(_opposed(rest, b), nearly - 1, nearly)
    below = ops.floor(nearly)
    whole = ops.where(nearly - below > 0.5, below + 1, below)
    whole = ops.where(ops.equal(nearly, 0), ops.copysign(0, a / b), whole)
    return ops.where(ops.equal(b, 0), a / b, whole)


@_rounded_once
def remainder(a: Node, b: Node) -> Node:
    """With the sign of the divisor."""
    if power := _power_of_two(b):
        return a & (power - 1)
    rest = fmod(a, b)
    if a.dtype.kind == "u":
        return rest
    return ops.where(
        _opposed(rest, b), rest + b, ops.copysign(rest, b) if a.dtype.is_float else rest
    )


@_rounded_once
def fmod(a: Node, b: Node) -> Node:
    """With the sign of the dividend."""
    if a.dtype.is_float:
        return ops.fmod(a, b)
    return ops.where(ops.equal(b, 0), 0, a - _truncated(a, b) * b)


def _truncated(a: Node, b: Node) -> Node:
    """The quotient of integers, rounded toward zero."""
    if a.dtype.kind == "u":
        return ops.unsigned_divide(a, b)
    unsigned = _UNSIGNED[a.dtype]  # which holds the magnitude of the lowest value too
    magnitude = ops.unsigned_divide(abs(a).view(unsigned), abs(b).view(unsigned)).view(a.dtype)
    return ops.where((a ^ b) < 0, -magnitude, magnitude)


def _opposed(rest: Node, b: Node) -> Node:
    return (rest < 0) & (b > 0) | (rest > 0) & (b < 0)


def _power_of_two(b: Node) -> int | None:
    """The divisor, if it is an integer constant that a shift can stand for."""
    if b.op != CONSTANT or b.dtype.is_float:
        return None
    value: int = b.attributes[0]
    return value if 0 < value <= b.dtype.limits[1] and value.bit_count() == 1 else None

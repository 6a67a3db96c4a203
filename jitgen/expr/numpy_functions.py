"""NumPy's and SciPy's element-wise functions as graphs, by name."""

import math
import operator
from collections.abc import Callable

from jitgen.expr import division, ops
from jitgen.expr.graph import CONSTANT, Node, constant


def known_value(node: Node) -> float | None:
    return node.attributes[0] if node.op == CONSTANT else None


def logaddexp(a: Node, b: Node) -> Node:
    distance = ops.where(ops.equal(a, b), 0, abs(a - b))  # of equal infinities too
    return ops.maximum(a, b) + ops.log1p(ops.exp(-distance))


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, which does not overflow."""
    return logaddexp(x, constant(0, x.dtype))


_SIMPLE_POWERS: dict[float | None, Callable[[Node], Node]] = {
    -1: lambda x: 1 / x,
    0.5: ops.sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _power(base: Node, exponent: Node) -> Node:
    if simple := _SIMPLE_POWERS.get(known_value(exponent)):
        return simple(base)
    return ops.exp(exponent) if known_value(base) == math.e else ops.power(base, exponent)


def _clip(x: Node, low: Node, high: Node) -> Node:
    bottom, top = known_value(low), known_value(high)
    if bottom is not None and top is not None and bottom <= top:
        return ops.clip(x, bottom, top)
    return ops.minimum(ops.maximum(x, low), high)


def _step(x: Node, below: float, at_zero: Node | float) -> Node:
    """1 above zero. NaN stays NaN, and passes no gradient on."""
    flat = ops.where(ops.isnan(x), constant(math.nan, x.dtype), at_zero)
    return ops.where(x > 0, 1, ops.where(x < 0, below, flat))


def _ignoring_nan(extreme: ops.Op) -> Callable[[Node, Node], Node]:
    return lambda a, b: ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, extreme(a, b)))


_OWN_ROWS = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cos cosh equal erf erfc
    exp exp2 expm1 floor fmod hypot isnan log log10 log1p log2 maximum minimum not_equal rint sin
    sinh sqrt tan tanh trunc
"""

# Each takes nodes of one float type.
ON_FLOATS: dict[str, Callable[..., Node]] = {name: ops.OPS[name] for name in _OWN_ROWS.split()} | {
    "absolute": abs,
    "add": operator.add,
    "clip": _clip,
    "divide": operator.truediv,
    "expit": ops.sigmoid,
    "fabs": abs,
    "fmax": _ignoring_nan(ops.maximum),
    "fmin": _ignoring_nan(ops.minimum),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "heaviside": lambda x, at_zero: _step(x, 0, at_zero),
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: ops.equal(abs(x), math.inf),
    "less": operator.lt,
    "less_equal": operator.le,
    "log_expit": lambda x: -softplus(-x),
    "logaddexp": logaddexp,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": lambda x: x,
    "power": _power,
    "reciprocal": lambda x: 1 / x,
    "remainder": division.remainder,
    "sign": lambda x: _step(x, -1, 0),
    "square": lambda x: x * x,
    "subtract": operator.sub,
}

# Each takes truth values.
LOGICAL: dict[str, Callable[..., Node]] = {
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": lambda a, b: (a | b) & ~(a & b),
}

# What these functions mean where every operand is a truth value.
AS_LOGICAL = {
    "add": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
    "maximum": "logical_or",
    "minimum": "logical_and",
    "multiply": "logical_and",
}

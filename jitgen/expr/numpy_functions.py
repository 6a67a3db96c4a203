"""NumPy's and SciPy's element-wise functions as graphs, by name."""

import math
import operator
from collections.abc import Callable
from functools import partial

from jitgen.dtypes import BOOL, S16, S32, S64
from jitgen.expr import division, integers, ops
from jitgen.expr.graph import CONSTANT, Node, constant


def known_value(node: Node) -> float | None:
    return node.attributes[0] if node.op == CONSTANT else None


def logaddexp(a: Node, b: Node) -> Node:
    distance = ops.where(ops.equal(a, b), 0, abs(a - b))  # of equal infinities too
    return ops.maximum(a, b) + ops.log1p(ops.exp(-distance))


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, which does not overflow."""
    return logaddexp(x, constant(0, x.dtype))


SIMPLE_POWERS: dict[float | None, Callable[[Node], Node]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: abs(1 / ops.sqrt(ops.where(ops.equal(x, -math.inf), math.inf, x))),
    0: lambda x: constant(1, x.dtype),
    0.5: ops.sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def _power(base: Node, exponent: Node) -> Node:
    if simple := SIMPLE_POWERS.get(known_value(exponent)):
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


def _signbit(x: Node) -> Node:
    return x.view({2: S16, 4: S32, 8: S64}[x.dtype.size]) < 0


def _logaddexp2(a: Node, b: Node) -> Node:
    distance = ops.where(ops.equal(a, b), 0, abs(a - b))
    return ops.maximum(a, b) + ops.log1p(ops.exp2(-distance)) * math.log2(math.e)


def _logit(p: Node) -> Node:
    """Around a half, the logarithm of the odds would lose its digits."""
    return ops.where(p < 0.25, ops.log(p / (1 - p)), ops.log1p((p + p - 1) / (1 - p)))


def _times_logarithm(logarithm: ops.Op) -> Callable[[Node, Node], Node]:
    return lambda x, y: ops.where(ops.equal(x, 0) & ops.equal(y, y), 0, x * logarithm(y))


def _entropy(x: Node) -> Node:
    return ops.where(x < 0, -math.inf, _times_logarithm(ops.log)(-x, x))


def _integer_power(base: Node, exponent: Node) -> Node:
    """By squaring. The exponent must not be negative."""
    known, result = known_value(exponent), constant(1, base.dtype)
    for bit in range((exponent.dtype.limits[1] if known is None else int(known)).bit_length()):
        if known is None:
            result = ops.where(ops.equal(exponent & 1 << bit, 0), result, result * base)
        elif int(known) >> bit & 1:
            result = base if known_value(result) == 1 else result * base
        base = base * base
    return result


def _integer_sign(x: Node) -> Node:
    return ops.where(x > 0, 1, ops.where(x < 0, -1, x) if x.dtype.kind == "i" else x)


def _unchanged(x: Node) -> Node:
    return x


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
    "conjugate": _unchanged,
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "divide": operator.truediv,
    "entr": _entropy,
    "expit": ops.sigmoid,
    "fabs": abs,
    "float_power": _power,
    "floor_divide": division.floor_divide,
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
    "logaddexp2": _logaddexp2,
    "logit": _logit,
    "multiply": operator.mul,
    "ndtr": lambda x: ops.erfc(x * -math.sqrt(0.5)) * 0.5,
    "negative": operator.neg,
    "positive": _unchanged,
    "power": _power,
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "reciprocal": lambda x: 1 / x,
    "remainder": division.remainder,
    "sign": lambda x: _step(x, -1, 0),
    "signbit": _signbit,
    "square": lambda x: x * x,
    "subtract": operator.sub,
    "xlog1py": _times_logarithm(ops.log1p),
    "xlogy": _times_logarithm(ops.log),
}

_AS_ON_FLOATS = """
    absolute add conjugate floor_divide maximum minimum multiply negative positive remainder square
    subtract
"""

# Each takes nodes of one type of integer, or truth values where NumPy does. A comparison also takes
# int64 beside uint64.
ON_INTEGERS: dict[str, Callable[..., Node]] = {
    **{name: ON_FLOATS[name] for name in _AS_ON_FLOATS.split()},
    **dict.fromkeys(("ceil", "floor", "trunc"), _unchanged),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "clip": lambda x, low, high: ops.minimum(ops.maximum(x, low), high),
    "equal": partial(integers.compare, "equal"),
    "fmax": ops.maximum,
    "fmin": ops.minimum,
    "fmod": division.fmod,
    "greater": lambda a, b: integers.compare("less", b, a),
    "greater_equal": lambda a, b: integers.compare("less_equal", b, a),
    "invert": operator.invert,
    "isfinite": lambda _: constant(1, BOOL),
    "isinf": lambda _: constant(0, BOOL),
    "isnan": lambda _: constant(0, BOOL),
    "left_shift": integers.left_shift,
    "less": partial(integers.compare, "less"),
    "less_equal": partial(integers.compare, "less_equal"),
    "not_equal": partial(integers.compare, "not_equal"),
    "power": _integer_power,
    "reciprocal": lambda x: ops.where(ops.equal(abs(x), 1), x, 0),
    "right_shift": integers.right_shift,
    "sign": _integer_sign,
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

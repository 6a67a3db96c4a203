"""The table of operations. Each row has a name, an emitter, a derivative and a cost.

A row is also the function that builds its node: `ops.tanh(x)`. Names are NumPy's where it has the
operation. Anything that can be written with these rows needs none of its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jitgen.deferred import DeferredModule
from jitgen.dtypes import BOOL, DType
from jitgen.expr.graph import CONSTANT, VARIABLE, Node, Term, alike, constant, ordered

if TYPE_CHECKING:
    from jitgen.expr import elements
    from jitgen.simd import extremes, integers
    from jitgen.simd.maths import (
        activations,
        error_functions,
        exponentials,
        hyperbolic,
        powers,
        rounding,
        trigonometry,
    )
    from jitgen.simd.vectors import Vec
else:  # building a graph takes none of the emitters
    elements = DeferredModule("jitgen.expr.elements")
    extremes = DeferredModule("jitgen.simd.extremes")
    integers = DeferredModule("jitgen.simd.integers")
    activations = DeferredModule("jitgen.simd.maths.activations")
    error_functions = DeferredModule("jitgen.simd.maths.error_functions")
    exponentials = DeferredModule("jitgen.simd.maths.exponentials")
    hyperbolic = DeferredModule("jitgen.simd.maths.hyperbolic")
    powers = DeferredModule("jitgen.simd.maths.powers")
    rounding = DeferredModule("jitgen.simd.maths.rounding")
    trigonometry = DeferredModule("jitgen.simd.maths.trigonometry")

# From the result's gradient, the result, the operands and the attributes: each operand's gradient.
Derivative = Callable[..., tuple[Node | None, ...]]

LONG_CHAIN = 8  # the cost from which an operation's instructions are worth overlapping
_NUMBERS, _ANY = "fiu", "fiub"


class Op:
    def __init__(
        self,
        name: str,
        emit: Callable[..., Any],  # takes the `Vectors`, each operand's lanes, then the attributes
        derivative: Derivative | None,
        cost: int,  # about how many vector instructions it takes
        operands: int,  # further arguments are attributes, which are fixed in the code
        dtype: DType | None,  # of the result, where that is not the operands'
        kinds: str,  # of the operands that it takes, as `DType.kind` has them
    ) -> None:
        self.name, self.emit, self.derivative, self.cost = name, emit, derivative, cost
        self.operands, self.dtype, self.kinds = operands, dtype, kinds

    def __call__(self, *arguments: Any) -> Node:
        args = alike(*arguments[: self.operands])
        return Node(self.name, self.dtype or args[0].dtype, args, arguments[self.operands :])


OPS: dict[str, Op] = {}


def define(
    name: str,
    emit: Callable[..., Any],
    derivative: Derivative | None = None,
    *,
    cost: int = 1,
    operands: int = 1,
    dtype: DType | None = None,
    kinds: str = "f",
) -> Op:
    if name in OPS:
        raise ValueError(f"there is an operation named {name} already")
    OPS[name] = Op(name, emit, derivative, cost, operands, dtype, kinds)
    return OPS[name]


def cost(roots: Iterable[Node]) -> int:
    """About how many vector instructions the graphs take together."""
    return sum(OPS[node.op].cost for node in ordered(roots) if node.op != VARIABLE)


def on_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """The emitter for a function that needs only its operands."""
    return lambda _v, *arguments: function(*arguments)


def _method(name: str) -> Callable[..., Any]:
    """The emitter that calls a method of `Vectors`."""
    return lambda v, *arguments: getattr(v, name)(*arguments)


def _binary(
    name: str,
    function: Callable[..., Any],
    rule: Derivative | None,
    cost: int = 1,
    kinds: str = "f",
) -> Op:
    return define(name, on_lanes(function), rule, cost=cost, operands=2, kinds=kinds)


def _function(
    name: str, function: Callable[..., Vec], rule: Callable[..., Node | None], cost: int
) -> Op:
    """A function of one operand, whose rule gives just that operand's gradient."""
    return define(name, on_lanes(function), lambda *given: (rule(*given),), cost=cost)


def _flat(*_: object) -> None:
    """The rule of a function that is constant between its steps."""


# Values

define(CONSTANT, _method("constant"), cost=0, operands=0, kinds=_ANY)
define("bits", _method("bits"), cost=0, operands=0, kinds=_NUMBERS)
# These two emitters take the types, which the lanes of a half type or a truth value do not tell.
define("view", elements.reinterpret, cost=0, kinds=_ANY)
define("astype", elements.convert, lambda g, y, x: (g.astype(x.dtype),), cost=2, kinds=_ANY)


def bits(pattern: int, dtype: DType) -> Node:
    return Node("bits", dtype, (), (pattern,))


# Arithmetic

_binary("add", operator.add, lambda g, y, a, b: (g, g), kinds=_ANY)
_binary("subtract", operator.sub, lambda g, y, a, b: (g, -g), kinds=_NUMBERS)
_binary("multiply", operator.mul, lambda g, y, a, b: (g * b, g * a), kinds=_ANY)
_binary("divide", operator.truediv, lambda g, y, a, b: (g / b, -(g / b * y)), cost=4)
define("negative", on_lanes(operator.neg), lambda g, y, x: (-g,), kinds=_NUMBERS)
define(
    "absolute", on_lanes(abs), lambda g, y, x: (where(x < 0, -g, where(x > 0, g, 0)),), kinds=_ANY
)
multiply_add = define(  # c + a * b, rounded once where the ISA can
    "multiply_add",
    _method("fma"),
    lambda g, y, a, b, c: (g * b, g * a, g),
    operands=3,
    kinds=_NUMBERS,
)
multiply_subtract = define(  # c - a * b
    "multiply_subtract",
    lambda v, a, b, c: v.fma(a, b, c, negate=True),
    lambda g, y, a, b, c: (-(g * b), -(g * a), g),
    operands=3,
    kinds=_NUMBERS,
)
sqrt = define("sqrt", _method("sqrt"), lambda g, y, x: (g / (y + y),), cost=4)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule. The constant term comes first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


# Roundings, signs and remainders

floor = _function("floor", rounding.floor, _flat, 1)
ceil = _function("ceil", rounding.ceil, _flat, 1)
trunc = _function("trunc", rounding.trunc, _flat, 1)
rint = _function("rint", rounding.rint, _flat, 1)
copysign = _binary(
    "copysign", rounding.copysign, lambda g, y, a, b: (where(equal(a, y), g, -g), None), cost=3
)
fmod = _binary("fmod", rounding.fmod, lambda g, y, a, b: (g, -(g * rint((a - y) / b))), cost=28)
unsigned_divide = _binary("unsigned_divide", integers.divide_unsigned, None, cost=40, kinds="u")

# Bits. On truth values, these are the logical operations.

_binary("bitwise_and", operator.and_, None, kinds=_ANY)
_binary("bitwise_or", operator.or_, None, kinds=_ANY)
_binary("bitwise_xor", operator.xor, None, kinds=_ANY)
define("invert", on_lanes(operator.invert), kinds=_ANY)
define("shift_bits_left", on_lanes(operator.lshift), kinds=_NUMBERS)
define("shift_bits_right", on_lanes(operator.rshift), kinds=_NUMBERS)
shift_each_left = _binary("shift_each_left", operator.lshift, None, kinds="iu")
shift_each_right = _binary("shift_each_right", operator.rshift, None, kinds="iu")

# Comparison and choice


def _comparison(name: str, relation: str) -> Op:
    return define(
        name, lambda v, a, b: v.compare(a, relation, b), operands=2, dtype=BOOL, kinds=_ANY
    )


_comparison("less", "<")
_comparison("less_equal", "<=")
equal: Op = _comparison("equal", "==")
not_equal = _comparison("not_equal", "!=")
not_at_most = define(  # greater, or either is NaN
    "not_at_most", lambda v, a, b: v.compare(a, "not <=", b), operands=2, dtype=BOOL
)
isnan = define("isnan", _method("is_nan"), dtype=BOOL, kinds=_ANY)
define(
    "where",
    _method("where"),
    lambda g, y, mask, a, b: (None, where(mask, g, 0), where(mask, 0, g)),
    operands=3,
    kinds=_ANY,
)


def where(condition: Node, chosen: Term, other: Term) -> Node:
    if condition.dtype != BOOL:
        raise TypeError(f"a condition must be a truth value; got {condition.dtype}")
    choices = alike(chosen, other)
    return Node("where", choices[0].dtype, (condition, *choices))


def _to_the_chosen(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """A tie gives each operand half, as PyTorch and JAX do."""
    share = where(equal(a, b), g * 0.5, g)
    return where(equal(y, a), share, 0), where(equal(y, b), share, 0)


minimum = _binary("minimum", extremes.minimum, _to_the_chosen, cost=3, kinds=_ANY)
maximum = _binary("maximum", extremes.maximum, _to_the_chosen, cost=3, kinds=_ANY)
# These two give the second operand where either is NaN.
fast_minimum = define("fast_minimum", _method("minimum"), _to_the_chosen, operands=2, kinds=_ANY)
fast_maximum = define("fast_maximum", _method("maximum"), _to_the_chosen, operands=2, kinds=_ANY)
clip = _function(  # the bounds are attributes
    "clip",
    lambda x, low, high: x.v.clamp(x, low, high),
    lambda g, y, x, low, high: where(
        abs(x) > high if low == -high else (x < low) | (x > high), 0, g
    ),
    2,
)
relu = _function(  # the slope below zero is an attribute
    "relu",
    activations.relu,
    lambda g, y, x, slope: where(x > 0, g, g * slope if slope else 0),
    2,
)

# Exponentials and logarithms. A rule that uses only the result lets a backward pass keep less.

exp = _function("exp", exponentials.exp, lambda g, y, x: g * y, 18)
exp2 = _function("exp2", exponentials.exp2, lambda g, y, x: g * y * math.log(2), 17)
expm1 = _function("expm1", exponentials.expm1, lambda g, y, x: g * exp(x), 26)
log = _function("log", exponentials.log, lambda g, y, x: g / x, 25)
log2 = _function("log2", exponentials.log2, lambda g, y, x: g / x * math.log2(math.e), 23)
log10 = _function("log10", exponentials.log10, lambda g, y, x: g / x * math.log10(math.e), 25)
log1p = _function("log1p", exponentials.log1p, lambda g, y, x: g / (x + 1), 36)

# Powers and roots


def _power_rule(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    """Neither `0 ** b` nor `a ** 0` varies, though the formulas give NaN there."""
    by_base = where(equal(exponent, 0), 0, exponent * power(base, exponent - 1))
    return g * by_base, g * where(equal(base, 0) & (exponent >= 0), 0, y * log(base))


def _hypot_rule(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    length = where(equal(y, 0), 1, y)  # as for `absolute`, the slope at the origin is zero
    return g * (a / length), g * (b / length)


power = _binary("power", powers.power, _power_rule, cost=70)
cbrt = _function("cbrt", powers.cbrt, lambda g, y, x: g / (3 * y * y), 38)
hypot = _binary("hypot", powers.hypot, _hypot_rule, cost=11)

# Trigonometric and hyperbolic functions


def _one_less_square(x: Node) -> Node:
    return (1 - x) * (1 + x)  # which keeps its precision near 1


def _tanh_rule(g: Node, y: Node, _x: Node) -> Node:
    return g * (1 - y * y)


def _arctan2_rule(g: Node, _y: Node, up: Node, across: Node) -> tuple[Node, Node]:
    length = hypot(up, across)
    return g * (across / length / length), -(g * (up / length / length))


sin = _function("sin", trigonometry.sin, lambda g, y, x: g * cos(x), 19)
cos: Op = _function("cos", trigonometry.cos, lambda g, y, x: -(g * sin(x)), 19)
tan = _function("tan", trigonometry.tan, lambda g, y, x: g * (1 + y * y), 29)
arcsin = _function("arcsin", trigonometry.arcsin, lambda g, y, x: g / sqrt(_one_less_square(x)), 20)
arccos = _function(
    "arccos", trigonometry.arccos, lambda g, y, x: -(g / sqrt(_one_less_square(x))), 24
)
arctan = _function("arctan", trigonometry.arctan, lambda g, y, x: g / (1 + x * x), 22)
arctan2 = _binary("arctan2", trigonometry.arctan2, _arctan2_rule, cost=33)

sinh = _function("sinh", hyperbolic.sinh, lambda g, y, x: g * cosh(x), 32)
cosh: Op = _function("cosh", hyperbolic.cosh, lambda g, y, x: g * sinh(x), 30)
tanh = _function("tanh", hyperbolic.tanh, _tanh_rule, 24)
arcsinh = _function("arcsinh", hyperbolic.arcsinh, lambda g, y, x: g / hypot(x, 1), 52)
arccosh = _function(
    "arccosh", hyperbolic.arccosh, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), 47
)
arctanh = _function("arctanh", hyperbolic.arctanh, lambda g, y, x: g / _one_less_square(x), 44)

# Error functions and activations


def _erf_rule(g: Node, _y: Node, x: Node) -> Node:
    return g * (exp(-x * x) * (2 / math.sqrt(math.pi)))


def _sigmoid_rule(g: Node, y: Node, _x: Node) -> Node:
    return g * (y * (1 - y))


def _swish_rule(g: Node, _y: Node, x: Node, alpha: float) -> Node:
    gate = sigmoid(x * alpha)
    return g * (gate + x * alpha * (gate * (1 - gate)))


def _gelu_rule(g: Node, _y: Node, x: Node) -> Node:
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * (erfc(x * -math.sqrt(0.5)) * 0.5 + x * density)


erf = _function("erf", error_functions.erf, _erf_rule, 30)
erfc = _function("erfc", error_functions.erfc, lambda g, y, x: -_erf_rule(g, y, x), 46)
sigmoid = _function("sigmoid", exponentials.sigmoid, _sigmoid_rule, 24)
swish = _function("swish", exponentials.swish, _swish_rule, 28)
gelu = _function("gelu", error_functions.gelu, _gelu_rule, 40)
# For the float32 gates of recurrent cells: faster, and less accurate.
gate_sigmoid = _function("gate_sigmoid", activations.gate_sigmoid, _sigmoid_rule, 17)
gate_tanh = _function("gate_tanh", activations.tanh, _tanh_rule, 16)

# Code that a user wrote


class _Opaque:
    """Stands in a node for a function. Its address tells it from every other that is alive."""

    def __init__(self, emit: Callable[..., Sequence[Vec]]) -> None:
        self.emit = emit


define("opaque", lambda v, *given: given[-1].emit(v, *given[:-1]), cost=4, kinds=_NUMBERS)
define("result", lambda _v, results, index: results[index], cost=0, kinds=_NUMBERS)


def opaque(emit: Callable[..., Sequence[Vec]], operands: Sequence[Node], count: int) -> list[Node]:
    """The results of `emit(v, *operands)`, which may name any instruction.

    Such a graph has no derivative, and its digest holds in this process only.
    """
    call = Node("opaque", operands[0].dtype, tuple(operands), (_Opaque(emit),))
    return [Node("result", call.dtype, (call,), (index,)) for index in range(count)]

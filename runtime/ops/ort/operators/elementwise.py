"""Element-wise operators, as graphs. A function's keywords are the operator's attributes."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from jitgen.dtypes import F32
from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.expr.numpy_functions import LOGICAL, ON_FLOATS, known_value, softplus
from jitgen.expr.post_ops import BINARY, ELTWISE
from jitgen.runtime.ops.ort.operators.calls import Call
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.values import Value

_LARGEST = float.fromhex("0x1.fffffep127")

_AS_IN_NUMPY = """
    Add Ceil Cos Cosh Equal Erf Exp Floor Greater Less Log Reciprocal Sign Sin Sinh Sqrt Tan Tanh
"""
_NUMPY_NAMES = {
    **{name: name.lower() for name in _AS_IN_NUMPY.split()},
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "Abs": "absolute",
    "Div": "divide",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Round": "rint",
    "Sigmoid": "expit",
    "Sub": "subtract",
}


def _power(base: Node, exponent: Node) -> Node:
    """NumPy takes a square root for 0.5, which differs from C's `pow` at minus infinity."""
    if known_value(exponent) == 0.5:
        return ops.where(ops.equal(base, -math.inf), math.inf, ops.sqrt(base))
    return ON_FLOATS["power"](base, exponent)


def _selu(x: Node, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Node:
    return ELTWISE["elu"](x, alpha) * gamma


def _gelu(x: Node, approximate: str = "none") -> Node:
    return ELTWISE["gelu_tanh" if approximate == "tanh" else "gelu"](x)


ON_NUMBERS: dict[str, Callable[..., Node]] = {
    **{name: ON_FLOATS[numpy_name] for name, numpy_name in _NUMPY_NAMES.items()},
    "Celu": lambda x, alpha=1.0: ELTWISE["elu"](x / alpha) * alpha,
    "Elu": lambda x, alpha=1.0: ELTWISE["elu"](x, alpha),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ELTWISE["hardsigmoid"](x, alpha, beta),
    "HardSwish": lambda x: x * ELTWISE["hardsigmoid"](x),
    "LeakyRelu": lambda x, alpha=0.01: ops.relu(x, alpha),
    "Max": lambda *terms: reduce(ops.maximum, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Min": lambda *terms: reduce(ops.minimum, terms),
    "Mish": lambda x: ELTWISE["mish"](x),
    "PRelu": BINARY["prelu"],
    "Pow": _power,
    "Relu": lambda x: ops.relu(x, 0.0),
    "Selu": _selu,
    "Softplus": softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "Sum": lambda *terms: reduce(operator.add, terms),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}
ON_TRUTHS = {name: LOGICAL[f"logical_{name.lower()}"] for name in ("And", "Not", "Or", "Xor")}
ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{name: {"alpha": None} for name in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")},
    "Gelu": {"approximate": ("none", "tanh")},
    "HardSigmoid": {"alpha": None, "beta": None},
    "Selu": {"alpha": None, "gamma": None},
}


def mapped(function: Callable[..., Node], call: Call) -> Value:
    return call.program.apply(partial(function, **call.node.attributes), *call.tensors())


def cast(call: Call) -> Value:
    return call.program.apply(lambda x: x.astype(F32), call.tensor())


def clip(call: Call) -> Value:
    low, high = (
        call.tensor(index) if call.has(index) else values.number(call.attribute(name, default))
        for index, name, default in ((1, "min", -_LARGEST), (2, "max", _LARGEST))
    )
    return call.program.apply(ON_FLOATS["clip"], call.tensor(), low, high)

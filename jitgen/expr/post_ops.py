"""Post-ops: the element-wise functions that a kernel applies to its float32 results.

Each is a small function that builds a graph. `alpha` and `beta` mean what they do in oneDNN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from jitgen.expr import ops
from jitgen.expr.graph import VARIABLE, Node, ordered, substitute, variable, variables

if TYPE_CHECKING:
    from jitgen.expr.lower import Binding
    from jitgen.simd.vectors import Vec

VALUE = variable("x")
OPERAND = variable("operand")  # of one binary post-op
PREVIOUS = variable("previous")  # what the output held before the call

_SMALLEST_NORMAL = 2.0**-126
_GATE_IS_OPEN = 20.0  # from here on, the gates of mish and gelu_tanh are 1

# Each takes the value, then alpha and beta as far as it has defaults for them. They are finite
# unless their default is not; a function raises ValueError for any others that it cannot take.
ELTWISE: dict[str, Callable[..., Node]] = {}


def eltwise(function: Callable[..., Node]) -> Callable[..., Node]:
    ELTWISE[function.__name__.removeprefix("_")] = function
    return function


@eltwise
def _relu(x: Node, alpha: float = 0.0) -> Node:
    return ops.relu(x, alpha)


@eltwise
def _sigmoid(x: Node) -> Node:
    return ops.sigmoid(x)


@eltwise
def _tanh(x: Node) -> Node:
    return ops.tanh(x)


@eltwise
def _exp(x: Node) -> Node:
    return ops.exp(x)


@eltwise
def _log(x: Node) -> Node:
    return ops.log(x)


@eltwise
def _sqrt(x: Node) -> Node:
    return ops.sqrt(x)


@eltwise
def _square(x: Node) -> Node:
    return x * x


@eltwise
def _abs(x: Node) -> Node:
    return abs(x)


@eltwise
def _linear(x: Node, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return ops.multiply_add(x, alpha, beta)


@eltwise
def _clip(x: Node, alpha: float = -math.inf, beta: float = math.inf) -> Node:
    if alpha > beta:
        raise ValueError(f"clip needs alpha <= beta; got alpha={alpha}, beta={beta}")
    return ops.clip(x, alpha, beta)


@eltwise
def _gelu(x: Node) -> Node:
    return ops.gelu(x)


@eltwise
def _swish(x: Node, alpha: float = 1.0) -> Node:
    return ops.swish(x, alpha)


@eltwise
def _elu(x: Node, alpha: float = 1.0) -> Node:
    return ops.where(x > 0, x, ops.expm1(ops.clip(x, -math.inf, 0)) * alpha)


@eltwise
def _soft_relu(x: Node, alpha: float = 1.0) -> Node:
    """`log(1 + exp(alpha * x)) / alpha`, as its asymptote and a rest that cannot overflow."""
    if abs(alpha) < _SMALLEST_NORMAL:
        raise ValueError(f"soft_relu divides by alpha, which is too near zero; got {alpha}")
    asymptote = ops.maximum(x, 0) if alpha > 0 else ops.minimum(x, 0)
    return asymptote + ops.log1p(ops.exp(abs(x) * -abs(alpha))) / alpha


@eltwise
def _mish(x: Node) -> Node:
    """`x * tanh(log(1 + e))` with `e = exp(x)`, which is a rational function of e."""
    e = ops.exp(ops.clip(x, -math.inf, _GATE_IS_OPEN))
    numerator = ops.multiply_add(e, e, e + e)
    return _gated(x, numerator / (numerator + 2))


@eltwise
def _hardsigmoid(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    return ops.clip(ops.multiply_add(x, alpha, beta), 0, 1)


@eltwise
def _hardswish(x: Node, alpha: float = 1 / 6, beta: float = 0.5) -> Node:
    return _gated(x, _hardsigmoid(x, alpha, beta))


@eltwise
def _gelu_tanh(x: Node) -> Node:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 u)`, which keeps its precision in the negative tail."""
    bounded, slope = ops.clip(x, -_GATE_IS_OPEN, _GATE_IS_OPEN), math.sqrt(8 / math.pi)
    factor = ops.polynomial(bounded * bounded, (slope, slope * 0.044715))
    return _gated(x, ops.sigmoid(bounded * factor))


@eltwise
def _pow(x: Node, alpha: float = 1.0, beta: float = 1.0) -> Node:
    """As in NumPy and oneDNN, the commonest powers are single, correctly rounded operations."""
    simple = {-1: 1 / x, 0.5: ops.sqrt(x), 1: x, 2: x * x}
    return simple.get(beta, ops.power(x, beta)) * alpha


@eltwise
def _round(x: Node) -> Node:
    return ops.rint(x)


def _gated(x: Node, gate: Node) -> Node:
    """`x * gate`, which is zero where the gate is, even for an infinite x."""
    return ops.where(ops.equal(gate, 0), 0, x) * gate


def _one_if(condition: Node) -> Node:
    return ops.where(condition, 1, 0)


BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "min": ops.minimum,
    "max": ops.maximum,
    "ge": lambda x, y: _one_if(x >= y),
    "gt": lambda x, y: _one_if(x > y),
    "le": lambda x, y: _one_if(x <= y),
    "lt": lambda x, y: _one_if(x < y),
    "eq": lambda x, y: _one_if(ops.equal(x, y)),
    "ne": lambda x, y: _one_if(ops.not_equal(x, y)),
    "prelu": lambda x, slope: ops.where(x > 0, x, x * slope),
}


def accumulate(x: Node, scale: float) -> Node:
    return x + PREVIOUS if scale == 1 else ops.multiply_add(PREVIOUS, scale, x)


class PostOpGraph(NamedTuple):
    """A sequence of post-ops as one graph. It is false if the sequence is empty."""

    result: Node = VALUE
    operands: tuple[Node, ...] = ()  # the variable of each binary post-op
    accumulates: bool = False
    length: int = 0
    cost: int = 0
    highest_cost: int = 0  # of one operation

    def __bool__(self) -> bool:
        return self.length > 0

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What it reads from memory: the operands, and last the previous output."""
        return self.operands + (PREVIOUS,) * self.accumulates

    def apply(self, x: Vec, *inputs: Binding) -> Vec:
        """Emit the graph, given its `inputs` as float32. The register of `x` is left as it was."""
        from jitgen.expr.lower import lower

        bindings = dict(zip((VALUE, *self.inputs), (x, *inputs), strict=True))
        return lower(x.v, [self.result], bindings)[0]


NO_POST_OPS = PostOpGraph()


@lru_cache(maxsize=1024)
def compose(*graphs: Node) -> PostOpGraph:
    """Feed each graph's result to the next as its `VALUE`.

    Its other variables, but for `PREVIOUS`, become its own operands, in `variables` order.
    """
    result, operands, accumulates = VALUE, list[Node](), False
    for graph in graphs:
        read = variables([graph])
        own = [node for node in read if node not in (VALUE, PREVIOUS)]
        renamed = {node: variable(f"operand{n}") for n, node in enumerate(own, len(operands))}
        (result,) = substitute([graph], {VALUE: result, **renamed})
        operands += renamed.values()
        accumulates |= PREVIOUS in read
    costs = [0, *(ops.OPS[node.op].cost for node in ordered([result]) if node.op != VARIABLE)]
    return PostOpGraph(result, tuple(operands), accumulates, len(graphs), sum(costs), max(costs))

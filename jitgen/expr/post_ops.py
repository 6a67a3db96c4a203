"""Post-ops: the element-wise functions that a kernel applies to its float32 results.

Each is a small function that builds a graph. `alpha` and `beta` mean what they do in oneDNN.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from jitgen.expr import ops
from jitgen.expr.graph import VARIABLE, Node, ordered, substitute, variable, variables
from jitgen.expr.lower import Binding, lower
from jitgen.simd.vectors import Vec

VALUE = variable("x")
OPERAND = variable("operand")  # of one binary post-op
PREVIOUS = variable("previous")  # what the output held before the call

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


BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "min": ops.minimum,
    "max": ops.maximum,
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
        bindings = dict(zip((VALUE, *self.inputs), (x, *inputs), strict=True))
        return lower(x.v, [self.result], bindings)[0]


NO_POST_OPS = PostOpGraph()


@lru_cache(maxsize=1024)
def compose(*graphs: Node) -> PostOpGraph:
    """Feed each graph's result to the next as its `VALUE`, and give each its own `OPERAND`."""
    result, operands, accumulates = VALUE, list[Node](), False
    for graph in graphs:
        read, operand = variables([graph]), variable(f"operand{len(operands)}")
        (result,) = substitute([graph], {VALUE: result, OPERAND: operand})
        operands += [operand] * (OPERAND in read)
        accumulates |= PREVIOUS in read
    costs = [0, *(ops.OPS[node.op].cost for node in ordered([result]) if node.op != VARIABLE)]
    return PostOpGraph(result, tuple(operands), accumulates, len(graphs), sum(costs), max(costs))

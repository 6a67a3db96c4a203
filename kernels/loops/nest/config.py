"""What a loop nest is generated from, and what it is told at run time.

A nest is a graph whose variables are elements of arrays, each of which moves along some numbered
*axes*. A reduction is a node too, with loops of its own. Every node is computed in the outermost
loop in which all the axes that it depends on have a value.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from jitgen.asm.arguments import ArgumentType
from jitgen.dtypes import DType
from jitgen.expr.graph import VARIABLE, Node, ordered
from jitgen.expr.ops import OPS
from jitgen.kernels.loops.reduce.reducer import Reducer

REDUCE = "reduce"
# The steps of a running sum before it joins the compensated total. An axis of no more is *short*.
BLOCK_STEPS = 16

_REDUCTION_COST = 4


class Role(Enum):
    ARRAY = "its elements lie at its addresses"
    COUNTER = "its addresses are its elements"
    FLAG = "a word that a search sets when it succeeds, and that stops the others"
    LIMIT = "a counter that cuts short a reduction's loop"


class Loop(NamedTuple):
    axis: int
    vector: bool = False  # the lanes lie along it, so the loops inside it take one step at a time
    short: bool = False
    limited: bool = False  # by the reduction's last argument


class Operand(NamedTuple):
    variable: Node
    # If it is not the variable's, it is converted as `Vectors.load` and `store` do, or widened.
    stored: DType
    role: Role = Role.ARRAY
    contiguous: tuple[int, ...] = ()  # those of its axes that have lanes and no gaps


class Pack(NamedTuple):
    """Operands whose elements take turns, without a gap, along an axis that has lanes."""

    axis: int
    variables: tuple[Node, ...]


class NestConfig(NamedTuple):
    name: str
    loops: tuple[Loop, ...]  # around the stores, outermost first
    operands: tuple[Operand, ...]
    stores: tuple[tuple[Node, Node], ...]  # an operand's variable, and its value
    axes: int  # how many, with those of the reductions
    packs: tuple[Pack, ...] = ()
    # A target and a node: a reduction that computes the node stores it there, for `stores` to load.
    saved: tuple[tuple[Node, Node], ...] = ()


@cache
def arguments(axes: int, operands: tuple[tuple[int, ...], ...]) -> ArgumentType:
    """Each axis's length, each operand's address, and then its stride on each of its axes."""
    fields = [f"length_{axis}" for axis in range(axes)]
    fields += [f"address_{n}" for n in range(len(operands))]
    fields += [f"stride_{n}_{axis}" for n, moving in enumerate(operands) for axis in moving]
    declare: Any = NamedTuple
    declared: ArgumentType = declare("NestArguments", [(field, int) for field in fields])
    return declared


def element(name: str, dtype: DType, axes: Iterable[int]) -> Node:
    """The variable of an array that moves along these axes."""
    return Node(VARIABLE, dtype, (), (name, tuple(sorted(axes))))


def axes_of(variable: Node) -> tuple[int, ...]:
    axes: tuple[int, ...] = variable.attributes[1]
    return axes


def reduction(reducer: Reducer, loops: Sequence[Loop], args: Sequence[Node]) -> Node:
    """`args` are the words of one partial result, and then any limit and flag."""
    return Node(REDUCE, reducer.lanes, tuple(args), (reducer, tuple(loops)))


def reducer_of(node: Node) -> Reducer:
    reducer: Reducer = node.attributes[0]
    return reducer


def loops_of(node: Node) -> tuple[Loop, ...]:
    loops: tuple[Loop, ...] = node.attributes[1]
    return loops


def may_stop_early(node: Node) -> bool:
    """Whether a reduction may leave some of its terms uncomputed."""
    return reducer_of(node).name == "any"


def terms_of(node: Node) -> tuple[Node, ...]:
    return node.args[: reducer_of(node).words]


def totals_of(node: Node) -> list[Node]:
    """Each word of a reduction's result."""
    return [Node("result", node.dtype, (node,), (n,)) for n in range(reducer_of(node).words)]


def instructions(nodes: Iterable[Node]) -> int:
    """About how many these nodes take, without their arguments."""
    return sum(
        _REDUCTION_COST if node.op == REDUCE else OPS[node.op].cost
        for node in nodes
        if node.op != VARIABLE
    )


class Dependence(dict[Node, frozenset[int]]):
    """The axes along which each node varies."""

    def __missing__(self, root: Node) -> frozenset[int]:
        for node in ordered([root], self.__contains__):
            if node in self:
                continue
            axes = frozenset[int]().union(*[self[arg] for arg in node.args])
            if node.op == VARIABLE:
                axes = frozenset(axes_of(node))
            elif node.op == REDUCE:
                axes -= {loop.axis for loop in loops_of(node)}
            self[node] = axes
        return self[root]

    def along(self, axis: int, roots: Iterable[Node]) -> list[Node]:
        """The nodes that the roots need and that vary along an axis, each after its arguments."""
        nodes = ordered(roots, lambda node: axis not in self[node])
        return [node for node in nodes if axis in self[node]]

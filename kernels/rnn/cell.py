"""A recurrent cell: each state's next value as an expression graph, for one unit of any layer.

Matrix products are nodes of that graph. The kernels multiply on the GEMM tile, and lower the
element-wise rest.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Final

from jitgen.dtypes import F32
from jitgen.expr.graph import Node, ordered, substitute, variable
from jitgen.expr.ops import OPS
from jitgen.expr.printing import describe
from jitgen.expr.rewrite import fuse_multiply_adds

# The products that a step can have, in order, and the parameter that each reads (PyTorch's names).
PARAMETERS = {"input": "ih", "hidden": "hh", "candidate": "hh", "projection": "hr"}
STORED_FROM_COST = 4  # the backward pass computes only cheaper operations again

X = variable("x")
H = variable("h")  # the first state, which is also the output
ATTENTION = variable("attention")  # one value for all the units of a row and step


def state(index: int) -> Node:
    """A state before the step."""
    return variable(f"state[{index}]") if index else H


def diagonal(index: int) -> Node:
    """A learned vector with one weight for each unit, such as a peephole."""
    return variable(f"diagonal[{index}]")


def product(name: str, gate: int, operand: Node) -> Node:
    """A gate's rows of a weight matrix times all the units of `operand`, plus their bias."""
    return Node("product", F32, (operand,), (name, gate))


def wx(gate: int) -> Node:
    return product("input", gate, X)


def uh(gate: int) -> Node:
    return product("hidden", gate, H)


def is_product(node: Node) -> bool:
    return node.op == "product"


def gate_of(result: Node) -> int:
    return int(result.attributes[1])


class Cell:
    """`next_states[i]` replaces `state(i)`. Cells with the same name and graph are equal.

    A stream pickled by jitgen 0.1.0 makes a blank instance, by this module and name.
    """

    def __init__(
        self, name: str, gates: int, next_states: Iterable[Node], diagonals: int = 0
    ) -> None:
        self.name: Final = name
        self.gates: Final = gates
        self.diagonals: Final = diagonals
        self.next_states: Final = tuple(fuse_multiply_adds(next_states))
        self.nodes: Final = ordered(self.next_states)
        self.has_attention: Final = ATTENTION in self.nodes
        self.cost: Final = sum(OPS[node.op].cost for node in self.nodes if node.op in OPS)
        self._repr = f"Cell{name, gates, self.next_states, diagonals}"

    def __repr__(self) -> str:
        return self._repr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._repr == other._repr

    def __hash__(self) -> int:
        return hash(self._repr)

    def __str__(self) -> str:
        """The equations, one a line."""
        names = {"input": "wx", "hidden": "uh"}
        short = {
            result: variable(f"{names[name]}[{gate_of(result)}]")
            for name in names
            for result in self.products.get(name, ())
        }
        roots = enumerate(substitute(self.next_states, short))
        return describe({f"next {state(index).attributes[0]}": root for index, root in roots})

    @cached_property
    def products(self) -> dict[str, list[Node]]:
        """The results that the cell reads of each product, by gate. The rest are not computed."""
        results = sorted(filter(is_product, self.nodes), key=gate_of)
        found = {name: [r for r in results if r.attributes[0] == name] for name in PARAMETERS}
        return {name: results for name, results in found.items() if results}

    @cached_property
    def operands(self) -> dict[str, Node]:
        return {name: results[0].args[0] for name, results in self.products.items()}

    @cached_property
    def skips_products(self) -> bool:
        """Whether some gate leaves its rows of `weight_ih` or `weight_hh` unread."""
        read = sum(len(self.products[name]) for name in self.products if name != "projection")
        return read < 2 * self.gates

"""A cell's graph, cut at its matrix products into the element-wise phases of both passes.

Going forward, a phase follows each product that reads the states. Going backward, the same phases
run in reverse, each before its transposed product. A cell that has no such product has one phase.
No values pass between phases but the products' operands and results: what two of them share, each
computes.
"""

from functools import lru_cache
from typing import NamedTuple

from jitgen.expr.checkpoints import checkpoints
from jitgen.expr.gradient import gradients
from jitgen.expr.graph import VARIABLE, Node, constant, ordered, variable
from jitgen.expr.ops import LONG_CHAIN, OPS
from jitgen.expr.rewrite import fuse_multiply_adds
from jitgen.kernels.rnn.cell import ATTENTION, STORED_FROM_COST, Cell, diagonal, is_product, state

DY = variable("dy")


def gradient_of(node: Node) -> Node:
    """What the backward pass has summed so far for a state, a diagonal or a product's operand."""
    return variable(f"gradient of {node!r}")


class ForwardPhase(NamedTuple):
    product: str | None
    operands: dict[str, Node]  # of the next product
    states: dict[int, Node]

    @property
    def roots(self) -> list[Node]:
        return [*self.operands.values(), *self.states.values()]

    @property
    def nodes(self) -> list[Node]:
        return ordered(self.roots, is_product)

    @property
    def long_chains(self) -> int:
        return sum(node.op in OPS and OPS[node.op].cost >= LONG_CHAIN for node in self.nodes)


class BackwardPhase(NamedTuple):
    product: str | None
    deltas: dict[Node, Node]  # the gradient of each product result that this phase can find
    sums: dict[Node, Node]  # the new `gradient_of` some states and diagonals
    d_attention: Node | None  # still to be summed over the units


class Derivative(NamedTuple):
    phases: list[BackwardPhase]  # in the order that they run
    deltas: dict[str, list[Node]]  # of each product's results
    recorded: list[Node]  # what the forward pass stores, beside the operands and the attention
    h_is_direct: bool  # whether the previous h matters other than through the hidden product


def _phase_products(cell: Cell) -> list[str | None]:
    return [name for name in cell.products if name != "input"] or [None]


def forward_phases(cell: Cell) -> list[ForwardPhase]:
    """States change last, as every phase reads the old ones. A projection gives only h."""
    names = _phase_products(cell)
    phases = [ForwardPhase(name, {}, {}) for name in names]
    for phase, following in zip(phases, filter(None, names[1:])):
        phase.operands[following] = cell.operands[following]
    for index, node in enumerate(cell.next_states):
        phases[-2 if index and names[-1] == "projection" else -1].states[index] = node
    return phases


@lru_cache(maxsize=256)
def derivative(cell: Cell) -> Derivative:
    names = _phase_products(cell)[::-1]
    inner_operands = [cell.operands[name] for name in filter(None, names[:-1])]
    found = _gradients(cell, inner_operands)
    phases = [BackwardPhase(name, {}, {}, None) for name in names]

    def earliest(gradient: Node) -> int:
        """The phase after the last transposed product that the gradient waits for."""
        needs = set(ordered([gradient]))
        waits = [i + 1 for i, operand in enumerate(inner_operands) if gradient_of(operand) in needs]
        return max(waits, default=0)

    for node, gradient in found.items():
        if is_product(node):
            phases[earliest(gradient)].deltas[node] = gradient
        elif node == ATTENTION:
            index = earliest(gradient)
            phases[index] = phases[index]._replace(d_attention=gradient)
        else:
            phases[-1].sums[node] = gradient
    deltas = {name: [found[result] for result in cell.products[name]] for name in cell.products}
    return Derivative(phases, deltas, _recorded(cell, [*found.values()]), state(0) in found)


def _gradients(cell: Cell, inner_operands: list[Node]) -> dict[Node, Node]:
    """Of the products' results, the states, the diagonals and the attention."""
    states = [state(index) for index in range(len(cell.next_states))]
    diagonals = [diagonal(index) for index in range(cell.diagonals)]
    incoming = [DY + gradient_of(states[0]), *map(gradient_of, states[1:])]
    seeds = [*zip(cell.next_states, incoming)]
    seeds += [(node, gradient_of(node)) for node in inner_operands + diagonals]
    inputs = [*filter(is_product, cell.nodes), *states, *diagonals]
    inputs += [ATTENTION] * cell.has_attention
    # Where nothing else reaches h, the hidden product replaces its gradient instead of adding.
    replaced = cell.operands.get("hidden")
    found = {
        node: constant(0) if gradient is None else gradient
        for node, gradient in zip(inputs, gradients(seeds, inputs))
        if gradient is not None or node != replaced
    }
    return dict(zip(found, fuse_multiply_adds(found.values(), set(cell.nodes).__contains__)))


def _recorded(cell: Cell, roots: list[Node]) -> list[Node]:
    forward = set(cell.nodes)
    needed = [node for node in ordered(roots, forward.__contains__) if node in forward]
    available = {*cell.operands.values(), *map(diagonal, range(cell.diagonals)), ATTENTION}

    def recomputable(node: Node) -> bool:
        is_input = node.op == VARIABLE or is_product(node)
        return not is_input and OPS[node.op].cost < STORED_FROM_COST

    return sorted(checkpoints(needed, available, recomputable), key=cell.nodes.index)

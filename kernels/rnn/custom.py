"""A user's equations, made into a cell that is as stable and as fast as the built-in ones."""

from collections.abc import Sequence

from jitgen.expr import ops
from jitgen.expr.graph import VARIABLE, Node, constant, ordered, variable
from jitgen.expr.rewrite import rebuild, stabilize_sigmoids
from jitgen.kernels.rnn.cell import STORED_FROM_COST, Cell, uh, wx

_GATE_FUNCTIONS = {"sigmoid": ops.gate_sigmoid, "tanh": ops.gate_tanh}


def product_variables(name: str, gates: int) -> list[Node]:
    """What stands for "wx" or "uh" in a user's equations."""
    return [variable(f"{name}[{gate}]") for gate in range(gates)]


def custom_cell(
    name: str, gates: int, next_states: Sequence[Node], diagonals: int, clip: float | None = None
) -> Cell:
    products = dict(zip(product_variables("wx", gates), map(wx, range(gates))))
    products |= zip(product_variables("uh", gates), map(uh, range(gates)))
    roots = stabilize_sigmoids(next_states)
    if clip is not None:
        roots = _clip_activations(roots, set(products), clip)
    roots = _with_gate_functions(roots)
    return Cell(name, gates, rebuild(roots, lambda node: products.get(node, node)), diagonals)


def _clip_activations(roots: list[Node], products: set[Node], bound: float) -> list[Node]:
    """Bound each pre-activation: what a product reaches with no activation on the way."""
    reached = set(products)

    def clipped(node: Node) -> Node:
        if reached.isdisjoint(node.args):
            return node
        if node.op in _GATE_FUNCTIONS or (node.op == "maximum" and constant(0) in node.args):
            return node.with_args(
                ops.clip(arg, -bound, bound) if arg in reached else arg for arg in node.args
            )
        reached.add(node)
        return node

    if (result := rebuild(roots, clipped)) == roots:
        raise ValueError(
            "clip bounds what goes into a sigmoid, a tanh or np.maximum(z, 0), and no gate of this "
            "cell has one; call np.clip in the cell"
        )
    return result


def _with_gate_functions(roots: list[Node]) -> list[Node]:
    """A gate's sigmoid has only a small absolute error, which a logarithm or quotient magnifies."""
    functions = dict(_GATE_FUNCTIONS)
    used = {node.op for node in ordered(roots)} - {VARIABLE, *functions}
    if any(ops.OPS[op].cost >= STORED_FROM_COST for op in used):
        del functions["sigmoid"]
    return rebuild(roots, lambda n: functions[n.op](*n.args) if n.op in functions else n)

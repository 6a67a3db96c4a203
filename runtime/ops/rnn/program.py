"""A cell's graph in plain values, for an adapter that evaluates it with another library."""

from functools import lru_cache
from typing import Any

from jitgen.dtypes import BOOL
from jitgen.kernels.rnn.cell import Cell, is_product

# A node: its operation, whether it is a truth value, its arguments' positions and its attributes.
# An operation is "variable", a row of `expr.ops`, or such as "input product", with its gate.
Instruction = tuple[str, bool, tuple[int, ...], tuple[Any, ...]]
# The nodes in order, and the positions of the next states.
Program = tuple[tuple[Instruction, ...], tuple[int, ...]]


@lru_cache(maxsize=256)
def as_program(cell: Cell) -> Program:
    positions = {node: position for position, node in enumerate(cell.nodes)}
    instructions = [
        (
            f"{node.attributes[0]} product" if is_product(node) else node.op,
            node.dtype == BOOL,
            tuple(positions[arg] for arg in node.args),
            node.attributes[1:] if is_product(node) else node.attributes,
        )
        for node in cell.nodes
    ]
    return tuple(instructions), tuple(positions[root] for root in cell.next_states)

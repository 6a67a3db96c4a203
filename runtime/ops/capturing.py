"""Tracing an element-wise function that also uses arrays of its own, as Snake does its alphas."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgen.expr.graph import Node, variable, variables
from jitgen.expr.tracing import Element, result_node
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import real_array


class _Capturing(Element):
    def __init__(self, node: Node, arrays: dict[Node, Array]) -> None:
        super().__init__(node)
        self._arrays = arrays

    def operate(self, name: str, operands: tuple[Any, ...]) -> Element:
        result = super().operate(name, tuple(map(self._captured, operands)))
        return _Capturing(result.node, self._arrays)

    def _captured(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size == 1:
            return value
        array = real_array("an array that a traced function uses", value).astype(np.float32)
        node = variable(f"captured{len(self._arrays)}")
        self._arrays[node] = array
        return Element(node)


def trace_with_arrays(function: Callable[[Any], Any], x: Node) -> tuple[Node, list[Array]]:
    """The function's graph, and a float32 copy of the array behind each of its other variables."""
    arrays: dict[Node, Array] = {}
    graph = result_node(function(_Capturing(x, arrays)))
    return graph, [arrays[node] for node in variables([graph]) if node != x]

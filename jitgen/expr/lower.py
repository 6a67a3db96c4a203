"""The one lowering: a graph to vector code, for any ISA level, lane type and tail."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jitgen.dtypes import BOOL
from jitgen.expr import elements
from jitgen.expr.elements import Elements
from jitgen.expr.graph import CONSTANT, VARIABLE, Node, constant, ordered
from jitgen.expr.ops import LONG_CHAIN, OPS
from jitgen.simd.casts import cast_mask
from jitgen.simd.vectors import Mask, Vec, Vectors

# A value, or a function that emits its load when it is first needed.
Binding = Elements | Callable[[], Elements]


_LOGICAL = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_ON_BITS = _LOGICAL | {"bits", "shift_bits_left", "shift_bits_right", "opaque"}
# These give one of their operands, or its magnitude, so a half type's result needs no rounding.
_EXACT = {"absolute", "copysign", "maximum", "minimum", "negative", "where"}


class Lowering:
    """Emits the nodes of a graph for one vector of elements, each at most once.

    Any node may be bound, which cuts off the graph below it. Bound registers are left as they are.
    A node in `stores` is handed to its function as soon as it is emitted, to free its register.
    `elements` says what `v` and the values are where a graph mixes types.
    """

    def __init__(
        self,
        v: Vectors,
        bindings: Mapping[Node, Binding],
        stores: Mapping[Node, Callable[[Vec], None]] | None = None,
    ) -> None:
        self._v, self._bindings, self._stores = v, bindings, stores or {}
        self._emitted: dict[Node, Any] = {}

    def value(self, node: Node) -> Any:
        """The node's `Vec`, or its `Mask` if it is a truth value."""
        asm = self._v.asm
        outer = asm.origin
        for needed in self._missing([node]):
            asm.origin = needed.origin or outer
            self._emitted[needed] = self._emit(needed)
            asm.origin = outer
            if needed in self._stores:
                self._stores[needed](self._emitted[needed])
        return self._emitted[node]

    def overlap(self, roots: Iterable[Node]) -> None:
        """Emit the long chains that the roots need, interleaving those that are independent.

        This hides their latency where there is only one vector to work on.
        """
        for chains in self._independent_chains(roots):
            needs = Counter(node for chain in chains for node in self._missing([chain]))
            for shared in (node for node, count in needs.items() if count > 1):
                self.value(shared)
            for chain in self._v.asm.interleaved(chains):
                self.value(chain)

    def _missing(self, roots: Iterable[Node]) -> list[Node]:
        nodes = ordered(roots, lambda node: node in self._emitted or node in self._bindings)
        return [node for node in nodes if node not in self._emitted]

    def _independent_chains(self, roots: Iterable[Node]) -> list[list[Node]]:
        """Costly nodes in rounds, each as late as it can be, so that few values wait."""
        later: Counter[Node] = Counter()  # the most costly nodes on a path to a root
        rounds: dict[int, list[Node]] = {}
        for node in reversed(self._missing(roots)):
            if node in self._bindings or node.op == VARIABLE:
                continue
            if is_costly := OPS[node.op].cost >= LONG_CHAIN:
                rounds.setdefault(later[node], []).insert(0, node)
            for arg in node.args:
                later[arg] = max(later[arg], later[node] + is_costly)
        return [rounds[height] for height in sorted(rounds, reverse=True)]

    def _emit(self, node: Node) -> Any:
        if node in self._bindings:
            bound = self._bindings[node]
            return bound() if callable(bound) else bound
        if node.op == VARIABLE:
            raise ValueError(f"the variable {node.attributes[0]} has no value")
        args = [self._emitted[arg] for arg in node.args]
        op, operand = OPS[node.op], (node.args or [node])[-1].dtype
        if operand.kind not in op.kinds or (operand.is_half and node.op in _ON_BITS):
            raise TypeError(f"{node.op} does not take {operand}")
        if node.op == "astype":
            return op.emit(self._v, *args, node.dtype)
        if node.op == "view":
            return op.emit(self._v, *args, operand, node.dtype)
        if operand == BOOL and args:
            return self._emit_on_truth_values(node, args)
        v = self._v.holding(elements.lane_type(operand))
        if node.op == CONSTANT:
            value = op.emit(v, operand.nearest(*node.attributes))
            return value != 0 if operand == BOOL else value
        if node.op == "where":
            args[0] = cast_mask(args[0], v)
            if not v.isa.avx512 and node.args[2] == constant(0, node.dtype):
                return Vec(v, args[0].operand) & args[1]  # which is cheaper than a blend
        result = op.emit(v, *args, *node.attributes)
        return result if node.op in _EXACT else elements.rounded(result, node.dtype)

    def _emit_on_truth_values(self, node: Node, masks: list[Mask]) -> Any:
        """Whatever is not logic sees ones and zeros, so that adding is "or", as in NumPy."""
        emit = OPS[node.op].emit
        if node.op in _LOGICAL:
            return emit(masks[0].v, *(cast_mask(mask, masks[0].v) for mask in masks))
        v = masks[0].v.integers()
        numbers: list[Elements] = [elements.as_numbers(mask, v) for mask in masks]
        if node.op == "where":
            numbers[0] = masks[0]
        result = emit(v, *numbers)
        return result if isinstance(result, Mask) else result != 0


def lower(v: Vectors, roots: Sequence[Node], bindings: Mapping[Node, Binding]) -> list[Vec]:
    """Emit the roots for one vector of elements."""
    return [*map(Lowering(v, bindings).value, roots)]

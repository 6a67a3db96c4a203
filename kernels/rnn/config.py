"""A cell with one layer's sizes: its matrices, and the layout of what training stores."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from jitgen.dtypes import F32, S16, DType
from jitgen.expr.graph import Node
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import Format, format_for, int16_pays
from jitgen.kernels.gemm.matrix import Matrix, round_up, row_stride
from jitgen.kernels.rnn.cell import PARAMETERS, Cell, H, gate_of
from jitgen.kernels.rnn.phases import ForwardPhase, derivative, forward_phases

_FIELD_ALIGNMENT = 16  # elements; worth it only for a field of whole vectors


class Product(NamedTuple):
    """Some rows of a weight parameter, times one operand."""

    name: str  # a key of `PARAMETERS`
    parameter: str
    runs: tuple[slice, ...]  # of the parameter's rows; several if a gate between is left out
    columns: int
    depth: int


class Fields(NamedTuple):
    """The parts of one row of a workspace."""

    offsets: Mapping[str, int]  # in elements
    stride: int  # in bytes


class CellConfig(NamedTuple):
    graph: Cell
    inputs: int
    units: int
    projection: int = 0  # the width of h, if the graph projects it
    weights: DType = F32
    precision: str = "highest"  # "high" lets float32 products be scaled to int16

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def gates(self) -> int:
        return self.graph.gates

    @property
    def states(self) -> int:
        return len(self.graph.next_states)

    @property
    def attention(self) -> bool:
        return self.graph.has_attention

    @property
    def outputs(self) -> int:
        return self.projection or self.units

    @property
    def state_widths(self) -> tuple[int, ...]:
        """Of the kernels' arrays: `h`, and `c`, whose rows hold any other states side by side."""
        others = (self.states - 1) * self.units
        return (self.outputs, others) if others else (self.outputs,)

    def result_width(self, product: str | None) -> int:
        """Of each gate of a product, and so of the phase that follows it."""
        return self.projection if product == "projection" else self.units

    @property
    @lru_cache(maxsize=256)  # noqa: B019
    def products(self) -> tuple[Product, ...]:
        """The input's product, and then those of a step in order."""
        depths = {"input": self.inputs, "hidden": self.outputs}
        products = []
        for name, results in self.graph.products.items():
            width, depth = self.result_width(name), depths.get(name, self.units)
            runs = _runs([*map(gate_of, results)], width)
            products.append(Product(name, PARAMETERS[name], runs, len(results) * width, depth))
        return tuple(products)

    @property
    def step_macs(self) -> int:
        """The multiply-adds of one row and step."""
        return sum(product.columns * product.depth for product in self.products)

    def matrix(self, product: Product, isa: Isa) -> Matrix:
        return self._matrix(product.depth, product.columns, isa)

    def transposed_matrix(self, product: Product, isa: Isa) -> Matrix:
        return self._matrix(product.columns, product.depth, isa)

    def _matrix(self, depth: int, columns: int, isa: Isa) -> Matrix:
        scaled = self._may_scale and int16_pays(depth, columns, isa)
        return Matrix(format_for(S16 if scaled else self.weights, isa), depth, columns)

    def gradient_format(self, product: Product, isa: Isa) -> Format:
        pays = int16_pays(product.depth, product.columns, isa, weights_are_packed=False)
        return format_for(S16 if self._may_scale and pays else F32, isa)

    @property
    def _may_scale(self) -> bool:
        return self.precision == "high" and self.weights == F32

    @lru_cache(maxsize=256)  # noqa: B019
    def record(self) -> Fields:
        """What the forward pass stores of one row and step, in float32."""
        sizes = {product.name: product.depth for product in self.products}  # the operands
        sizes["attention"] = int(self.attention)
        sizes["values"] = len(derivative(self.graph).recorded) * self.units
        return Fields(*_lay_out(sizes, 4))

    def recorded_in(self, phase: ForwardPhase) -> dict[Node, int]:
        """The values that a phase stores in the record, and their offsets."""
        offsets = self.record().offsets
        places = {node: offsets[name] for name, node in phase.operands.items()}
        if 0 in phase.states and "hidden" in offsets:
            places[H] = offsets["hidden"]
        earlier = takewhile(phase.__ne__, forward_phases(self.graph))
        own = set(phase.nodes).difference(*(each.nodes for each in earlier))
        for index, node in enumerate(derivative(self.graph).recorded):
            if node in own:
                places[node] = offsets["values"] + index * self.units
        return places

    def deltas(self, isa: Isa) -> Fields:
        """The gradients of each product's results, for one row and step.

        They are stored as left operands, with a zero to fill the last group. Gates that just add
        two products give both the same deltas, and then the input's serve for the other's too.
        """
        format, deltas = format_for(self.weights, isa), derivative(self.graph).deltas
        sizes, shared = {}, {}
        for name, _, _, columns, _ in self.products:
            own, inputs = deltas[name], deltas["input"]
            starts = [
                start
                for start in range(len(inputs))
                if inputs[start : start + len(own)] == own
                and (start + len(own) == len(inputs) or columns % format.group == 0)
            ]
            if starts and name != "input":
                shared[name] = starts[0] * self.units
            else:
                sizes[name] = round_up(columns, format.group)
        offsets, stride = _lay_out(sizes, format.left.size)
        return Fields(offsets | {name: offsets["input"] + shared[name] for name in shared}, stride)


def _runs(gates: list[int], width: int) -> tuple[slice, ...]:
    starts = [gate for gate in gates if gate - 1 not in gates]
    stops = [gate + 1 for gate in gates if gate + 1 not in gates]
    return tuple(slice(start * width, stop * width) for start, stop in zip(starts, stops))


def _lay_out(sizes: dict[str, int], element_size: int) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end = round_up(end, _FIELD_ALIGNMENT if size % _FIELD_ALIGNMENT == 0 else 4)
        end += size
    return offsets, row_stride(end * element_size)

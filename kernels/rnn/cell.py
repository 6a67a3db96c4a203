"""A recurrent cell's shape: its matrix products, and what training keeps of each step."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from jitgen.dtypes import F32, DType
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import Matrix, round_up, row_stride
from jitgen.kernels.gemm.weight_gradient import sums_matrix

# For the layouts that every training call asks for. Their callers must not change them.
remembered = lru_cache(maxsize=256)

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_FIELD_ALIGNMENT = 16  # elements; worth it only for a field of whole vectors


class Product(NamedTuple):
    """Some rows of a weight parameter, times one operand."""

    name: str  # "input", "hidden", "candidate" or "projection"
    parameter: str  # "ih", "hh" or "hr", as in PyTorch's names
    first: int
    columns: int
    depth: int

    def gradient_sums(self, isa: Isa) -> Matrix:
        return sums_matrix(self.depth, self.columns, isa)


class Fields(NamedTuple):
    """The parts of one row of a workspace."""

    offsets: Mapping[str, int]  # in elements
    stride: int  # in bytes


class Cell(NamedTuple):
    """Gates are in PyTorch's order: r, u, o for a GRU, and i, f, g, o for an LSTM."""

    kind: str  # "rnn", "gru" or "lstm"
    inputs: int
    units: int
    projection: int = 0
    peephole: bool = False
    linear_before_reset: bool = True
    attention: str | None = None  # the convention: "onednn" or "dien"
    nonlinearity: str = "tanh"
    negative_slope: float = 0.0
    clip: float | None = None
    weights: DType = F32

    @property
    def name(self) -> str:
        return "augru" if self.attention else self.kind

    @property
    def gates(self) -> int:
        return _GATES[self.kind]

    @property
    def outputs(self) -> int:
        return self.projection or self.units

    @property
    def resets_first(self) -> bool:
        """Whether this is the GRU that multiplies `r * h` by a matrix."""
        return self.kind == "gru" and not self.linear_before_reset

    @property
    @remembered
    def products(self) -> tuple[Product, ...]:
        """The input's product, and then those of a step in order."""
        columns, units = self.gates * self.units, self.units
        from_input = Product("input", "ih", 0, columns, self.inputs)
        if self.resets_first:
            candidate = Product("candidate", "hh", 2 * units, units, units)
            return from_input, Product("hidden", "hh", 0, 2 * units, units), candidate
        from_state = Product("hidden", "hh", 0, columns, self.outputs)
        if self.projection:
            return from_input, from_state, Product("projection", "hr", 0, self.projection, units)
        return from_input, from_state

    @property
    def step_macs(self) -> int:
        """The multiply-adds of one row and step."""
        return sum(product.columns * product.depth for product in self.products)

    def matrix(self, product: Product, isa: Isa) -> Matrix:
        return Matrix(format_for(self.weights, isa), product.depth, product.columns)

    def transposed_matrix(self, product: Product, isa: Isa) -> Matrix:
        return Matrix(format_for(self.weights, isa), product.columns, product.depth)

    @property
    def keeps_preactivations(self) -> bool:
        """Whether a gate's value alone does not give its slope."""
        return self.clip is not None or (self.kind == "rnn" and self.nonlinearity == "relu")

    @remembered
    def record(self) -> Fields:
        """What the forward pass keeps of one row and step, in float32."""
        gates, units = self.gates * self.units, self.units
        sizes = {product.name: product.depth for product in self.products}  # the operands
        sizes |= {"attention": int(bool(self.attention)), "gates": gates}
        sizes["preactivations"] = gates * self.keeps_preactivations
        if self.kind == "lstm":
            sizes |= {"c_prev": units, "tanh_c": units}
        if self.kind == "gru":
            sizes["grid"] = units * self.linear_before_reset
        return Fields(*_lay_out(sizes, 4))

    def deltas(self, isa: Isa) -> Fields:
        """The gradients of each product's results, for one row and step.

        They are stored as left operands, and each is followed by a zero to fill its last group.
        """
        format = format_for(self.weights, isa)
        own = {"input", "projection"}
        if self.kind == "gru" and self.linear_before_reset:
            own.add("hidden")
        sizes = {p.name: round_up(p.columns, format.group) for p in self.products if p.name in own}
        offsets, stride = _lay_out(sizes, format.left.size)
        shared = {p.name: offsets["input"] + p.first for p in self.products if p.name not in own}
        return Fields(offsets | shared, stride)


def _lay_out(sizes: dict[str, int], element_size: int) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end = round_up(end, _FIELD_ALIGNMENT if size % _FIELD_ALIGNMENT == 0 else 4)
        end += size
    return offsets, row_stride(end * element_size)

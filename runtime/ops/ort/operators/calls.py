"""A node of a region, and its inputs in the forms that an operator may ask for."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.fusion.tensors import element_type
from jitgen.runtime.ops.ort.tensors import running
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.program import Program
from jitgen.runtime.ops.region.values import Value
from jitgen.runtime.ops.rnn.weights import Weights

MOST_SIZES = 64  # in a tensor of integers

Sizes = Array  # of objects, which are integers or a launch's symbols
ReadInput = Callable[[int], Any]  # a node's input by its position: an array, or None


class RegionNode(NamedTuple):
    name: str
    op_type: str
    attributes: Mapping[str, Any]
    inputs: Sequence[str]  # "" for one that is left out
    outputs: Sequence[str]
    on_sizes: bool  # whether it computes with lengths, and so while the run is planned
    is_amplified: bool = False  # whether later nodes make much of its rounding errors
    layers: Callable[[ReadInput], Sequence[Weights]] | None = None  # of a recurrent node


class Input:
    """Of the region."""

    def __init__(self, position: int) -> None:
        self._position = position

    def read(self) -> Array:
        """Valid until the node returns."""
        return running.get().input(self._position)  # type: ignore[no-any-return]

    def page_out(self) -> None:
        running.get().page_out(self._position)


class Constant(Input):
    """It is the same in every run, so only a run in Python looks at it."""

    @cached_property
    def copy(self) -> Array:
        return self.read().copy()


class Variable(Input):
    def __init__(self, position: int, view: View) -> None:
        super().__init__(position)
        self.view = view

    @cached_property
    def tensor(self) -> Value:
        start, shape, _, dtype, _ = self.view
        return values.dense(shape, element_type(dtype), values.c_order(len(shape)), start)


Operand = Value | Sizes | Constant | Variable


class Call:
    def __init__(
        self,
        program: Program,
        node: RegionNode,
        operands: Sequence[Operand | None],
        opset: int,
        precision: str,
        memo: dict[Hashable, Any],
    ) -> None:
        """`memo` is the region's, and lasts from run to run."""
        self.program, self.node, self.opset, self.precision = program, node, opset, precision
        self._operands, self._memo = operands, memo

    def __len__(self) -> int:
        return len(self._operands)

    def has(self, index: int) -> bool:
        return index < len(self) and self._operands[index] is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def tensor(self, index: int = 0) -> Value:
        operand = self._operands[index]
        if isinstance(operand, Constant):
            return self.constant(operand.copy)
        if isinstance(operand, Variable):
            return operand.tensor
        assert isinstance(operand, Value)
        return operand

    def tensors(self) -> list[Value]:
        return [self.tensor(index) for index in range(len(self))]

    def constant(self, array: Array) -> Value:
        """Of a C-contiguous array. A single number becomes part of the code."""
        dtype = element_type(array.dtype)
        if array.size == 1:
            return values.number(array.item(), dtype, array.shape)
        start = address(self.program.steps.keep(array))
        return values.dense(array.shape, dtype, values.c_order(array.ndim), start)

    def sizes(self, index: int = 0) -> Sizes:
        operand = self._operands[index]
        if isinstance(operand, Constant):
            return operand.copy.astype(object)
        if isinstance(operand, Variable):
            return _read_sizes(self.program.steps, operand.view)
        assert isinstance(operand, np.ndarray)
        return operand

    def integers(self, index: int, attribute: str = "") -> list[int] | None:
        """An input, which older opsets have as this attribute."""
        return list(self.sizes(index).flat) if self.has(index) else self.attribute(attribute)

    def constants(self, index: int) -> list[Any]:
        return list(self.parameter(index).read().flat)

    def parameter(self, index: int) -> Input:
        """An input from outside the region, for Python to read."""
        operand = self._operands[index]
        assert isinstance(operand, Input)
        return operand

    def memo(self, *indices: int) -> dict[Hashable, Any]:
        """Where to keep what follows from these parameters. If they vary, no run is replayed."""
        parameters = tuple(map(self.parameter, indices))
        if all(isinstance(each, Constant) for each in parameters):
            return self._memo.setdefault(parameters, {})  # type: ignore[no-any-return]
        return self.program.steps.before(dict).value  # type: ignore[no-any-return]


def as_sizes(items: Sequence[int], shape: Sequence[int] = (-1,)) -> Sizes:
    return np.fromiter(items, object, len(items)).reshape(shape)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of bounds for {rank} axes")
    return int(axis) % rank


def _read_sizes(steps: Steps, view: View) -> Sizes:
    shape = tuple(map(int, view.shape))
    if (count := int(view.size)) > MOST_SIZES:
        raise ValueError(f"a region reads at most {MOST_SIZES} integers; got shape {shape}")
    words = [steps.word(view._replace(address=view.address + 8 * n)) for n in range(count)]
    return as_sizes(words, shape)

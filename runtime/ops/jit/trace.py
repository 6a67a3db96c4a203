"""One run of a user's function: NumPy's rules for dtypes, from operands to tensors."""

import struct
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jitgen.dtypes import BOOL, F32, F64, S64, U64, DType
from jitgen.expr.graph import Node, constant, ordered
from jitgen.expr.numpy_functions import LOGICAL, ON_FLOATS, ON_INTEGERS, SIMPLE_POWERS, known_value
from jitgen.expr.tracing import TraceError
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.steps import Steps, View, view_of
from jitgen.runtime.ops.checks import as_float, real_array
from jitgen.runtime.ops.fusion import reductions
from jitgen.runtime.ops.fusion.tensors import Graph, Tensor, element_type, mapped
from jitgen.runtime.ops.jit.numbers import COMPARISONS, Scalar

NumpyType = np.dtype[Any]
# Python's numbers are weak: they take the dtype of the arrays beside them.
Operand = Tensor | Scalar | int | float

UNSUPPORTED = "docs/jit.md lists the operations that can; do this one outside the function"
MATRIX_PRODUCT = "use np.dot for one with a vector, and do any other outside the function"

_WRITTEN_NUMBERS = frozenset(n / 2 for n in range(-8, 9))


class Trace:
    def __init__(self, steps: Steps, name: str, *, numbers_vary: bool) -> None:
        self.steps, self.graph = steps, Graph(steps, name)
        # Once the function has seen a scalar's value, any number may have been made from it.
        self.numbers_vary = numbers_vary
        self.views: list[View] = []  # of every array that it reads
        self.faults: list[tuple[Tensor, str]] = []  # a truth value, and its ValueError
        self._orders: dict[Node, list[int]] = {}
        self._scalars: dict[object, Tensor] = {}

    def ask_for_order(self, tensor: Tensor, order: str | None) -> None:
        """It matters only if the tensor, or an element-wise function of it, becomes a result."""
        axes = list(range(len(tensor.shape)))
        if order not in ("A", "C", "F", "K", None):
            raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K'; got {order!r}")
        if order in ("C", "F") and len(axes) > 1:
            self._orders[tensor.node] = axes if order == "F" else axes[::-1]

    def order_of(self, tensor: Tensor) -> list[int] | None:
        """The axes from the innermost, if the function has asked."""
        nodes = reversed(ordered([tensor.node])) if self._orders else ()
        orders = (self._orders[node] for node in nodes if node in self._orders)
        return next((order for order in orders if len(order) == len(tensor.shape)), None)

    def load(self, view: View, label: str) -> Tensor:
        if not view.dtype.isnative:
            view = self.steps.converted(view, view.dtype.newbyteorder("="))
        supported(view.dtype, label)
        self.views.append(view)
        return self.graph.load(view, label)

    def constant_array(self, value: Any) -> Tensor:
        """An array that the function has made or found by itself."""
        array: Array = real_array("an operand", value)
        if array.ndim == 0 and not self.numbers_vary:
            return Tensor(constant(array.item(), supported(array.dtype, "an operand")), ())
        # It is read only after the function has returned, which may change it meanwhile.
        array = array.copy("K") if array.flags.writeable else array
        return self.load(view_of(self.steps.keep(array)), "constant")

    def tensor(self, operand: Operand, dtype: DType) -> Tensor:
        if isinstance(operand, Tensor):
            known = known_value(operand.node)
            if known is not None and dtype.is_float:
                return Tensor(constant(dtype.nearest(known), dtype), operand.shape)
            return operand.astype(dtype)
        value = operand.given if isinstance(operand, Scalar) else operand
        if not isinstance(value, View | float):
            if dtype.kind in "iu" and not fits(value, dtype):
                raise OverflowError(f"Python integer {value} out of bounds for {dtype.numpy_name}")
            if not fits(value, S64):
                number = as_float(int(value)) if dtype.is_float else int(value)
                return Tensor(constant(dtype.nearest(number), dtype), ())
        if isinstance(operand, Scalar) or (self.numbers_vary and operand not in _WRITTEN_NUMBERS):
            return self._at_run_time(operand, value).astype(dtype)
        if dtype == BOOL:
            return Tensor(constant(bool(operand), BOOL), ())
        if isinstance(operand, float) and not dtype.is_float:
            return Tensor(constant(operand, F64), ()).astype(dtype)
        return Tensor(constant(dtype.nearest(operand), dtype), ())

    def ufunc(self, name: str, operands: Sequence[Operand], dtype: Any = None) -> Tensor:
        self.graph.count_operation(4)
        if name in LOGICAL:
            return mapped(LOGICAL[name], *(self.tensor(operand, BOOL) for operand in operands))
        if name not in ON_FLOATS and name not in ON_INTEGERS:
            if name == "matmul":
                raise TraceError("the matrix product @", MATRIX_PRODUCT)
            raise TraceError(name, UNSUPPORTED)
        wanted = None if dtype is None else np.dtype(dtype)
        given: Any = tuple(map(_type_of, operands))
        *types, result = _loop_types(name, given, wanted)
        if name in COMPARISONS and (answer := _out_of_range(name, operands, types)):
            return answer
        table = ON_FLOATS if types[0].is_float else ON_INTEGERS
        if name not in table:
            raise TraceError(f"{name} of {types[0].numpy_name}", UNSUPPORTED)
        if name == "power":
            operands = operands[0], self._exponent(operands[0], operands[1], types[1])
        tensors = [self.tensor(operand, each) for operand, each in zip(operands, types)]
        if result.is_half:  # NumPy computes in float32, and rounds once
            tensors = [self.tensor(tensor, F32) for tensor in tensors]
        return mapped(table[name], *tensors).astype(result)

    def _at_run_time(self, operand: Operand, value: View | float) -> Tensor:
        key = operand if isinstance(operand, Scalar) else repr(operand)
        if key not in self._scalars:
            if isinstance(value, float):
                word = self.steps.table(struct.unpack("q", struct.pack("d", value)))
                value = View(word, (), (), NUMPY_TYPES[F64])
            if isinstance(value, View):
                self._scalars[key] = self.graph.load(value, "number")
            else:
                self._scalars[key] = self.graph.integer(value + 0, "number")
        return self._scalars[key]

    def _exponent(self, base: Operand, exponent: Operand, dtype: DType) -> Operand:
        """As in NumPy, some exponents have their own ways, and an integer's is not negative."""
        message = "Integers to negative integer powers are not allowed."
        if isinstance(exponent, Scalar):
            if not dtype.is_float:
                exponent = exponent.pinned(self.steps)
            elif isinstance(base, Tensor) and base.shape:
                exponent = self._simple(exponent)
        if isinstance(exponent, int | float):
            if exponent < 0 and not dtype.is_float:
                raise ValueError(message)
            if exponent in SIMPLE_POWERS or not dtype.is_float:
                return Tensor(constant(exponent, dtype), ()) if fits(exponent, dtype) else exponent
        elif isinstance(exponent, Tensor) and exponent.dtype.kind == "i" and not dtype.is_float:
            negative, axes = Tensor(exponent.node < 0, exponent.shape), range(len(exponent.shape))
            self.faults.append((reductions.any_true(self.graph, negative, (*axes,)), message))
        return exponent

    def _simple(self, exponent: Scalar) -> Scalar | float:
        """The exponent itself, if it is one of those that need no general power."""
        given = exponent.given
        if not isinstance(given, View):
            return next((n for n in (2, 3, 4, 1, 0, -1, -2) if given == n), exponent)
        if exponent.is_argument:
            word = self.steps.word(given)
            for simple in 2.0, 0.5:
                if word == struct.unpack("q", struct.pack("d", simple))[0]:
                    return simple
        return exponent


def supported(dtype: NumpyType, what: str) -> DType:
    try:
        return element_type(dtype)
    except ValueError:
        raise TypeError(
            f"{what} must have a bool, integer, or float dtype of up to 64 bits; got {dtype}"
        ) from None


def fits(value: float, dtype: DType) -> bool:
    """For a launch's symbol too, which has 64 bits."""
    if dtype.is_float:
        return True
    low, high = dtype.limits
    if isinstance(value, int | float):
        return low <= value <= high
    return dtype == S64 or (value >= low and (dtype == U64 or value <= high))


def result_type(operands: Sequence[Operand]) -> DType:
    types = [_type_of(operand) for operand in operands]
    return element_type(np.result_type(*(t() if isinstance(t, type) else t for t in types)))


def _type_of(operand: Operand) -> NumpyType | type[int | float]:
    if isinstance(operand, Tensor):
        return NUMPY_TYPES[operand.dtype]
    if isinstance(operand, Scalar):
        return operand.kind
    return NUMPY_TYPES[BOOL] if isinstance(operand, bool) else type(operand)


@lru_cache(maxsize=1024)
def _loop_types(name: str, types: tuple[Any, ...], result: NumpyType | None) -> list[DType]:
    """The dtypes of a ufunc's operands and result, as NumPy chooses them."""
    home = sys.modules["numpy._core.umath"]
    home = home if hasattr(home, name) else sys.modules["scipy.special"]
    if all(isinstance(each, type) for each in types):
        types = tuple(map(np.dtype, types))
    signature = (*(None for _ in types), result)
    chosen = getattr(home, name).resolve_dtypes((*types, None), signature=signature)
    return [supported(dtype, f"the operands of {name}") for dtype in chosen]


def _out_of_range(name: str, operands: Sequence[Operand], types: Sequence[DType]) -> Tensor | None:
    """The answer where integers are compared with a Python int that their dtype cannot hold."""
    for side, (operand, dtype) in enumerate(zip(operands, types)):
        value = operand.given if isinstance(operand, Scalar) else operand
        other = operands[1 - side]
        if not isinstance(value, Tensor | View) and dtype.kind in "iu" and not fits(value, dtype):
            is_left_less = (value < 0) == (side == 0)
            holds = name == "not_equal" or name.startswith("less" if is_left_less else "greater")
            return Tensor(constant(holds, BOOL), other.shape if isinstance(other, Tensor) else ())
    return None

"""What a traced function has in place of its arrays and numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial, partialmethod
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from jitgen.expr.tracing import TraceError, Tracer, call
from jitgen.runtime.machine.arrays import NUMPY_TYPES
from jitgen.runtime.machine.steps import View
from jitgen.runtime.machine.symbols import Symbol
from jitgen.runtime.ops.axes import broadcast_shape
from jitgen.runtime.ops.fusion.tensors import Tensor, element_type
from jitgen.runtime.ops.jit import numbers
from jitgen.runtime.ops.jit.numbers import Scalar
from jitgen.runtime.ops.jit.trace import (
    UNSUPPORTED,
    NumpyType,
    Operand,
    Trace,
    result_type,
    supported,
)

Function = TypeVar("Function", bound=Callable[..., Any])

# What stands for each of NumPy's functions, by name. The modules beside this one add to it.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

_NO_KEY = object()
_METHODS = """
    all any argmax argmin astype clip conj diagonal dot max mean min prod ravel repeat round
    squeeze std sum swapaxes take trace var
"""


def implements(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


class StandIn(Tracer):
    def __init__(self, trace: Trace) -> None:
        self.trace_ = trace  # an array has a method named `trace`

    def operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        return _traced_call(lambda *xs: self._ufunc(name, xs), getattr(np, name), operands, {})

    @property
    def is_known(self) -> bool:
        """Whether it comes from numbers alone, and so has a `value` while it is traced."""
        return True

    def value(self) -> Any:
        """The plan then serves only calls that have the same."""
        raise NotImplementedError

    def __float__(self) -> float:
        return float(self.value())

    def __int__(self) -> int:
        return int(self.value())

    def __trunc__(self) -> int:
        return int(self)

    def __index__(self) -> int:
        return operator.index(self.value())

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        trace = partial(self._trace_ufunc, ufunc, method, name)
        return _traced_call(trace, getattr(ufunc, method), operands, options)

    def __array_function__(
        self, function: Any, _types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return _traced_call(partial(_trace_function, function.__name__), function, args, kwargs)

    def _trace_ufunc(
        self, ufunc: Any, method: str, name: str, *operands: Any, **options: Any
    ) -> Any:
        if method == "outer":
            a, b = traced(*operands)
            return ufunc(a[..., *[None] * b.ndim], b, **options)
        if method != "__call__" or (name in FUNCTIONS and name != "clip"):
            return _trace_function(name, *operands, **options)
        if others := options.keys() - {"out", "dtype", "where"}:
            raise TraceError(f"{min(others)}= of {name}", "leave it out")
        result = self._ufunc(name, operands, options.get("dtype"))
        (out,) = options.get("out", (None,))
        return stored(result, out, name, options.get("where", True))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def _ufunc(self, name: str, operands: tuple[Any, ...], dtype: Any = None) -> TracedArray:
        trace = self.trace_
        return TracedArray(trace, trace.ufunc(name, [operand(trace, x) for x in operands], dtype))


class Number(StandIn):
    """A Python int or float. Whatever needs its value gets it, and pins the plan to it."""

    rank = -1

    def __init__(self, trace: Trace, scalar: Scalar) -> None:
        super().__init__(trace)
        self.scalar = scalar

    def operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        if not all(isinstance(x, Number) or type(x) in (bool, int, float) for x in operands):
            if all(isinstance(x, StandIn | np.ndarray | np.generic) for x in operands):
                return super().operate(name, operands)
            return NotImplemented
        given = tuple([x.scalar if isinstance(x, Number) else x for x in operands])
        result = numbers.compute(self.trace_.steps, name, given)
        self.trace_.numbers_vary |= not isinstance(result, Scalar | bool)
        return Number(self.trace_, result) if isinstance(result, Scalar) else result

    def assign(self, value: Any) -> Any:
        return value

    def value(self) -> Any:
        self.trace_.numbers_vary = True
        return self.scalar.pinned(self.trace_.steps)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` holds."""
        return self.scalar.kind

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        getattr(self.scalar.kind, name)  # asking for one that numbers lack pins nothing
        return getattr(self.value(), name)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value(), digits)

    def __hash__(self) -> int:
        return hash(self.value())

    def __format__(self, specification: str) -> str:
        return format(self.value(), specification)

    def __repr__(self) -> str:
        return repr(self.value())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value(), dtype)


class _Origin(NamedTuple):
    """What a view is a view of."""

    base: TracedArray
    tensor: Tensor  # the base's, when the view last agreed with it
    key: Any  # the index that gives the view, or `_NO_KEY`


class TracedArray(StandIn):
    """A change gives it another tensor. One that `is_given` belongs to the caller, and has none."""

    def __init__(self, trace: Trace, tensor: Tensor, *, is_given: bool = False) -> None:
        super().__init__(trace)
        self._tensor, self._is_given = tensor, is_given
        self._origin: _Origin | None = None
        self.evaluate: Callable[[], Any] | None = None  # with NumPy, if it is known

    @property
    def tensor(self) -> Tensor:
        if self._origin and self._origin.base.tensor is not self._origin.tensor:
            raise TraceError("a view of an array that has changed since", "take the view again")
        return self._tensor

    @property
    def is_known(self) -> bool:
        return self.evaluate is not None

    def value(self) -> Any:
        if self.evaluate is None:
            hint = "use NumPy's functions in place of Python's, or pass the number as an argument"
            raise TraceError("an array as a Python number", hint)
        return self.evaluate()

    def like(self, tensor: Tensor) -> TracedArray:
        return TracedArray(self.trace_, tensor)

    def viewed(self, tensor: Tensor, key: Any = _NO_KEY) -> TracedArray:
        view = self.like(tensor)
        if tensor.shape:  # NumPy would give a scalar, which is a copy
            view._origin = _Origin(self, self.tensor, key)
        return view

    def change(self, tensor: Tensor) -> None:
        """Give all its elements new values, and so some of its base's too."""
        if self._is_given:
            raise TraceError("a change in place to an argument", "change a copy, and return that")
        if self._origin:
            base, _, key = self._origin
            if key is _NO_KEY:
                raise TraceError("a change in place to a view that is no slice", "change a copy")
            base[key] = self.like(tensor)
            self._origin = _Origin(base, base.tensor, key)
        self._tensor, self.evaluate = tensor, None

    def assign(self, value: Any) -> Self:
        if not self.ndim:  # NumPy would have a scalar here, which cannot change
            return value  # type: ignore[no-any-return]
        self.change(self.cast_in(value).tensor)
        return self

    def cast_in(self, value: TracedArray) -> TracedArray:
        """The value with this array's dtype and shape, as far as a ufunc's `out` allows."""
        if not np.can_cast(value.dtype, self.dtype, "same_kind"):
            raise TypeError(f"cannot cast the result from {value.dtype} to {self.dtype} in place")
        if broadcast_shape([value.tensor.shape, shape := self.tensor.shape]) != shape:
            raise ValueError(f"a result of shape {value.shape} does not fit in {self.shape}")
        return self.like(Tensor(value.tensor.astype(self.tensor.dtype).node, shape))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` holds."""
        return np.ndarray

    @property
    def dtype(self) -> NumpyType:
        return NUMPY_TYPES[self.tensor.dtype]

    @property
    def itemsize(self) -> int:
        return self.tensor.dtype.size

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def shape(self) -> tuple[Number, ...]:
        return tuple([Number(self.trace_, Scalar(length)) for length in self.tensor.shape])

    @property
    def size(self) -> Number:
        return Number(self.trace_, Scalar(math.prod(self.tensor.shape)))

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Self:
        return self

    @property
    def imag(self) -> Any:
        return np.zeros_like(self)

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def item(self) -> Any:
        return self.value().item()

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy(self, order: str = "C") -> Any:
        return np.copy(self, order)  # type: ignore[call-overload]

    def transpose(self, *axes: Any) -> Any:
        is_one = len(axes) == 1 and not isinstance(axes[0], int)
        return FUNCTIONS["transpose"](self, axes[0] if is_one else axes or None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        arguments = self, shape[0] if len(shape) == 1 else shape
        return call("reshape", FUNCTIONS["reshape"], arguments, options)

    def flatten(self) -> Any:
        return np.copy(self.ravel())

    def view(self, dtype: Any) -> TracedArray:
        if (wanted := supported(np.dtype(dtype), "view")).size != self.itemsize:
            raise TraceError("a view with another size of element", UNSUPPORTED)
        return self.viewed(Tensor(self.tensor.node.view(wanted), self.tensor.shape))

    def __pow__(self, exponent: Any) -> Any:
        is_square = self.dtype == bool and isinstance(exponent, int) and exponent == 2
        return np.square(self) if is_square else self.operate("power", (self, exponent))

    def __getitem__(self, key: Any) -> Any:
        return FUNCTIONS["__getitem__"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        origin = value._origin if type(value) is TracedArray else None
        # After `a[key] += b`, Python assigns the view to itself.
        if not (
            origin and origin.base is self and origin.key is key and origin.tensor is self.tensor
        ):
            FUNCTIONS["__setitem__"](self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(TracedArray, name):  # a property has raised a `TraceError`, which says more
            return object.__getattribute__(self, name)
        raise TraceError(f"the attribute {name}", UNSUPPORTED)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array with {self.ndim} axes>"

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value()) if digits is None else np.round(self, digits)

    def __bool__(self) -> bool:
        return bool(self.value()) if self.is_known else Tracer.__bool__(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if not self.is_known:
            raise TraceError("a conversion to a NumPy array", "use np.asarray or astype")
        return np.array(self.value(), dtype)


class TypedNumber(TracedArray):
    """A NumPy scalar that the function is given. It has a dtype, and a value like a `Number`."""

    def __init__(self, number: Number, dtype: NumpyType) -> None:
        trace = number.trace_
        super().__init__(trace, trace.tensor(number.scalar, element_type(dtype)))
        self.number, self.evaluate = number, lambda: dtype.type(number.value())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def __bool__(self) -> bool:
        return bool(self.number)


def _trace_function(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name not in FUNCTIONS:
        raise TraceError(name, UNSUPPORTED)
    return call(name, FUNCTIONS[name], args, kwargs)


def _traced_call(
    trace: Callable[..., Any], compute: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Of numbers alone, NumPy can `compute` what cannot be traced, or what must have a value."""
    given = args, tuple(kwargs.values())
    if not _is_known(given):
        return trace(*args, **kwargs)

    @cache
    def evaluate() -> Any:
        positional, values = _value_of(given)
        with np.errstate(all="ignore"):
            return compute(*positional, **dict(zip(kwargs, values)))

    try:
        result = trace(*args, **kwargs)
    except TraceError:
        return evaluate()
    if type(result) is TracedArray and not result.ndim and not result.is_known:
        result.evaluate = evaluate
    return result


def _is_known(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_known, value))
    return not isinstance(value, StandIn) or value.is_known


def _value_of(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_value_of, value))
    return value.value() if isinstance(value, StandIn) else value


def _method(self: TracedArray, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def compute(number: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(number, name)(*args, **kwargs)

    return _traced_call(partial(_trace_function, name), compute, (self, *args), kwargs)


for _name in _METHODS.split():
    setattr(TracedArray, _name, partialmethod(_method, _name))


def stored(result: TracedArray, out: Any, name: str, where: Any = True) -> Any:
    """What a function with these `out` and `where` arguments returns."""
    if out is None:
        if where is not True:
            raise TraceError(f"where= of {name}", "give it out= too, or use np.where")
        return result
    if not isinstance(out, TracedArray):
        raise TraceError(f"{name} into a NumPy array", "write a = a + b, not a += b")
    if where is not True:
        result = FUNCTIONS["where"](where, out.cast_in(result), out)
    return out.assign(result)


def operand(trace: Trace, value: Any) -> Operand:
    if isinstance(value, StandIn):
        if value.trace_ is not trace:
            raise TraceError("an array kept from another call", "pass it as an argument")
        return value.scalar if isinstance(value, Number) else value.tensor
    return value if type(value) in (bool, int, float) else trace.constant_array(value)


def traced(*values: Any) -> list[TracedArray]:
    """The values as arrays, of which at least one is a stand-in already."""
    trace = next(value.trace_ for value in values if isinstance(value, StandIn))
    return [as_traced(trace, value) for value in values]


def as_traced(trace: Trace, value: Any) -> TracedArray:
    given = operand(trace, value)
    if isinstance(value, TracedArray):
        return value
    return TracedArray(trace, trace.tensor(given, result_type([given])))


def integer(value: Any) -> int:
    """An index or a length, which may be a launch's symbol."""
    number = value.number if isinstance(value, TypedNumber) else value
    if isinstance(number, Number) and not isinstance(number.scalar.given, View):
        return number.scalar.given
    if type(number) is Symbol:
        return cast(int, number)
    return operator.index(number)

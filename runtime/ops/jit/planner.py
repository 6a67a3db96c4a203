"""The planner of a `jit` function: it runs the function on stand-ins, and stores its results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from jitgen.origins import running_user_code
from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.arrays import NUMPY_TYPES
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import Symbol
from jitgen.runtime.ops.fusion.tensors import Tensor, element_type
from jitgen.runtime.ops.jit import captures, formulas, functions, joining, reducing  # noqa: F401
from jitgen.runtime.ops.jit.numbers import Scalar
from jitgen.runtime.ops.jit.stand_ins import Number, TracedArray, TypedNumber, as_traced
from jitgen.runtime.ops.jit.trace import Trace, supported
from jitgen.runtime.ops.results import Result, store_results


class Header(NamedTuple):
    name: str
    parameters: tuple[str, ...]


def plan(
    header: Header,
    steps: Steps,
    out: View | tuple[View, ...] | None,
    function: Any,
    named: tuple[Any, ...] | None,  # the names, and then their values
    positional: tuple[Any, ...],
    *,
    numbers_vary: bool = False,
    observe: Callable[[Trace], object] | None = None,
) -> Any:
    trace = Trace(steps, header.name, numbers_vary=numbers_vary)

    def given(label: str, flat: Any) -> Any:
        return captures.rebuilt(flat, partial(_stand_in, trace, label))

    labels = [*header.parameters, *["argument"] * len(positional)]
    keywords = captures.as_dict(*named or ()).items()
    args, kwargs = map(given, labels, positional), {k: given(k, x) for k, x in keywords}
    traced = given("captured", function)
    with running_user_code():
        returned = traced(*args, **kwargs)
    if returned is None:
        raise TypeError(f"{header.name} must return its results; got None")

    tensors = [as_traced(trace, leaf).tensor for leaf in _leaves(returned) if _is_array(leaf)]
    outs: Any = [None] * len(tensors) if out is None else _checked(steps, out, tensors)
    orders = [*map(trace.order_of, tensors)]
    if out is not None:
        tensors = [x.astype(element_type(view.dtype)) for x, view in zip(tensors, outs)]
    results = [*map(Result, tensors, outs, orders), *(Result(fault) for fault, _ in trace.faults)]
    stored = store_results(steps, trace.graph, results, trace.views)
    for flag, (_, message) in zip(stored[len(tensors) :], trace.faults):
        if not dispatch.target().dry:  # or no kernel has set the flag
            steps.after(_raise_if, flag, message)
    if observe:
        observe(trace)
    return _with_leaves(steps, returned, iter(stored))


def _stand_in(trace: Trace, label: str, value: Any) -> Any:
    if type(value) is View:
        assert value.array
        if type(value.array.value) is float:
            return Number(trace, Scalar(value))
        return TracedArray(trace, trace.load(value, label), is_given=True)
    if type(value) is FunctionType:
        return captures.with_globals(value, functions.REPLACEMENTS)
    if type(value) is captures.Typed:
        supported(dtype := np.dtype(value.dtype), label)
        return TypedNumber(value.number, dtype)
    return Number(trace, Scalar(value)) if type(value) in (int, Symbol) else value


def _is_array(value: Any) -> bool:
    return isinstance(value, TracedArray | np.ndarray | np.generic)


def _items(value: Any) -> Sequence[Any] | None:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, tuple | list) else None


def _leaves(value: Any) -> Iterator[Any]:
    if (items := _items(value)) is None:
        yield value
    for item in items or ():
        yield from _leaves(item)


def _with_leaves(steps: Steps, value: Any, stored: Iterator[Any]) -> Any:
    """What the function returned, with the stored arrays in place of its stand-ins."""
    if (items := _items(value)) is None:
        if type(value) is Number:
            return value.scalar.given
        if not _is_array(value) and not isinstance(value, int | float | str | np.dtype | None):
            raise TypeError(
                "a result must be an array or a number, or a tuple, list or dict of those; "
                f"got {type(value).__name__}"
            )
        return next(stored) if _is_array(value) else value
    parts = tuple([_with_leaves(steps, item, stored) for item in items])
    if isinstance(value, dict):
        return steps.after(_dictionary, tuple(value), parts)
    return parts if type(value) is tuple else steps.after(getattr(value, "_make", list), parts)


def _dictionary(keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values))


def _checked(steps: Steps, out: View | tuple[View, ...], tensors: Sequence[Tensor]) -> Any:
    views = (out,) if isinstance(out, View) else out
    if len(views) != len(tensors):
        raise ValueError(f"out must be {len(tensors)} array(s); got {len(views)}")
    for view, tensor in zip(views, tensors):
        supported(view.dtype.newbyteorder("="), "out")
        if not np.can_cast(dtype := NUMPY_TYPES[tensor.dtype], view.dtype, "same_kind"):
            raise TypeError(f"out must have a dtype that can take {dtype}; got {view.dtype}")
        if not steps.is_writable(view):
            raise ValueError("out is read-only; pass a writable array")
        if view.shape != tensor.shape:
            raise ValueError(f"out must have the result's shape, {tensor.shape}; got {view.shape}")
    return views


def _raise_if(flag: Any, message: str) -> None:
    if flag.any():
        raise ValueError(message)

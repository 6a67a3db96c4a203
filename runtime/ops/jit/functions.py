"""NumPy's element-wise functions that are not ufuncs, and those that ask about an array."""

from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import BOOL
from jitgen.expr import ops
from jitgen.expr.tracing import TraceError, call
from jitgen.runtime.machine.arrays import NUMPY_TYPES, understood_dtype
from jitgen.runtime.ops.fusion.tensors import mapped
from jitgen.runtime.ops.jit.stand_ins import (
    FUNCTIONS,
    StandIn,
    TracedArray,
    as_traced,
    implements,
    integer,
    operand,
    stored,
    traced,
)
from jitgen.runtime.ops.jit.trace import Trace, fits, result_type, supported
from jitgen.runtime.ops.jit.views import broadcast_to

FUNCTIONS.update(
    {
        "conj": np.copy,
        "divmod": divmod,
        "fix": np.trunc,
        "imag": np.zeros_like,
        "iscomplexobj": lambda _: False,
        "isrealobj": lambda _: True,
        "ndim": lambda a: traced(a)[0].ndim,
        "real": lambda val: val,
        "shape": lambda a: traced(a)[0].shape,
        "size": lambda a, axis=None: traced(a)[0].size if axis is None else a.shape[axis],
    }
)


def _trace_of(*values: Any) -> Trace:
    return next(value.trace_ for value in values if isinstance(value, StandIn))


@implements("astype")
def _astype(
    x: TracedArray, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> TracedArray:
    wanted = supported(understood_dtype(dtype), "astype")
    if not np.can_cast(x.dtype, NUMPY_TYPES[wanted], casting):
        raise TypeError(f"cannot cast {x.dtype} to {wanted.numpy_name} by the rule {casting!r}")
    result = x if wanted == x.tensor.dtype and not copy else x.like(x.tensor.astype(wanted))
    x.trace_.ask_for_order(result.tensor, order)
    return result


@implements("copy")
def _copy(a: Any, order: str = "K") -> TracedArray:
    (a,) = traced(a)
    return _astype(a, a.dtype, order)


@implements("result_type")
def _result_type(*values: Any) -> np.dtype[Any]:
    trace = _trace_of(*values)
    given = [np.zeros((), x) if isinstance(x, np.dtype | type | str) else x for x in values]
    return NUMPY_TYPES[result_type([operand(trace, value) for value in given])]


@implements("where")
def _where(condition: Any, x: Any, y: Any) -> TracedArray:
    trace = _trace_of(condition, x, y)
    mask, choices = operand(trace, condition), [operand(trace, x), operand(trace, y)]
    dtype = result_type(choices)
    tensors = (trace.tensor(choice, dtype) for choice in choices)
    return TracedArray(trace, mapped(ops.where, trace.tensor(mask, BOOL), *tensors))


@implements("clip")
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    return stored(_clipped(a, bounds), out, "clip")


def _clipped(a: Any, bounds: list[Any]) -> TracedArray:
    a = traced(a, *(bound for bound in bounds if isinstance(bound, StandIn)))[0]
    trace, dtype = a.trace_, a.tensor.dtype
    for side, bound in enumerate(bounds):  # NumPy drops a Python int that could clip nothing
        is_int = dtype.kind in "iu" and isinstance(bound, int)
        if is_int and not fits(integer(bound), dtype) and (bound > 0) == side:
            bounds[side] = None
    low, high = bounds
    if low is None or high is None:
        a = _copy(a) if low is None else np.maximum(a, low)
        return a if high is None else np.minimum(a, high)  # type: ignore[no-any-return]
    return TracedArray(trace, trace.ufunc("clip", [operand(trace, x) for x in (a, low, high)]))


@implements("round", "around")
def _round(a: Any, decimals: Any = 0) -> Any:
    (a,), digits = traced(a), int(integer(decimals))
    if a.dtype.kind in "iu" and digits >= 0:
        return _copy(a)
    if digits == 0:
        return np.rint(a)
    scale = 10.0 ** abs(digits)
    return (np.rint(a * scale) / scale if digits > 0 else np.rint(a / scale) * scale).astype(
        a.dtype
    )


@implements("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> TracedArray:
    a, fill = traced(a, fill_value)
    filled = _astype(fill, a.dtype if dtype is None else dtype)
    return _copy(broadcast_to(filled, a.shape if shape is None else shape))


FUNCTIONS["ones_like"] = lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape)
FUNCTIONS["zeros_like"] = lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape)


@implements("nan_to_num")
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    (x,) = traced(x)
    if not copy:
        return x.assign(_nan_to_num(x, True, nan, posinf, neginf))
    if x.dtype.kind != "f":
        return _copy(x)
    largest, dtype = float(np.finfo(x.dtype).max), x.dtype
    result = _where(x == np.inf, largest if posinf is None else posinf, x)
    result = _where(x == -np.inf, -largest if neginf is None else neginf, result)
    return _astype(_where(x != x, nan, result), dtype)


@implements("isclose")
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    trace = _trace_of(*condlist, *choicelist)
    dtype = NUMPY_TYPES[result_type([operand(trace, x) for x in (*choicelist, default)])]
    default = as_traced(trace, default).astype(dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1]):
        default = np.where(condition, as_traced(trace, choice).astype(dtype), default)
    return default


@implements("sinc")
def _sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@implements("outer")
def _outer(a: Any, b: Any) -> Any:
    a, b = traced(a, b)
    return a.ravel()[:, None] * b.ravel()


class TracingNumpy:
    """NumPy, as a traced function sees it. No protocol reaches the functions that make arrays."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        return REPLACEMENTS.get(id(value), value)


def _of_a_list(reduce: Any, a: Any, *args: Any, **options: Any) -> Any:
    return reduce(_converted(np.asarray, a) if _holds_arrays(a) else a, *args, **options)


def _filled(make: Any, shape: Any, *args: Any, **options: Any) -> Any:
    """It is traced if its shape comes from the arguments. Otherwise it may be any table."""
    if not isinstance(shape, tuple | list) or not any(isinstance(n, StandIn) for n in shape):
        return make(shape, *args, **options)
    fill = (args[0] if args else options.get("fill_value", 0.0)) if make is np.full else 0.0
    name, like = make.__name__, as_traced(_trace_of(*shape), fill)
    return call(name, FUNCTIONS[f"{name}_like"], (like, *args), options | {"shape": shape})


def _converted(convert: Any, a: Any, dtype: Any = None, **options: Any) -> Any:
    if not _holds_arrays(a) and not isinstance(a, StandIn):
        return convert(a, dtype, **options)
    if isinstance(a, tuple | list):
        a = np.stack([_converted(np.asarray, item) for item in a])
    (a,) = traced(a)
    copies = options.pop("copy", convert is np.array)
    order = options.pop("order", "C" if convert is np.ascontiguousarray else "K")
    if options:
        raise TraceError(f"this call of {convert.__name__}", "give it only a dtype")
    return _astype(a, a.dtype if dtype is None else dtype, order, copy=bool(copies))


def _holds_arrays(value: Any) -> bool:
    is_nested = isinstance(value, tuple | list)
    return any(map(_holds_arrays, value)) if is_nested else isinstance(value, TracedArray)


# What a traced function finds in place of these globals, by their ids.
REPLACEMENTS: dict[int, object] = {id(np): TracingNumpy()} | {
    id(getattr(np, name)): partial(replacement, getattr(np, name))
    for replacement, names in (
        (_filled, "empty full ones zeros"),
        (_converted, "array asanyarray asarray ascontiguousarray"),
        (_of_a_list, "all any max mean min prod std sum var"),
    )
    for name in names.split()
}

"""The public reductions, with NumPy's arguments."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from jitgen import _setup_lock
from jitgen.deferred import DeferredFunction
from jitgen.expr.post_ops import NO_POST_OPS
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.ops.checks import as_float
from jitgen.runtime.ops.reduce import reductions
from jitgen.runtime.ops.reduce.arguments import (
    AxisLike,
    as_axes,
    as_dtype,
    as_flag,
    as_scalar,
    check_out,
)
from jitgen.runtime.ops.reduce.array_likes import elements_of
from jitgen.runtime.ops.reduce.plan import launch_for, new_launch
from jitgen.runtime.ops.reduce.recipe import Options, recipe_for

if TYPE_CHECKING:
    from jitgen.runtime.ops.post_ops import PostOp, check
else:
    PostOp, check = Any, DeferredFunction("jitgen.runtime.ops.post_ops", "check")

_NOT_GIVEN: Sequence[PostOp] = ()

# A small call is all overhead, so those without options need not look their launch up.
_SUM, _MEAN, _PROD = map(new_launch, (reductions.SUM, reductions.MEAN, reductions.PROD))
_MAX, _MIN, _NORM = map(new_launch, (reductions.MAX, reductions.MIN, reductions.EUCLIDEAN_NORM))


def sum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.sum`, as accurate as pairwise summation on every axis."""
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused(
                "sum", (a, None, axis, dtype, keepdims, initial, where), out, out_dtype, post_ops
            )
        a = elements_of(a, np.sum, axis=axis)
    if dtype is initial is out_dtype is None and post_ops is _NOT_GIVEN:
        return _plain(_SUM, a, axis, keepdims, out)
    return _reduce(reductions.SUM, a, axis, dtype, out, keepdims, initial, out_dtype, post_ops)


def mean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.mean`. It is finite even where the sum would overflow."""
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused("mean", (a, None, axis, dtype, keepdims, where), out, out_dtype, post_ops)
        a = elements_of(a, np.mean, axis=axis)
    if dtype is out_dtype is None and post_ops is _NOT_GIVEN:
        return _plain(_MEAN, a, axis, keepdims, out)
    return _reduce(reductions.MEAN, a, axis, dtype, out, keepdims, None, out_dtype, post_ops)


def prod(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.prod`. Only the result itself can overflow or underflow."""
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused(
                "prod", (a, None, axis, dtype, keepdims, initial, where), out, out_dtype, post_ops
            )
        a = elements_of(a, np.prod, axis=axis)
    if dtype is initial is out_dtype is None and post_ops is _NOT_GIVEN:
        return _plain(_PROD, a, axis, keepdims, out)
    return _reduce(reductions.PROD, a, axis, dtype, out, keepdims, initial, out_dtype, post_ops)


def max(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.max`. Any NaN makes its result NaN."""
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused(
                "max", (a, None, axis, keepdims, initial, where), out, out_dtype, post_ops
            )
        a = elements_of(a, np.max, axis=axis)
    if initial is out_dtype is None and post_ops is _NOT_GIVEN:
        return _plain(_MAX, a, axis, keepdims, out)
    return _reduce(reductions.MAX, a, axis, None, out, keepdims, initial, out_dtype, post_ops)


def min(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.min`. Any NaN makes its result NaN."""
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused(
                "min", (a, None, axis, keepdims, initial, where), out, out_dtype, post_ops
            )
        a = elements_of(a, np.min, axis=axis)
    if initial is out_dtype is None and post_ops is _NOT_GIVEN:
        return _plain(_MIN, a, axis, keepdims, out)
    return _reduce(reductions.MIN, a, axis, None, out, keepdims, initial, out_dtype, post_ops)


def vector_norm(
    a: ArrayLike,
    *,
    axis: AxisLike = None,
    keepdims: bool = False,
    ord: float = 2,
    where: ArrayLike = True,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NOT_GIVEN,
) -> Any:
    """`numpy.linalg.vector_norm`, for a positive or infinite `ord`. Its powers never overflow."""
    if type(ord) is not int and not isinstance(ord, numbers.Real):
        raise TypeError(f"ord must be a positive number or inf; got {ord!r}")
    if not ord > 0:
        raise ValueError(f"ord must be a positive number or inf; got {ord!r}")
    if type(a) is not ndarray or where is not True:
        if where is not True or _is_traced(a):
            return _fused(
                "vector_norm", (a, None, axis, keepdims, ord, where), out, out_dtype, post_ops
            )
        a = elements_of(a, np.linalg.vector_norm, axis=axis, ord=ord)
    if out_dtype is None and post_ops is _NOT_GIVEN and ord == 2:
        return _plain(_NORM, a, axis, keepdims, out)
    norm = reductions.vector_norm(as_float(ord))
    return _reduce(norm, a, axis, None, out, keepdims, None, out_dtype, post_ops)


def _is_traced(value: object) -> bool:
    """Nothing is, until `jit` or a post-op has imported the tracer."""
    return isinstance(value, getattr(sys.modules.get("jitgen.expr.tracing"), "Tracer", ()))


def _fused(
    name: str, arguments: tuple[Any, ...], out: Any, out_dtype: Any, post_ops: Sequence[PostOp]
) -> Any:
    with _setup_lock:
        from jitgen.expr.tracing import TraceError
        from jitgen.runtime.ops.reduce.statistics import FUSED

    result = FUSED[name](*arguments)
    if out is out_dtype is None and post_ops is _NOT_GIVEN:
        return result
    if _is_traced(result):
        raise TraceError(f"out, out_dtype or post_ops of {name}", "write them with NumPy")
    elements = np.asarray(result)  # each is left to finish
    return _reduce(reductions.MAX, elements, (), None, out, False, None, out_dtype, post_ops)


def _may_wrap(reduction: reductions.Reduction, a: Array, initial: Any) -> bool:
    if reduction is reductions.SUM and initial is None:
        return a.dtype.kind in "iu" and a.size * 256**a.itemsize >= 2**63
    return a.dtype.kind in "iub" and reduction in (reductions.SUM, reductions.PROD)


def _unwrapped(
    reduction: reductions.Reduction, a: Array, axis: Any, keepdims: bool, initial: Any
) -> Any:
    """A sum or product of integers as float64: rounded only once, wherever 64 bits hold it."""
    reduce = sum if reduction is reductions.SUM else prod
    wrapped = reduce(a, axis, keepdims=keepdims, initial=initial)
    initial = None if initial is None else as_scalar(initial, wrapped.dtype)
    rounded = reduce(a, axis, np.float64, keepdims=keepdims, initial=initial)
    return np.where(abs(rounded - wrapped) < 2**62, wrapped, rounded)


def _plain(launch: Launch, a: Any, axis: Any, keepdims: Any, out: Any) -> Any:
    if (result := launch.replay((a, axis, keepdims, out))) is not None:
        return result
    if out is not None and type(out) is not ndarray:
        check_out(out)
    return launch.run(a, as_axes(axis), as_flag(keepdims), out)


def _reduce(
    reduction: reductions.Reduction,
    a: Any,
    axis: Any,
    dtype: DTypeLike | None,
    out: Array | None,
    keepdims: bool,
    initial: Any,
    out_dtype: DTypeLike | None,
    post_ops: Sequence[PostOp],
) -> Any:
    axis, keepdims = as_axes(axis), as_flag(keepdims)
    graph, operands = (
        (NO_POST_OPS, ()) if post_ops is _NOT_GIVEN else check(post_ops, has_out=out is not None)
    )
    if out is not None:
        check_out(out)
    if out_dtype is not None:
        out_dtype = as_dtype(out_dtype, "out_dtype")
        as_floats = out_dtype.kind not in "iub" or bool(graph)
        if as_floats and dtype is None and _may_wrap(reduction, a, initial):
            a = _unwrapped(reduction, a, axis, keepdims, initial)
            reduction, axis, initial = reductions.MAX, (), None  # each element is left to finish
    if dtype is not None:
        dtype = as_dtype(dtype, "dtype")
        if reduction is reductions.MEAN and dtype.kind in "iub":
            # NumPy truncates the quotient of an integer sum. That leaves each element to finish.
            total = sum(a, axis, dtype, keepdims=keepdims)
            a = np.asarray(total / (a.size // (total.size or 1))).astype(dtype)
            reduction, axis = reductions.MAX, ()
        elif dtype.kind == "b":  # adding is "or", and multiplying is "and"
            multiplies = reduction is reductions.PROD
            initial = multiplies if initial is None else initial
            reduction = reductions.MIN if multiplies else reductions.MAX
            a = a.astype(bool, copy=False)

    if graph.accumulates:  # a copy, as an overflow repeats the reduction
        operands += (np.array(out, np.float32),)
    options = Options(dtype, initial is not None, graph, out_dtype)
    if initial is not None:
        recipe = recipe_for(reduction, a.dtype, options, None if out is None else out.dtype)
        initial = as_scalar(initial, recipe.result)
    return launch_for(reduction, options).run(a, axis, keepdims, out, initial, *operands)

"""NumPy's and SciPy's statistics, as `jit` functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from jitgen.expr.tracing import Tracer
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.jit.function import Jit
from jitgen.runtime.ops.reduce.arguments import AxisLike, as_axes, as_dtype, as_flag
from jitgen.runtime.ops.reduce.array_likes import elements_of

_ARRAYS = "where", "mean", "b"
_NO_DDOF = 0


def fused(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """`run(a, out, axis, *options)`, for a function that takes the options by these names."""

    def traced(a: Any, axis: Any, *options: Any) -> Any:
        return function(a, axis=axis, **dict(zip(names, options)))

    traced.__name__ = function.__name__.lstrip("_")
    compiled = Jit(traced)

    def run(a: Any, out: Any, axis: Any, *options: Any) -> Any:
        if type(a) is not ndarray:
            if isinstance(a, Tracer):
                return compiled(a, axis, *options, out=out)
            is_numpys = hasattr(np, function.__name__)
            a = elements_of(a, function, axis=axis) if is_numpys else real_array("a", a)
        for option in options:
            if option is not None and type(option) is not bool and option is not _NO_DDOF:
                options = tuple(map(_checked, names, options))
                break
        return compiled(a, as_axes(axis), *options, out=out)

    return run


def _checked(name: str, value: Any) -> Any:
    if value is None or type(value) is bool or isinstance(value, Tracer):
        return value
    if name in _ARRAYS:
        array = real_array(name, value)
        if name == "where" and array.dtype != bool:
            raise TypeError(f"where must hold truth values; got dtype {array.dtype}")
        return array
    if name == "dtype":
        return as_dtype(value, name)
    if name == "keepdims":
        return as_flag(value)
    if real_array(name, value).ndim:
        raise TypeError(f"{name} must be a real number; got {value!r}")
    return value


def _in_floats(a: Any) -> tuple[Any, Any]:
    """The array in the type to compute in, and the result's type."""
    result = np.dtype(np.float64) if a.dtype.kind in "iub" else a.dtype
    return a.astype(result if result.itemsize >= 4 else np.float32), result


def _softmax(x: Any, axis: Any) -> Any:
    x, dtype = _in_floats(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(dtype)


def _logsumexp(a: Any, axis: Any, b: Any, keepdims: bool, return_sign: bool) -> Any:
    a, dtype = _in_floats(a if b is None else a.astype(np.result_type(a, b)))
    over = {"axis": axis, "keepdims": True}
    if b is not None:
        a = np.where(b == 0, -np.inf, a)  # even if it is infinite
    largest = a.max(**over, initial=-np.inf)
    # The largest terms are set apart, so that `log1p` keeps the digits of the others.
    weight, is_largest = np.ones_like(a) if b is None else b.astype(a.dtype), a == largest
    lead = np.where(is_largest, weight, 0).sum(**over)
    rest = np.where(is_largest, 0, weight * np.exp(a - largest)).sum(**over)
    is_led = abs(rest) < abs(lead)
    logarithm = np.where(
        is_led, np.log1p(rest / lead) + np.log(abs(lead)), np.log(abs(lead + rest))
    )
    is_empty = largest == -np.inf
    result, sign = logarithm + largest, np.where(is_empty, 0, np.sign(lead + rest))
    results: Any = (result, sign) if return_sign else (np.where(sign < 0, np.nan, result),)
    results = tuple((x if keepdims else x.squeeze(axis)).astype(dtype) for x in results)
    return results if return_sign else results[0]


def _vector_norm(a: Any, axis: Any, keepdims: bool, ord: float, where: Any) -> Any:
    kept = np.where(np.broadcast_to(where, a.shape), a, a.dtype.type(0))
    return np.linalg.vector_norm(kept, axis=axis, keepdims=keepdims, ord=ord)


# The plain reductions come here for a `where`, and from inside a `jit` function.
FUSED = {
    "sum": fused(np.sum, "dtype", "keepdims", "initial", "where"),
    "prod": fused(np.prod, "dtype", "keepdims", "initial", "where"),
    "mean": fused(np.mean, "dtype", "keepdims", "where"),
    "max": fused(np.max, "keepdims", "initial", "where"),
    "min": fused(np.min, "keepdims", "initial", "where"),
    "vector_norm": fused(_vector_norm, "keepdims", "ord", "where"),
}

_SPREAD = "dtype", "ddof", "keepdims", "where", "mean", "correction"
_VAR, _STD, _NANVAR, _NANSTD = (fused(f, *_SPREAD) for f in (np.var, np.std, np.nanvar, np.nanstd))
_ARGMAX, _ARGMIN = fused(np.argmax, "keepdims"), fused(np.argmin, "keepdims")
_ANY, _ALL = fused(np.any, "keepdims", "where"), fused(np.all, "keepdims", "where")
_COUNT_NONZERO = fused(np.count_nonzero, "keepdims")
_NANSUM = fused(np.nansum, "dtype", "keepdims", "initial", "where")
_NANMEAN = fused(np.nanmean, "dtype", "keepdims", "where")
_NANMAX, _NANMIN = (fused(f, "keepdims", "initial", "where") for f in (np.nanmax, np.nanmin))
_SOFTMAX, _LOGSUMEXP = fused(_softmax), fused(_logsumexp, "b", "keepdims", "return_sign")


def var(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Any:
    """`numpy.var`. It is accurate however far the mean is from zero."""
    return _VAR(a, out, axis, dtype, ddof, keepdims, where, mean, correction)


def std(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Any:
    """`numpy.std`, as accurate as `var`."""
    return _STD(a, out, axis, dtype, ddof, keepdims, where, mean, correction)


def nanvar(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Any:
    """`numpy.nanvar`: the variance of the elements that are not NaN."""
    return _NANVAR(a, out, axis, dtype, ddof, keepdims, where, mean, correction)


def nanstd(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Any:
    """`numpy.nanstd`: the standard deviation of the elements that are not NaN."""
    return _NANSTD(a, out, axis, dtype, ddof, keepdims, where, mean, correction)


def argmax(
    a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False
) -> Any:
    """`numpy.argmax`: the index of the first NaN, or else of the first largest element."""
    return _ARGMAX(a, out, axis, keepdims)


def argmin(
    a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False
) -> Any:
    """`numpy.argmin`: the index of the first NaN, or else of the first smallest element."""
    return _ARGMIN(a, out, axis, keepdims)


def any(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Any:
    """`numpy.any`. It stops soon after the first true element."""
    return _ANY(a, out, axis, keepdims, where)


def all(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Any:
    """`numpy.all`. It stops soon after the first false element."""
    return _ALL(a, out, axis, keepdims, where)


def count_nonzero(a: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Any:
    """`numpy.count_nonzero`."""
    return _COUNT_NONZERO(a, None, axis, keepdims)


def nansum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """`numpy.nansum`, in which NaN counts as zero."""
    return _NANSUM(a, out, axis, dtype, keepdims, initial, where)


def nanmean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Any:
    """`numpy.nanmean`: the mean of the elements that are not NaN."""
    return _NANMEAN(a, out, axis, dtype, keepdims, where)


def nanmax(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """`numpy.nanmax`, which is NaN only where every element is."""
    return _NANMAX(a, out, axis, keepdims, initial, where)


def nanmin(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """`numpy.nanmin`, which is NaN only where every element is."""
    return _NANMIN(a, out, axis, keepdims, initial, where)


def logsumexp(
    a: ArrayLike,
    axis: AxisLike = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`scipy.special.logsumexp`: `log(sum(b * exp(a)))`, which does not overflow."""
    return _LOGSUMEXP(a, None, axis, b, keepdims, return_sign)


def softmax(x: ArrayLike, axis: AxisLike = None) -> Any:
    """`scipy.special.softmax`: `exp(x) / sum(exp(x))`, which does not overflow."""
    return _SOFTMAX(x, None, axis)

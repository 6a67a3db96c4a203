"""NumPy's reductions and statistics, with its arguments and its rules for dtypes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import BOOL, S64, U64
from jitgen.expr.tracing import TraceError
from jitgen.runtime.machine.arrays import understood_dtype
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.fusion import reductions
from jitgen.runtime.ops.fusion.tensors import Position, Tensor, along
from jitgen.runtime.ops.jit.stand_ins import FUNCTIONS, TracedArray, as_traced, implements, traced
from jitgen.runtime.ops.jit.trace import MATRIX_PRODUCT, NumpyType
from jitgen.runtime.ops.jit.views import axes_in, broadcast_to, one_axis

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class _Reducing:
    """The arguments that all reductions share."""

    def __init__(self, a: Any, axis: Any, out: Any, keepdims: Any, where: Any = True) -> None:
        if out is not None:
            raise TraceError("out= of a reduction", "return the result")
        self.a, mask = traced(a, where)
        self.graph, self.keepdims = self.a.trace_.graph, bool(keepdims)
        self.axes = () if not self.a.ndim and axis in (0, -1) else axes_in(axis, self.a.ndim)
        self.mask = None
        if where is not True:
            if mask.dtype != bool:
                raise TypeError(f"where must hold truth values; got dtype {mask.dtype}")
            self.mask = broadcast_to(mask, self.a.shape)

    def skip_nans(self) -> "_Reducing":
        if self.a.tensor.dtype.is_float:
            numbers = self.a == self.a
            self.mask = numbers if self.mask is None else numbers & self.mask
        return self

    def masked(self, x: Any, identity: Any) -> Any:
        return x if self.mask is None else np.where(self.mask, x, x.dtype.type(identity))

    def apply(self, reduction: Callable[..., Tensor], x: Any, *args: Any, **options: Any) -> Any:
        return x.like(reduction(self.graph, x.tensor, self.axes, *args, **options))

    def total(self, x: Any) -> Any:
        return self.apply(reductions.total, self.masked(x, 0), x.tensor.dtype)

    def count(self) -> Any:
        if self.mask is None:
            return self.a.like(self.graph.count(self.a.tensor.shape, self.axes))
        return self.apply(reductions.total, self.mask, S64)

    def mean(self, x: Any) -> Any:
        return self.total(x) / self.count().astype(x.dtype)

    def require_elements(self, message: str) -> None:
        if not math.prod(self.a.tensor.shape[axis] for axis in self.axes):
            raise ValueError(message)

    def finished(self, x: TracedArray) -> TracedArray:
        if self.keepdims:
            return x
        kept = [axis for axis in range(x.ndim) if axis not in self.axes]
        positions = [along(kept.index(n)) if n in kept else Position() for n in range(x.ndim)]
        shape: Shape = tuple([x.tensor.shape[axis] for axis in kept])
        return x.like(self.graph.reindexed(x.tensor, shape, positions))


def _float_types(a: TracedArray, dtype: Any) -> tuple[NumpyType, NumpyType]:
    """Of a mean's result, and of its arithmetic."""
    own = a.dtype if a.tensor.dtype.is_float else _FLOAT64
    result = own if dtype is None else understood_dtype(dtype)
    return result, _FLOAT64 if result.kind in "iub" or result.itemsize > 4 else _FLOAT32


def _accumulated(
    multiplies: bool,
    skips_nans: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> TracedArray:
    reducing = _Reducing(a, axis, out, keepdims, where)
    x = (reducing.skip_nans() if skips_nans else reducing).masked(reducing.a, int(multiplies))
    x = x if dtype is None else x.astype(dtype)
    result = x.tensor.dtype
    if dtype is None and not result.is_float:
        result = U64 if result.kind == "u" else S64
    if result == BOOL:
        total = reducing.apply(reductions.all_true if multiplies else reductions.any_true, x)
    else:
        total = reducing.apply(reductions.product if multiplies else reductions.total, x, result)
    if initial is not None:
        start = _initial(total, initial)
        total = total * start if multiplies else total + start
    return reducing.finished(total)


def _initial(total: TracedArray, initial: Any) -> Any:
    is_weak = isinstance(initial, int) and total.dtype != bool
    return initial if is_weak else as_traced(total.trace_, initial).astype(total.dtype)


def _extreme(
    largest: bool,
    skips_nans: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> TracedArray:
    reducing, name = _Reducing(a, axis, out, keepdims, where), "maximum" if largest else "minimum"
    a, dtype = reducing.a, reducing.a.tensor.dtype
    if initial is None:
        if where is not True:
            raise ValueError(f"{name} has no identity, so a where mask needs initial= too")
        reducing.require_elements(
            f"zero-size array to reduction operation {name} which has no identity"
        )
    ends = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype == BOOL else dtype.limits
    x = (reducing.skip_nans() if skips_nans else reducing).masked(a, ends[not largest])
    result = reducing.apply(reductions.extreme, x, largest=largest)
    join: Any = np.maximum if largest else np.minimum
    if skips_nans and dtype.is_float:
        result = np.where(reducing.apply(reductions.any_true, reducing.mask), result, math.nan)
        result, join = result.astype(a.dtype), np.fmax if largest else np.fmin
    return reducing.finished(result if initial is None else join(result, _initial(result, initial)))


def _position(
    largest: bool, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> TracedArray:
    (a,) = traced(a)
    chosen = None if axis is None else one_axis(axis, a.ndim or 1)
    reducing = _Reducing(a, chosen if a.ndim else None, out, keepdims)
    reducing.require_elements(
        f"attempt to get arg{'max' if largest else 'min'} of an empty sequence"
    )
    return reducing.finished(reducing.apply(reductions.position, a, largest=largest))


def _position_of_number(
    largest: bool, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> TracedArray:
    (a,) = traced(a)
    if a.tensor.dtype.is_float and a.size:
        a.trace_.faults.append((np.isnan(a).all(axis).any().tensor, "All-NaN slice encountered"))
        a = np.where(np.isnan(a), a.dtype.type(-math.inf if largest else math.inf), a)
    return _position(largest, a, axis, out, keepdims=keepdims)


def _truth(
    every: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> TracedArray:
    reducing = _Reducing(a, axis, out, keepdims, where)
    x = reducing.masked(reducing.a.astype(bool), every)
    return reducing.finished(
        reducing.apply(reductions.all_true if every else reductions.any_true, x)
    )


def _mean(
    skips_nans: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> TracedArray:
    reducing = _Reducing(a, axis, out, keepdims, where)
    a = (reducing.skip_nans() if skips_nans else reducing).a
    result, lanes = _float_types(a, dtype)
    if result.kind in "iub":  # NumPy truncates the quotient of an integer sum
        mean = _accumulated(False, skips_nans, a, axis, result, None, True, None, where)
        return reducing.finished((mean / reducing.count()).astype(result))
    return reducing.finished(reducing.mean(a.astype(lanes)).astype(result))


def _spread(
    is_root: bool,
    skips_nans: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> TracedArray:
    """From the distances to the mean, which lose nothing to a large offset."""
    reducing = _Reducing(a, axis, out, keepdims, where)
    a = (reducing.skip_nans() if skips_nans else reducing).a
    result, lanes = _float_types(a, dtype)
    if result.kind in "iub":
        raise TypeError(f"dtype must be a float type; got {result}")
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    x = a.astype(lanes)
    centre = reducing.mean(x) if mean is None else as_traced(a.trace_, mean).astype(lanes)
    distance = broadcast_to(x - centre, a.shape)
    freedom = (reducing.count() - (ddof if correction is None else correction)).astype(lanes)
    least = math.nan if skips_nans and a.tensor.dtype.is_float else 0
    variance = reducing.total(distance * distance) / np.where(freedom > 0, freedom, least)
    return reducing.finished((np.sqrt(variance) if is_root else variance).astype(result))


def _reduce_method(name: str, array: Any, axis: Any = 0, **options: Any) -> Any:
    return FUNCTIONS[name](array, axis, **options)


for _prefix, _skips_nans in ("", False), ("nan", True):
    FUNCTIONS[f"{_prefix}mean"] = partial(_mean, _skips_nans)
    for _function, _names in (
        (_accumulated, ("sum", "prod")),
        (_extreme, ("min", "max")),
        (_spread, ("var", "std")),
    ):
        for _variant, _name in enumerate(_names):
            FUNCTIONS[_prefix + _name] = partial(_function, bool(_variant), _skips_nans)

FUNCTIONS.update(
    {
        "all": partial(_truth, True),
        "amax": FUNCTIONS["max"],
        "amin": FUNCTIONS["min"],
        "any": partial(_truth, False),
        "argmax": partial(_position, True),
        "argmin": partial(_position, False),
        "nanargmax": partial(_position_of_number, True),
        "nanargmin": partial(_position_of_number, False),
        "add.reduce": partial(_reduce_method, "sum"),
        "fmax.reduce": partial(_reduce_method, "nanmax"),
        "fmin.reduce": partial(_reduce_method, "nanmin"),
        "logical_and.reduce": partial(_reduce_method, "all"),
        "logical_or.reduce": partial(_reduce_method, "any"),
        "maximum.reduce": partial(_reduce_method, "max"),
        "minimum.reduce": partial(_reduce_method, "min"),
        "multiply.reduce": partial(_reduce_method, "prod"),
    }
)


@implements("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return traced(a)[0].astype(bool).sum(axis, keepdims=keepdims)


@implements("ptp")
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements("average")
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = traced(a, weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[chosen := one_axis(axis, a.ndim)],):
            raise ValueError("weights must have a's shape, or the length of its axis")
        weights = weights[:, *(None,) * (a.ndim - 1 - chosen)]
    dtype = np.result_type(a.dtype, weights.dtype, *[_FLOAT64] * (a.dtype.kind in "iub"))
    weights = broadcast_to(weights.astype(dtype), a.shape)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@implements("vecdot")
def _vecdot(x1: Any, x2: Any, *, axis: Any = -1, keepdims: Any = False) -> Any:
    x1, x2 = (FUNCTIONS["moveaxis"](x, axis, -1) for x in traced(x1, x2))
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vecdot needs vectors of one length; got {x1.shape[-1]}, {x2.shape[-1]}")
    result = np.result_type(x1.dtype, x2.dtype)
    lanes = _FLOAT32 if result.kind not in "iub" and result.itemsize < 4 else result
    total = (x1.astype(lanes) * x2.astype(lanes)).sum(-1, lanes, keepdims=keepdims).astype(result)
    return np.moveaxis(total, -1, axis) if keepdims else total


@implements("dot", "inner")
def _dot(a: Any, b: Any) -> Any:
    a, b = traced(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim > 1:
        raise TraceError("a matrix product", MATRIX_PRODUCT)
    return _vecdot(a, b)


@implements("vdot")
def _vdot(a: Any, b: Any) -> Any:
    return _vecdot(*(x.ravel() for x in traced(a, b)))


@implements("vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    (x,) = traced(x)
    result, lanes = _float_types(x, None)
    size, over = abs(x.astype(lanes)), {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        norm = np.sqrt(np.square(x.astype(lanes)).sum(**over))
    elif ord in (math.inf, -math.inf):
        norm = size.max(**over, initial=0) if ord > 0 else size.min(**over)
    elif ord in (0, 1):
        norm = (size != 0 if ord == 0 else size).sum(**over)
    else:
        norm = (size**ord).sum(**over) ** (1 / ord)
    return norm.astype(result)


@implements("norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    (x,) = traced(x)
    axes = axes_in(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or (len(axes) == 2 and isinstance(ord, str) and ord in ("fro", "f")):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 1 or isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise TraceError(f"the norm of order {ord!r}", "use a vector's, or a matrix's of 1 or inf")
    sums = _vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)

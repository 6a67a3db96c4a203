"""jitgen's reductions for Dask arrays: each chunk is reduced by a kernel, in Dask's own tree."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import jitgen
from jitgen.runtime.ops.reduce import reductions
from jitgen.runtime.ops.reduce.arguments import AxisLike, as_axes
from jitgen.runtime.ops.reduce.plan import reduced_axes

try:
    import dask.array as da
    from dask.core import flatten
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jitgen.interop.dask needs Dask: pip install 'jitgen[dask]'", name=error.name
    ) from error

from jitgen.interop.dask_statistics import (
    SplitEvery,
    argmax,
    argmin,
    check_array,
    count_nonzero,
    in_tree,
    logsumexp,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
    std,
    var,
)
from jitgen.interop.dask_statistics import all as all
from jitgen.interop.dask_statistics import any as any

__all__ = [
    "argmax",
    "argmin",
    "count_nonzero",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanstd",
    "nansum",
    "nanvar",
    "prod",
    "std",
    "sum",
    "var",
    "vector_norm",
]

_SHRINK = 2.0**-64


def sum(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.sum`, lazily."""
    return _reduce("sum", a, axis, keepdims, split_every, dtype=dtype)


def mean(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.mean`, lazily. Chunk sizes may be unequal or unknown."""
    return _reduce("mean", a, axis, keepdims, split_every, dtype=dtype)


def prod(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.prod`, lazily. The products of chunks must be within float64's range."""
    return _reduce("prod", a, axis, keepdims, split_every, dtype=dtype)


def max(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.max`, lazily."""
    return _reduce("max", a, axis, keepdims, split_every)


def min(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.min`, lazily."""
    return _reduce("min", a, axis, keepdims, split_every)


def vector_norm(
    a: da.Array,
    *,
    axis: AxisLike = None,
    keepdims: bool = False,
    ord: float = 2,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.vector_norm`, lazily."""
    return _reduce("vector_norm", a, axis, keepdims, split_every, ord=ord)


@dataclass(frozen=True)
class _Partial:
    """The result of some chunks, with its reduced axes kept. Floats are float64."""

    terms: int
    value: NDArray[Any]  # for a mean, the sum; without terms, an array of only the right shape
    shrunk: NDArray[Any] | None = None  # for a mean, a fraction of the sum that cannot overflow


@dataclass(frozen=True)
class _Reduction:
    name: str
    options: dict[str, Any]
    dtype: np.dtype[Any]

    @property
    def exact(self) -> bool:
        return self.dtype.kind in "iub" or self.name in ("max", "min")

    def of_chunk(
        self, chunk: Any, axis: tuple[int, ...], keepdims: bool, computing_meta: bool = False
    ) -> Any:
        if computing_meta:  # Dask only wants to know what kind of array the chunks are
            return chunk
        terms = math.prod(chunk.shape[index] for index in axis)
        if not terms:
            return _Partial(0, jitgen.sum(chunk, axis, keepdims=True))
        options: dict[str, Any] = self.options | {"axis": axis, "keepdims": True}
        if self.name != "mean" or self.exact:
            return _Partial(terms, self._apply(chunk, options))
        total = self._apply(chunk, options | {"dtype": options["dtype"] or _float_for(chunk)})
        shrunk = total * _SHRINK
        if not np.isfinite(total).all():
            shrunk = jitgen.mean(chunk, **options, out_dtype=np.float64) * (terms * _SHRINK)
        return _Partial(terms, total, shrunk)

    def combine(self, nested: Any, axis: tuple[int, ...], keepdims: bool) -> _Partial:
        given: list[_Partial] = list(flatten([nested]))  # type: ignore[no-untyped-call]
        parts = [part for part in given if part.terms] or given[:1]
        if len(parts) == 1:
            return parts[0]
        options = self.options | {"axis": 0}
        value = self._apply(np.stack([part.value for part in parts]), options)
        shrunk = (
            None if parts[0].shrunk is None else jitgen.sum(np.array([p.shrunk for p in parts]), 0)
        )
        return _Partial(int(np.sum([part.terms for part in parts])), value, shrunk)

    def finish(self, nested: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
        whole = self.combine(nested, axis, keepdims)
        terms, value, shrunk = whole.terms, whole.value, whole.shrunk
        if not terms:  # the identity, NaN or an error, as for any empty array
            empty = np.empty((0, *value.shape), self.dtype)
            value = getattr(jitgen, self.name)(empty, axis=0, **self.options)
        elif shrunk is not None:
            value = np.where(np.isfinite(value), value / terms, shrunk / (terms * _SHRINK))
        elif self.name == "mean":
            value = value / terms
        with np.errstate(over="ignore"):
            result = np.asarray(value).astype(self.dtype)
        return (result if keepdims else result.squeeze(axis))[()]

    def _apply(self, array: Any, options: dict[str, Any]) -> Any:
        function = getattr(jitgen, "sum" if self.name == "mean" else self.name)
        return function(array, **options, out_dtype=None if self.exact else np.float64)


def _float_for(chunk: Any) -> type[np.float64] | None:
    return np.float64 if chunk.dtype.kind in "iub" else None


def _reduce(
    name: str, a: da.Array, axis: AxisLike, keepdims: bool, split_every: SplitEvery, **options: Any
) -> da.Array:
    check_array(a, name)
    rules = reductions.EUCLIDEAN_NORM if "ord" in options else getattr(reductions, name.upper())
    axes = reduced_axes(rules, as_axes(axis), a.ndim)
    # Reducing a sample checks the arguments now rather than on a worker, and gives the dtype.
    needs_elements = rules.if_empty is reductions.IfEmpty.RAISE
    empty = needs_elements and 0 in [a.shape[index] for index in axes]
    dtype = getattr(jitgen, name)(np.ones(0 if empty else 1, a.dtype), **options).dtype
    return in_tree(name, _Reduction(name, options, dtype), a, axes, keepdims, split_every)

"""The statistics that can be combined across Dask's chunks. `interop.dask` has their names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from numpy.typing import DTypeLike

import jitgen
from jitgen.runtime.ops.reduce import statistics
from jitgen.runtime.ops.reduce.arguments import AxisLike, as_axes, as_flag
from jitgen.runtime.ops.reduce.plan import reduced_axes
from jitgen.runtime.ops.reduce.reductions import MEAN

SplitEvery = int | dict[int, int] | None
Partial = tuple[Any, ...]  # arrays that keep the reduced axes


@dataclass(frozen=True)
class _Tree:
    """`merge` takes each array of some partial results, stacked in the order of their chunks."""

    lift: Callable[[Any, tuple[int, ...]], Partial]
    merge: Callable[..., Partial]
    result: Callable[..., Any]
    dtype: np.dtype[Any]

    def of_chunk(
        self, chunk: Any, axis: tuple[int, ...], keepdims: bool, computing_meta: bool = False
    ) -> Any:
        return chunk if computing_meta else self.lift(chunk, axis)

    def combine(self, nested: Any, axis: tuple[int, ...], keepdims: bool) -> Partial:
        parts = flatten([nested])  # type: ignore[no-untyped-call]
        return self.merge(*map(np.stack, zip(*parts)))

    def finish(self, nested: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
        with np.errstate(all="ignore"):
            result = np.asarray(self.result(*self.combine(nested, axis, True))).astype(self.dtype)
        return (result if keepdims else result.squeeze(axis))[()]


def check_array(a: Any, name: str) -> None:
    if not isinstance(a, da.Array):
        raise TypeError(f"a must be a Dask array; got {type(a).__name__}. Use jitgen.{name} for it")
    if np.ma.isMaskedArray(a._meta):
        raise TypeError(
            "a has masked chunks, whose mask would be ignored; use dask.array.ma.filled"
        )


def in_tree(
    name: str,
    steps: Any,
    a: da.Array,
    axes: tuple[int, ...],
    keepdims: bool,
    split_every: SplitEvery,
) -> da.Array:
    result: da.Array = da.reduction(  # type: ignore[no-untyped-call]
        a,
        steps.of_chunk,
        steps.finish,
        combine=steps.combine,
        axis=axes,
        keepdims=as_flag(keepdims),
        dtype=steps.dtype,
        split_every=split_every,
        name=f"jitgen-{name}",
        concatenate=False,
        meta=np.empty((0,) * a.ndim, steps.dtype),
    )
    return result


def _reduce(
    name: str,
    steps: tuple[Callable[..., Any], ...],
    a: da.Array,
    axis: AxisLike,
    keepdims: bool,
    split_every: SplitEvery,
    **options: Any,
) -> da.Array:
    check_array(a, name)
    axes = reduced_axes(MEAN, as_axes(axis), a.ndim)
    # Reducing a sample checks the arguments now rather than on a worker, and gives the dtype.
    sample = np.ones(0 if 0 in [a.shape[index] for index in axes] else 1, a.dtype)
    lift, merge, result = steps
    tree = _Tree(lift, merge, result, getattr(statistics, name)(sample, **options).dtype)
    return in_tree(name, tree, a, axes, keepdims, split_every)


def _first(value: Any, *_: Any) -> Any:
    return value


def _same(name: str, options: dict[str, Any], x: Any, axis: Any = 0) -> Partial:
    """A chunk's own statistic, or that of stacked ones, whose axis is then dropped."""
    function = getattr(statistics, name, None) or getattr(jitgen, name)
    return (function(x, axis, keepdims=axis != 0, **options),)


def _simple(name: str, merged_by: str, **options: Any) -> tuple[Callable[..., Any], ...]:
    return partial(_same, name, options), partial(_same, merged_by, options), _first


@jitgen.jit
def _moments(x: Any, axis: tuple[int, ...], skips_nans: bool) -> Partial:
    """The count, the mean, and the sum of squared distances from it."""
    x = x.astype(np.float64)
    over = {"axis": axis, "keepdims": True, "where": x == x if skips_nans else True}
    count = np.ones_like(x).sum(**over)
    mean = x.sum(**over) / count
    return count, mean, np.square(x - mean).sum(**over)


@jitgen.jit
def _merged_moments(counts: Any, means: Any, squares: Any) -> Partial:
    count, where = counts.sum(0), counts > 0
    mean = (counts * means).sum(0, where=where) / count
    return count, mean, (squares + counts * np.square(means - mean)).sum(0, where=where)


def _spread_from(name: str, ddof: float, count: Any, _mean: Any, squares: Any) -> Any:
    least = np.nan if name.startswith("nan") else 0
    variance = squares / np.where(count > ddof, count - ddof, least)
    return np.sqrt(variance) if name.endswith("std") else variance


def _spread(name: str, ddof: float) -> tuple[Callable[..., Any], ...]:
    lift = partial(_moments, skips_nans=name.startswith("nan"))
    return lift, _merged_moments, partial(_spread_from, name, ddof)


@jitgen.jit
def _sum_and_count(x: Any, axis: tuple[int, ...]) -> Partial:
    return np.nansum(x, axis, np.float64, keepdims=True), (x == x).sum(axis, keepdims=True)


def _sums(*stacks: Any) -> Partial:
    return tuple(jitgen.sum(stack, 0) for stack in stacks)


def _positions(name: str, x: Any, axis: tuple[int, ...]) -> Partial:
    """The extreme element, its index, and how many there are."""
    shape, length = [1 if n in axis else size for n, size in enumerate(x.shape)], x.shape[axis[0]]
    if not length:
        return np.zeros(shape, x.dtype), np.zeros(shape, np.int64), 0
    index = getattr(statistics, name)(x, axis[0], keepdims=True)
    return np.take_along_axis(x, index, axis[0]), index, length


def _merged_positions(name: str, values: Any, indices: Any, lengths: Any) -> Partial:
    if not lengths.any():
        return values[0], indices[0], 0
    values, indices, lengths = (each[lengths > 0] for each in (values, indices, lengths))
    best = getattr(statistics, name)(values, 0, keepdims=True)
    value, index = (np.take_along_axis(each, best, 0)[0] for each in (values, indices))
    return value, index + (lengths.cumsum() - lengths)[best[0]], lengths.sum()


def _index(_value: Any, index: Any, length: int) -> Any:
    if not length:
        raise ValueError("attempt to get the position of an extreme of an empty sequence")
    return index


def _position(
    name: str, a: da.Array, axis: int | None, keepdims: bool, split_every: SplitEvery
) -> da.Array:
    check_array(a, name)
    if isinstance(axis, tuple):
        raise TypeError(f"axis must be None or an integer; got {axis}")
    steps = partial(_positions, name), partial(_merged_positions, name), _index
    if axis is not None:
        return _reduce(name, steps, a, axis, keepdims, split_every)
    flat: Any = _reduce(name, steps, a.ravel(), 0, False, split_every)  # type: ignore[no-untyped-call]
    result: da.Array = flat.reshape((1,) * a.ndim) if keepdims else flat
    return result


def _nan_extreme(name: str, a: da.Array) -> tuple[Callable[..., Any], ...]:
    """A chunk may have no elements."""
    check_array(a, name)
    if a.dtype.kind not in "iub":
        return _simple(name, name, initial=np.nan)
    ends = (False, True) if a.dtype == bool else (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
    return _simple(name, name, initial=a.dtype.type(ends[name == "nanmin"]))


def var(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    ddof: float = 0,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.var`, lazily."""
    steps = _spread("var", ddof)
    return _reduce("var", steps, a, axis, keepdims, split_every, dtype=dtype, ddof=ddof)


def std(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    ddof: float = 0,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.std`, lazily."""
    steps = _spread("std", ddof)
    return _reduce("std", steps, a, axis, keepdims, split_every, dtype=dtype, ddof=ddof)


def nanvar(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    ddof: float = 0,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.nanvar`, lazily."""
    steps = _spread("nanvar", ddof)
    return _reduce("nanvar", steps, a, axis, keepdims, split_every, dtype=dtype, ddof=ddof)


def nanstd(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    ddof: float = 0,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.nanstd`, lazily."""
    steps = _spread("nanstd", ddof)
    return _reduce("nanstd", steps, a, axis, keepdims, split_every, dtype=dtype, ddof=ddof)


def nansum(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.nansum`, lazily."""
    check_array(a, "nansum")
    is_exact = np.dtype(a.dtype if dtype is None else dtype).kind in "iub"
    steps = _simple("nansum", "sum", dtype=dtype if is_exact else np.float64)
    return _reduce("nansum", steps, a, axis, keepdims, split_every, dtype=dtype)


def nanmean(
    a: da.Array,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
) -> da.Array:
    """`jitgen.nanmean`, lazily."""
    steps = _sum_and_count, _sums, np.divide
    return _reduce("nanmean", steps, a, axis, keepdims, split_every, dtype=dtype)


def nanmax(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.nanmax`, lazily."""
    return _reduce("nanmax", _nan_extreme("nanmax", a), a, axis, keepdims, split_every)


def nanmin(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.nanmin`, lazily."""
    return _reduce("nanmin", _nan_extreme("nanmin", a), a, axis, keepdims, split_every)


def argmax(
    a: da.Array, axis: int | None = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.argmax`, lazily."""
    return _position("argmax", a, axis, keepdims, split_every)


def argmin(
    a: da.Array, axis: int | None = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.argmin`, lazily."""
    return _position("argmin", a, axis, keepdims, split_every)


def any(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.any`, lazily."""
    return _reduce("any", _simple("any", "any"), a, axis, keepdims, split_every)


def all(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.all`, lazily."""
    return _reduce("all", _simple("all", "all"), a, axis, keepdims, split_every)


def count_nonzero(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.count_nonzero`, lazily."""
    return _reduce("count_nonzero", _simple("count_nonzero", "sum"), a, axis, keepdims, split_every)


def logsumexp(
    a: da.Array, axis: AxisLike = None, keepdims: bool = False, split_every: SplitEvery = None
) -> da.Array:
    """`jitgen.logsumexp`, lazily."""
    return _reduce("logsumexp", _simple("logsumexp", "logsumexp"), a, axis, keepdims, split_every)

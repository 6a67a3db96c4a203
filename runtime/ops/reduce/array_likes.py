"""Reading an array-like, unless NumPy would reduce it to other values than its elements give.

NumPy hands a reduction to an object that has its own: pandas skips NaN, for instance. No protocol
says whether an object does such a thing, so where it might, both answers are worked out.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgen.runtime.machine.arrays import Array, is_masked
from jitgen.runtime.ops.reduce.arguments import refuse_masked
from jitgen.runtime.ops.reduce.recipe import element_type

_NUMPY_HOOKS = "__array_function__", "__array_ufunc__", "__array_wrap__"
_HALF_EPSILON = 2.0**-7  # bfloat16's, which is above float16's


def elements_of(a: Any, function: Callable[..., Any], **options: Any) -> Array:
    """`np.asarray(a)`, for the reduction that NumPy's `function` does with these options."""
    refuse_masked(a, "a")
    given, name = type(a).__name__, function.__name__
    if _library(type(a)) == "dask" and hasattr(a, "compute"):
        a = a.compute()  # np.asarray would drop the mask of masked chunks
    elements = np.asarray(a)
    element_type(elements.dtype, "a's dtype")
    if _may_differ(a, elements, name, options["axis"]) and not _agrees(
        a, elements, function, options
    ):
        raise TypeError(
            f"the {name} of this {given} is not that of its elements, as when missing values are "
            "skipped; pass np.asarray(a) to reduce every element, or drop the missing ones first"
        )
    return elements


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _may_differ(a: Any, elements: Array, name: str, axis: Any) -> bool:
    """False for what is known to reduce as its elements do, which saves finding out."""
    libraries = {
        next((_library(cls) for cls in type(a).__mro__ if hook in vars(cls)), "unknown")
        for hook in (name, *_NUMPY_HOOKS)
        if hasattr(a, hook)
    }
    if libraries <= {"numpy", "torch"}:
        return is_masked(a)
    if libraries == {"pandas"}:
        dtypes = a.dtypes if elements.ndim == 2 else [a.dtype]
        plain = all(isinstance(dtype, np.dtype) for dtype in dtypes)
        plain &= elements.ndim == 1 or axis is not None  # pandas 2 sums each column for None
    else:
        plain = libraries == {"xarray"} and type(getattr(a, "data", None)) is np.ndarray
    return not plain or _has_nan(elements)


def _has_nan(elements: Array) -> bool:
    return elements.dtype.kind not in "iub" and bool(np.isnan(elements.max(initial=0)))


@np.errstate(all="ignore")
def _agrees(a: Any, elements: Array, function: Any, options: dict[str, Any]) -> bool:
    """Whether rounding explains any difference between NumPy's results for the two."""

    def reduced(array: Array) -> Array:
        return np.ravel(function(array, **options))

    try:
        plain = reduced(elements)
    except (TypeError, ValueError):  # such as a bad axis, which the caller reports
        return True
    try:
        own = function(a, **options)
    except Exception:  # its method lacks NumPy's arguments, and may have its own rule for gaps
        return not _has_nan(elements)
    if is_masked(own) and own.mask.any():
        return False
    try:
        own = np.ravel(np.asarray(own))
        if own.size != plain.size:
            return False
        if ((own == plain) | ((own != own) & (plain != plain))).all():
            return True
        own = own.astype(np.float64)
    except (TypeError, ValueError):  # it is not made of numbers
        return False
    if plain.dtype.kind in "iub" or function in (np.max, np.min):
        return False
    wide, terms = elements.astype(np.float64), elements.size // plain.size
    working = float(np.finfo(np.float64 if plain.itemsize == 8 else np.float32).eps)
    rounding = 4 * math.sqrt(terms) * working + _HALF_EPSILON * (plain.itemsize == 2)
    allowed = rounding * np.nan_to_num(reduced(abs(wide)))
    return bool(np.allclose(own, reduced(wide), 0, allowed, equal_nan=True))

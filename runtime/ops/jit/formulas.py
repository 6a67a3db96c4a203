"""NumPy's functions that are short formulas in those that can be traced already."""

import string
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from jitgen.dtypes import S64
from jitgen.expr.tracing import TraceError
from jitgen.runtime.ops.jit.stand_ins import (
    FUNCTIONS,
    StandIn,
    TracedArray,
    as_traced,
    implements,
    integer,
    traced,
)
from jitgen.runtime.ops.jit.views import along_axis, axes_in, one_axis

FUNCTIONS["isneginf"] = lambda x: np.isinf(x) & (x < 0)
FUNCTIONS["isposinf"] = lambda x: np.isinf(x) & (x > 0)


@implements("trace")
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return a.diagonal(offset, axis1, axis2).sum(-1)


@implements("allclose")
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.isclose(a, b, rtol, atol, equal_nan).all()


@implements("array_equal")
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = traced(a1, a2)
    if a.tensor.shape != b.tensor.shape:
        return False
    return ((a == b) | (a != a) & (b != b) if equal_nan else a == b).all()


@implements("polyval")
def _polyval(p: Any, x: Any) -> Any:
    """The coefficients have the dtype of an array of them."""
    trace = next(each.trace_ for each in (x, p, *p) if isinstance(each, StandIn))
    x, coefficients = as_traced(trace, x), [as_traced(trace, each) for each in p]
    dtype = np.result_type(x.dtype, *(each.dtype for each in coefficients))
    return reduce(lambda y, each: y * x + each, coefficients, np.zeros_like(x, dtype))


@implements("cross")
def _cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    a, b = (FUNCTIONS["moveaxis"](x, axis, 0) for x in traced(a, b))
    if (len(a), len(b)) != (3, 3):
        raise ValueError(f"cross needs vectors of 3 elements; got {len(a)} and {len(b)}")
    return np.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = traced(y, *(each for each in (x, dx) if isinstance(each, StandIn)))[0]
    chosen = one_axis(axis, y.ndim)
    if x is not None:
        x = as_traced(y.trace_, x)
        is_vector = x.ndim == 1
        dx = np.diff(x)[:, *[None] * (y.ndim - 1 - chosen)] if is_vector else np.diff(x, axis=axis)
    return (dx * (along_axis(y, chosen, 1) + along_axis(y, chosen, 0, -1)) / 2.0).sum(chosen)


@implements("gradient")
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = traced(f, *spacings)[0]
    f, axes = f if f.tensor.dtype.is_float else f.astype(np.float64), axes_in(axis, f.ndim)
    if any(getattr(each, "ndim", isinstance(each, list | tuple)) for each in spacings):
        raise TraceError("a gradient with uneven spacing", "pass a number for each axis")
    if len(spacings) not in (0, 1, len(axes)):
        raise TypeError(f"gradient takes one spacing, or one for each of {len(axes)} axes")

    def along(axis: int, step: Any) -> Any:
        if f.tensor.shape[axis] < 2:
            raise ValueError("a gradient needs at least 2 elements along each axis")
        part = partial(along_axis, f, axis)
        first, last = (part(1, 2) - part(0, 1)) / step, (part(-1) - part(-2, -1)) / step
        inner = (part(2) - part(0, -2)) / (2.0 * step)
        return np.concatenate([first, inner, last], axis, dtype=f.dtype)

    slopes = tuple(map(along, axes, (spacings or (1.0,)) * len(axes)))
    return slopes[0] if len(slopes) == 1 else slopes


def _triangle(keeps: Callable[..., Any], m: TracedArray, k: Any = 0) -> Any:
    rows, columns = (m.tensor.shape * 2)[-2:]
    diagonal = m.like(m.trace_.graph.counter((rows, columns), (-1, 1), S64, -integer(k)))
    return np.where(keeps(diagonal, 0), m, m.dtype.type(0))


FUNCTIONS["tril"] = partial(_triangle, np.less_equal)
FUNCTIONS["triu"] = partial(_triangle, np.greater_equal)


@implements("einsum")
def _einsum(subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    """One product of all the operands, and one sum, whatever `optimize` says."""
    if not isinstance(subscripts, str):
        raise TraceError("einsum with lists of axes", "give the subscripts as a string")
    arrays = traced(*operands)
    inputs, output = _subscripts(subscripts, [array.ndim for array in arrays])
    summed = sorted(set("".join(inputs)) - set(output))
    dtype = np.result_type(*(array.dtype for array in arrays))
    lanes = np.float32 if dtype.kind not in "iub" and dtype.itemsize < 4 else dtype
    factors = (_aligned(x, own, [*output, *summed]).astype(lanes) for x, own in zip(arrays, inputs))
    product = reduce(np.multiply, factors)
    axes = tuple(range(len(output), product.ndim))
    return (product.sum(axes, lanes) if axes else product).astype(dtype)


def _subscripts(text: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result. Digits stand for an ellipsis."""
    left, arrow, right = text.replace(" ", "").partition("->")
    terms, letters = left.split(","), Counter(left.replace("...", "").replace(",", ""))
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    dots = string.digits[: max(spare)]
    inputs = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare)]
    once = "".join(sorted(letter for letter, count in letters.items() if count == 1))
    output = right.replace("...", dots) if arrow else dots + once
    if (
        [*map(len, inputs)] != ranks
        or len(terms) != len(ranks)
        or not letters.keys() <= {*string.ascii_letters}
        or not {*dots} <= {*output} <= {*letters, *dots}
        or len({*output}) < len(output)
    ):
        raise ValueError(f"the subscripts {text!r} do not fit operands with {ranks} axes")
    return inputs, output


def _aligned(x: Any, own: str, letters: list[str]) -> Any:
    """The operand with an axis for each of the letters."""
    for letter in own:
        if own.count(letter) > 1:
            first, second = own.index(letter), own.rindex(letter)
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"the axes named {letter} differ in length; got shape {x.shape}")
            rest = own[:first] + own[first + 1 : second] + own[second + 1 :]
            return _aligned(x.diagonal(0, first, second), rest + letter, letters)
    x = x.transpose([own.index(letter) for letter in letters if letter in own])
    return x[tuple([slice(None) if letter in own else None for letter in letters])]

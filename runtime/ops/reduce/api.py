"""The public reductions, with NumPy's arguments."""

import numbers
import operator
import struct
from collections.abc import Sequence
from typing import Any, SupportsIndex

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.post_ops import accumulates
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import target
from jitgen.runtime.ops.post_ops import PostOp, broadcast_strides, check
from jitgen.runtime.ops.reduce.prepared import Axes, Placement, prepare, reduced_axes, result_shape
from jitgen.runtime.ops.reduce.recipe import NumpyType, Options, element_type, result_dtype

AxisLike = SupportsIndex | tuple[SupportsIndex, ...] | None

_NO_POST_OPS: Sequence[PostOp] = ()


def sum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.sum`, as accurate as pairwise summation on every axis."""
    return _reduce("sum", a, axis, dtype, out, keepdims, initial, out_dtype, post_ops)


def mean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.mean`. It is finite even where the sum would overflow."""
    return _reduce("mean", a, axis, dtype, out, keepdims, None, out_dtype, post_ops)


def prod(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.prod`. Only the result itself can overflow or underflow."""
    return _reduce("prod", a, axis, dtype, out, keepdims, initial, out_dtype, post_ops)


def max(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.max`. Any NaN makes its result NaN."""
    return _reduce("max", a, axis, None, out, keepdims, initial, out_dtype, post_ops)


def min(
    a: ArrayLike,
    axis: AxisLike = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    *,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.min`. Any NaN makes its result NaN."""
    return _reduce("min", a, axis, None, out, keepdims, initial, out_dtype, post_ops)


def vector_norm(
    a: ArrayLike,
    *,
    axis: AxisLike = None,
    keepdims: bool = False,
    ord: float = 2,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    post_ops: Sequence[PostOp] = _NO_POST_OPS,
) -> Any:
    """`numpy.linalg.vector_norm`, for a positive or infinite `ord`. Its powers never overflow."""
    if type(ord) is not int and not isinstance(ord, numbers.Real):
        raise TypeError(f"ord must be a positive number or inf; got {ord!r}")
    if not ord > 0:
        raise ValueError(f"ord must be a positive number or inf; got {ord!r}")
    return _reduce(
        "vector_norm", a, axis, None, out, keepdims, None, out_dtype, post_ops, float(ord)
    )


def _reduce(
    name: str,
    a: Any,
    axis: Any,
    dtype: DTypeLike | None,
    out: Array | None,
    keepdims: bool,
    initial: Any,
    out_dtype: DTypeLike | None,
    post_ops: Sequence[PostOp],
    order: float = 2.0,
) -> Any:
    if type(a) is not np.ndarray:
        a = _as_array(a, "a")
    if axis is not None and type(axis) is not int:
        axis = _as_axes(axis)
    if keepdims is not False and keepdims is not True:
        keepdims = _as_flag(keepdims)
    if dtype is out is initial is out_dtype is None and post_ops is _NO_POST_OPS and order == 2:
        return prepare(name, a.shape, a.strides, a.dtype, axis, keepdims, target()).run(a)

    chain, operands = check(post_ops, has_out=out is not None)
    dtype, out_dtype = _as_dtype(dtype, "dtype"), _as_dtype(out_dtype, "out_dtype")
    options = Options(order, dtype, initial is not None, chain, out_dtype)
    result = result_dtype(name, a.dtype, dtype)
    _check_conversion(result, options)
    shape = result_shape(a.shape, reduced_axes(name, axis, a.ndim), keepdims)
    if out is not None:
        options = _writing_to(out, shape, result, options)
    operand_strides = tuple([broadcast_strides(operand, shape) for operand in operands])
    start = 0 if initial is None else _as_scalar(initial, result)

    if dtype is not None and name == "mean" and not element_type(dtype, "dtype").is_float:
        # NumPy truncates the quotient of an integer sum. What is left is to finish each element.
        total = sum(a, axis, dtype, keepdims=keepdims)
        a = np.asarray(total / (a.size // (total.size or 1))).astype(dtype)
        name, axis = "max", ()
    elif dtype is not None and dtype.kind == "b":  # adding is "or", and multiplying is "and"
        a, start = a.astype(bool, copy=False), name == "prod" if initial is None else start
        name, options = "min" if name == "prod" else "max", options._replace(initial=True)

    if out is not None and accumulates(chain):  # a copy, as an overflow repeats the reduction
        operands += (np.array(out, np.float32),)
        operand_strides += (operands[-1].strides,)
    written = result if options.out_dtype is None else options.out_dtype
    direct = out is not None and out.dtype == written and not _overlaps(out, a, *operands)
    placement = Placement(out.strides if out is not None and direct else None, operand_strides)
    prepared = prepare(
        name, a.shape, a.strides, a.dtype, axis, keepdims, target(), options, placement
    )
    addresses = struct.pack(f"<{len(operands)}q", *map(address, operands))
    answer = prepared.run(a, out if direct else None, start, addresses)
    if out is None or direct:
        return answer
    np.copyto(out, answer, casting="unsafe")
    return out


def _as_array(value: Any, argument: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.isMaskedArray(value):
        raise TypeError(
            f"{argument} is a masked array, whose mask would be ignored; use numpy.ma, or "
            f"{argument}.filled(value)"
        )
    return np.asarray(value)


def _as_axes(axis: Any) -> Axes:
    many = isinstance(axis, tuple)
    for index in axis if many else (axis,):
        if type(index) is not int and (isinstance(index, bool) or not hasattr(index, "__index__")):
            raise TypeError(f"axis must be None, an integer or a tuple of integers; got {axis!r}")
    return tuple(map(operator.index, axis)) if many else operator.index(axis)


def _as_flag(keepdims: Any) -> bool:
    if not isinstance(keepdims, numbers.Integral | np.bool):
        raise TypeError(f"keepdims must be True or False; got {keepdims!r}")
    return bool(keepdims)


def _as_dtype(dtype: DTypeLike | None, argument: str) -> NumpyType | None:
    if dtype is None:
        return None
    try:
        understood = np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"{argument} must be a NumPy dtype such as float32; got {dtype!r}"
        ) from None
    element_type(understood, argument)
    if not understood.isnative:
        raise TypeError(f"{argument} must have the machine's byte order; got {understood}")
    return understood


def _as_scalar(initial: Any, dtype: NumpyType) -> Any:
    if np.ndim(initial) or not np.can_cast(np.asarray(initial).dtype, np.float64, "same_kind"):
        raise TypeError(f"initial must be a real number within 64 bits; got {initial!r}")
    try:
        return np.array(initial, dtype).item()
    except (OverflowError, ValueError):
        raise ValueError(f"initial must fit the result's dtype, {dtype}; got {initial!r}") from None


def _check_conversion(result: NumpyType, options: Options) -> None:
    if options.out_dtype is not None:
        if options.out_dtype.kind == "b":
            raise TypeError("out_dtype must be a float or integer type; got bool")
    elif options.chain and not (element_type(result, "dtype").is_float and result.itemsize <= 4):
        raise TypeError(
            f"post_ops compute in float32, which would lose digits of this {result} result; pass "
            "out_dtype to accept that"
        )


def _writing_to(out: Any, shape: tuple[int, ...], result: NumpyType, options: Options) -> Options:
    """Check `out`, and let a float one widen the arithmetic and take the result, as in NumPy."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array; got {type(out).__name__}")
    _as_array(out, "out")
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}; got {out.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writeable array")
    is_float = element_type(out.dtype, "out's dtype").is_float
    dtype = out.dtype if out.dtype.isnative else out.dtype.newbyteorder("=")
    if options.out_dtype is not None:
        if options.out_dtype != dtype:
            raise TypeError(f"out_dtype must agree with out's, {dtype}; got {options.out_dtype}")
        return options
    if not is_float:
        if options.chain:
            raise TypeError(f"out is {dtype}: pass out_dtype too, to round what post_ops give")
        return options
    integers = not element_type(result, "dtype").is_float
    widens = options.dtype is None and dtype != result and (integers or dtype.itemsize == 8)
    return options._replace(
        dtype=np.dtype(np.float64) if widens else options.dtype, out_dtype=dtype
    )


def _overlaps(out: Array, *inputs: Array) -> bool:
    return any(np.may_share_memory(out, array) for array in inputs)

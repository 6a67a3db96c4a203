"""A reduction that is checked and planned for arrays of one layout, and ready to run."""

import math
import struct
import warnings
from typing import Any, NamedTuple

import numpy as np

from jitgen.kernels.loops.reduce.config import FIRST_OPERAND
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.ops.post_ops import strides_over
from jitgen.runtime.ops.reduce.arguments import Axes, Shape
from jitgen.runtime.ops.reduce.geometry import Axis, Problem, dense_strides
from jitgen.runtime.ops.reduce.plan import Plan
from jitgen.runtime.ops.reduce.recipe import Options, recipe_for
from jitgen.runtime.ops.reduce.reductions import IfEmpty, NumpyType, Reduction


class Placement(NamedTuple):
    """The shapes and strides of the other arrays that a caller supplies."""

    out: tuple[Shape, Shape, NumpyType] | None = None
    out_overlaps: bool = False  # an array that is read
    operands: tuple[tuple[Shape, Shape], ...] = ()


_NO_OPTIONS, _NO_PLACEMENT = Options(), Placement()


class Prepared:
    def __init__(
        self,
        reduction: Reduction,
        shape: Shape,
        strides: Shape,
        dtype: NumpyType,
        axis: Axes,
        keepdims: bool,
        target: Target,
        options: Options = _NO_OPTIONS,
        placement: Placement = _NO_PLACEMENT,
    ) -> None:
        out_shape, out_strides, out_dtype = placement.out or (None, (), None)
        recipe = recipe_for(reduction, dtype, options, out_dtype)
        axes = reduced_axes(reduction, axis, len(shape))
        reduced = tuple(Axis(shape[index], (strides[index],)) for index in axes)
        kept = [
            Axis(1 if index in axes else length, (stride,))
            for index, (length, stride) in enumerate(zip(shape, strides))
            if keepdims or index not in axes
        ]
        self.shape = tuple(axis.length for axis in kept)
        if out_shape not in (None, self.shape):
            raise ValueError(f"out must have the result's shape, {self.shape}; got {out_shape}")
        empty = not math.prod(axis.length for axis in reduced)
        if empty and reduction.if_empty is IfEmpty.RAISE and not options.initial:
            raise ValueError(
                f"zero-size array to reduction operation {reduction.name} which has no identity: "
                f"a has shape {shape} and axis is {axis}; pass initial="
            )
        warns = empty and reduction.if_empty is IfEmpty.WARN
        self._warning = f"{reduction.name.capitalize()} of empty slice" if warns else None

        self.result_dtype, self.dtype = recipe.result, recipe.written
        self.writes_out = (
            out_dtype is not None and out_dtype == self.dtype and not placement.out_overlaps
        )
        if not self.writes_out:  # as in NumPy, a new result's axes keep their order in memory
            out_strides = tuple(dense_strides(kept, self.dtype.itemsize))
        order = sorted(range(len(kept)), key=lambda index: -out_strides[index])
        self._stored_shape = tuple(self.shape[index] for index in order)
        self._transposed = (
            None if order == sorted(order) else tuple(map(order.index, sorted(order)))
        )

        operands = [strides_over(self.shape, *operand) for operand in placement.operands]
        steps = zip((axis.stride for axis in kept), out_strides, *operands)
        origins = (0,) * (FIRST_OPERAND + len(operands))
        self._plan = Plan(
            Problem(tuple(map(Axis, self.shape, steps)), reduced, origins), recipe, target
        )
        passes = self._plan.passes
        self.only_pass = passes[0] if len(passes) == 1 and not empty else None

    def allocate(self) -> Array:
        result = arrays.empty(self._stored_shape, self.dtype)
        return result.transpose(self._transposed) if self._transposed else result

    def run(
        self,
        a: Array,
        out: Array | None = None,
        initial: float = 0,
        operands: tuple[Array, ...] = (),
    ) -> Any:
        if self._warning:
            warnings.warn(self._warning, RuntimeWarning, stacklevel=2)
        result = self.allocate() if out is None else out
        packed = struct.pack(f"<{len(operands)}q", *map(address, operands)) if operands else b""
        self._plan.run(address(a), address(result), initial, packed)
        return result if self.shape or out is not None else result[()]


prepare = cache.planned(Prepared)


def reduced_axes(reduction: Reduction, axis: Axes, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0 and axis in (0, -1) and reduction.scalars_have_axis:
        return ()
    given = axis if isinstance(axis, tuple) else (axis,)
    for index in given:
        if not -ndim <= index < ndim:
            raise np.exceptions.AxisError(index, ndim)
    axes = tuple(index % ndim for index in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once; got {axis}")
    return axes

"""The planner of a reduction: it checks a call's shapes, places the result and adds the passes."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import DType
from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import Axis, Shape, by_distance, empty_in_order, overlap, strides_over
from jitgen.runtime.ops.reduce.arguments import Axes
from jitgen.runtime.ops.reduce.geometry import Problem
from jitgen.runtime.ops.reduce.passes import Passes
from jitgen.runtime.ops.reduce.recipe import Options, element_type, recipe_for
from jitgen.runtime.ops.reduce.reductions import IfEmpty, Reduction

NO_OPTIONS = Options()

_WORD = np.dtype(np.int64)


def new_launch(reduction: Reduction, options: Options = NO_OPTIONS, attempt: int = 0) -> Launch:
    """It takes `a`, `axis`, `keepdims` and `out`, and with options also `initial` and operands."""
    return Launch(partial(_plan, reduction, options, attempt))


launch_for = cache.planned(new_launch)


def _plan(
    reduction: Reduction,
    options: Options,
    attempt: int,
    steps: Steps,
    a: View,
    axis: Axes,
    keepdims: bool,
    out: View | None,
    initial: View | None = None,
    *operands: View,
) -> Any:
    if out is not None:
        if not steps.is_writable(out):
            raise ValueError("out is read-only; pass a writeable array")
        element_type(out.dtype, "out's dtype")
    recipe = recipe_for(reduction, a.dtype, options, None if out is None else out.dtype)
    axes = reduced_axes(reduction, axis, a.ndim)
    reduced = tuple([Axis(a.shape[index], (a.strides[index],)) for index in axes])
    kept = [
        Axis(1 if index in axes else length, (stride,))
        for index, (length, stride) in enumerate(zip(a.shape, a.strides))
        if keepdims or index not in axes
    ]
    shape = tuple([axis.length for axis in kept])
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}; got {out.shape}")
    if not math.prod(axis.length for axis in reduced):
        if reduction.if_empty is IfEmpty.RAISE and initial is None:
            raise ValueError(
                f"zero-size array to reduction operation {reduction.name} which has no identity: "
                f"a has shape {a.shape} and axis is {axis}; pass initial="
            )
        if reduction.if_empty is IfEmpty.WARN:
            steps.before(
                warnings.warn, f"{reduction.name.capitalize()} of empty slice", RuntimeWarning
            )
    inputs = [_operand_strides(shape, operand.shape, operand.strides) for operand in operands]

    read = a, *operands
    if out is not None and out.dtype == recipe.written and not any(overlap(out, x) for x in read):
        result = out
    elif out is None and not shape:
        result = View(steps.table([0]), (), (), recipe.written)
    else:  # as in NumPy, a new result's axes keep their order in memory
        result = empty_in_order(steps, shape, by_distance(kept), recipe.written)
    if result.size:
        reducer, start = recipe.reducer(attempt), 0
        if initial is not None:
            start = steps.word(steps.dense(steps.before(_bits, initial, reducer.lanes), (), _WORD))
        strides = zip((axis.stride for axis in kept), result.strides, *inputs)
        origins = a.address, result.address, *(operand.address for operand in operands)
        problem = Problem(tuple(map(Axis, shape, strides)), reduced, origins)
        range_error = Passes(steps, start, problem.terms).run(problem, recipe, reducer)
        if reducer.range_errors:
            steps.retry_if(range_error, partial(_retry, reduction, options, attempt + 1))

    if out is not None and result is not out:
        steps.after(np.copyto, out, result, "unsafe")
    elif out is None and not shape:
        return steps.scalar(result.address, result.dtype)
    return out or result


def _retry(reduction: Reduction, options: Options, attempt: int, *arguments: Any) -> Any:
    return launch_for(reduction, options, attempt).run(*arguments)


def _bits(initial: Array, lanes: DType) -> Array:
    return np.array(int.from_bytes(lanes.encode(initial.item()), "little", signed=True), _WORD)


def reduced_axes(reduction: Reduction, axis: Axes, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0 and axis in (0, -1) and reduction.scalars_have_axis:
        return ()
    given = [int(index) for index in (axis if isinstance(axis, tuple) else (axis,))]
    for index in given:
        if not -ndim <= index < ndim:
            raise np.exceptions.AxisError(index, ndim)
    axes = tuple(index % ndim for index in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once; got {axis}")
    return axes


def _operand_strides(shape: Shape, own: Shape, strides: Shape) -> Shape:
    """A Binary operand's byte strides over a result of this shape: 0 where it repeats."""
    if (broadcast := strides_over(shape, own, strides)) is None:
        raise ValueError(
            f"post_ops has a Binary operand of shape {own}, which does not broadcast to the "
            f"result's shape {shape}"
        )
    return broadcast

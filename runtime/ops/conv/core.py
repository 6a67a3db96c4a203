"""The planner of a call: it checks shapes, finds the kernel, and places the arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import BF16, F16, F32, S8, S32, U8, DType
from jitgen.kernels.conv.config import ConvConfig, Layer, Path
from jitgen.kernels.conv.fusion import Fusion, with_residual
from jitgen.runtime.machine import cache, dispatch
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.steps import Steps, View, c_strides
from jitgen.runtime.machine.symbols import larger
from jitgen.runtime.ops.axes import Shape, overlap, strides_over
from jitgen.runtime.ops.checks import real_array, writable
from jitgen.runtime.ops.conv import checks
from jitgen.runtime.ops.conv.algorithms import with_best_algorithm
from jitgen.runtime.ops.conv.geometry import Dimension
from jitgen.runtime.ops.conv.paths import sliding_window, with_best_path
from jitgen.runtime.ops.conv.planning import ConvPlanner
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.post_ops import PostOp, operands_of

_LARGEST_RESULT = 2**56  # elements

# From a planner, and whether the call uses Toom-Cook: the address of the packed parameters.
Packer = Callable[[Steps, ConvPlanner, bool], int]


def arguments_of(
    x: ArrayLike,
    out: Array | None,
    residual: ArrayLike | None,
    pre_ops: Sequence[PostOp] = (),
    post_ops: Sequence[PostOp] = (),
) -> tuple[Any, ...]:
    """What a launch passes to `plan`. The ops have been `traced`."""
    if residual is not None:
        residual = np.asarray(real_array("residual", residual), np.float32)
    out = None if out is None else writable(out)
    operands = (operands_of(pre_ops), operands_of(post_ops)) if pre_ops or post_ops else ((), ())
    return real_array("x", x), out, residual, *operands


def plan(
    spec: ConvSpec,
    packer: Packer,
    steps: Steps,
    x: View,
    out: View | None,
    residual: View | None,
    before: Sequence[View],
    after: Sequence[View],
) -> View:
    """`packer` is called once everything has been checked."""
    shape = result_shape(spec, x.shape)
    if out is None and spec.post_ops.accumulates:
        raise ValueError("post_ops has an Accumulate, which adds to out; pass out=")
    for name, given in ("out", out), ("residual", residual):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} must have shape {shape}; got {given.shape}")
    if residual is not None:
        spec, after = spec._replace(post_ops=with_residual(spec.post_ops)), (residual, *after)
    source, source_last = readable(steps, spec, x, NUMPY_TYPES[operand_types(spec, x.dtype)[0]])
    result_last = spec.channels_last
    before, varies_before = _operands(steps, spec, "pre_ops", before, x.shape, source_last)
    after, varies_after = _operands(steps, spec, "post_ops", after, shape, result_last)
    layouts = source_last, result_last, varies_before, varies_after
    planner = planner_for(spec, x.dtype, out and out.dtype, *layouts, dispatch.target())

    dtype = NUMPY_TYPES[planner.config.result]
    if out is not None and _can_write(steps, out, dtype, [source, *before], after):
        result = out
    elif out is not None and spec.post_ops.accumulates:
        result = steps.converted(out, dtype)
    else:
        result = steps.aligned_empty(shape, dtype)
    if result.size:
        dense = result._replace(strides=c_strides(shape, dtype.itemsize))
        views = [by_pixel(spec, view) for view in (source, *before, dense, *after)]
        planner.run(steps, views, packer(steps, planner, planner.transforms(views[0].shape[1:-1])))
    if out is not None and result is not out:
        steps.after(np.copyto, out, result)
    return out or result


@cache.planned
def planner_for(
    spec: ConvSpec,
    x_dtype: np.dtype[Any],
    out_dtype: np.dtype[Any] | None,
    source_last: bool,
    result_last: bool,
    varies_before: tuple[bool, ...],
    varies_after: tuple[bool, ...],
    target: dispatch.Target,
) -> ConvPlanner:
    """The `varies` are those of `Fusion`, for the pre-ops' and the post-ops' operands."""
    dimensions = spec.dimensions
    source, weights = operand_types(spec, x_dtype)
    depth, columns = (channels // spec.groups for channels in spec.channels)
    layer = Layer(spec.groups, depth, columns, weights, source == S8)
    as_is = source == weights == F32 and not spec.pre_ops
    layer = with_best_path(layer, dimensions, target.isa, as_is, source_last)
    if spec.channels[0] == 1 and layer.path is not Path.PLANAR and not varies_before:
        source_last = True  # one channel needs no transposing
    if spec.algorithm == "auto":
        layer = with_best_algorithm(layer, dimensions, target.isa, spec.error_bound)
    needs_floats = spec.biased or spec.scaled or bool(spec.post_ops)
    if weights == S8:
        _check_sums_fit(layer, dimensions)
        usual = F32 if needs_floats else S32
    else:
        usual = source if source == weights else F32
    result = _result_type(spec.out_dtype, out_dtype) or usual
    config = ConvConfig(
        layer,
        len(dimensions),
        spec.transposed,
        source,
        result,
        source_last,
        result_last,
        spec.scaled or (weights == S8 and (needs_floats or result != S32)),
        spec.padding_mode if any(d.before or d.after for d in dimensions) else "zeros",
        Fusion(spec.pre_ops, varies_before),
        Fusion(spec.post_ops, varies_after),
        pointwise=all(d._replace(dilation=1) == Dimension() for d in dimensions),
        window=sliding_window(layer, dimensions[-1]),
    )
    return ConvPlanner(config, dimensions, target)


def result_shape(spec: ConvSpec, x_shape: Shape) -> Shape:
    dimensions, (inputs, channels) = spec.dimensions, spec.channels
    rank = len(dimensions)
    if len(x_shape) not in (rank + 1, rank + 2):
        raise ValueError(
            f"x must have {rank + 2} axes, or {rank + 1} without a batch, for weight of shape "
            f"{spec.weight_shape}; got shape {x_shape}"
        )
    batch, image = x_shape[: -rank - 1], x_shape[-rank - 1 :]
    given, size = (image[-1], image[:-1]) if spec.channels_last else (image[0], image[1:])
    if given != inputs:
        raise ValueError(
            f"x must have {inputs} channels, as weight of shape {spec.weight_shape} says; got "
            f"shape {x_shape} with channels_last={spec.channels_last}"
        )
    if any(length < 1 for length in size):
        raise ValueError(f"x must have at least one pixel along each axis; got shape {x_shape}")
    outputs = tuple([d.outputs(length) for d, length in zip(dimensions, size)])
    if any(length < 1 for length in outputs):
        raise ValueError(
            f"padding {spec.options.padding} leaves an output of size {outputs} from x of shape "
            f"{x_shape} and a kernel of {spec.weight_shape[2:]}; each size must be at least 1"
        )
    if spec.padding_mode in ("reflect", "circular"):
        spare = spec.padding_mode == "reflect"
        if any(max(d.before, d.after) + spare > length for d, length in zip(dimensions, size)):
            raise ValueError(
                f"{spec.padding_mode} padding must be {'less than' if spare else 'at most'} the "
                f"input's size; got padding {spec.options.padding} for x of shape {x_shape}"
            )
    shape = (*batch, *outputs, channels) if spec.channels_last else (*batch, channels, *outputs)
    if math.prod(outputs) * channels * larger(1, math.prod(batch)) > _LARGEST_RESULT:
        raise ValueError(
            f"stride, padding and dilation give a result of shape {shape}, which is too large"
        )
    return shape


def operand_types(spec: ConvSpec, x: np.dtype[Any]) -> tuple[DType, DType]:
    """The types that the kernel reads. Whatever has no path of its own becomes float32."""
    source, weights = checks.kernel_type(x), checks.kernel_type(spec.weight_dtype)
    if source in (U8, S8) and weights == S8 and not spec.pre_ops:
        return source, S8
    return source if source in (BF16, F16) else F32, weights if weights in (BF16, F16) else F32


def _result_type(asked: DType | None, out: np.dtype[Any] | None) -> DType | None:
    if out is None:
        return asked
    held = checks.result_type("out's dtype", out.newbyteorder("="))
    if asked not in (None, held):
        raise TypeError(f"out has dtype {out}, but out_dtype is {asked and asked.numpy_name}")
    return held


def _check_sums_fit(layer: Layer, dimensions: Sequence[Dimension]) -> None:
    products = layer.depth * math.prod(d.phase_taps for d in dimensions)
    most = S32.limits[1] // (128 * (128 if layer.signed else 255))
    if products > most:
        raise ValueError(
            f"weight gives each output {products} int8 products, and int32 is sure to hold only "
            f"{most}; use float weights"
        )


def by_pixel(spec: ConvSpec, view: View) -> View:
    """The view as `(N, *size, C)`."""
    if view.ndim == spec.rank + 1:
        view = View(view.address, (1, *view.shape), (0, *view.strides), view.dtype)
    return view if spec.channels_last else view.transposed([0, *range(2, view.ndim), 1])


def readable(steps: Steps, spec: ConvSpec, x: View, dtype: np.dtype[Any]) -> tuple[View, bool]:
    """The array or a copy, and whether it is contiguous along the channels or the last axis."""
    last = spec.channels_last
    for layout in (last, not last) if x.dtype == dtype else ():
        axis = _inner_axis(spec, layout)
        if x.strides[axis] == dtype.itemsize or (layout == last and x.shape[axis] == 1):
            strides = [*x.strides]
            strides[axis] = dtype.itemsize
            return x._replace(strides=tuple(strides)), layout
    return steps.converted(x, dtype), last


def _inner_axis(spec: ConvSpec, last: bool) -> int:
    """The one that is innermost in memory, if the channels are `last` there or not."""
    return -1 if last == spec.channels_last else -2 if spec.channels_last else -spec.rank - 1


def _operands(
    steps: Steps, spec: ConvSpec, name: str, operands: Sequence[View], shape: Shape, last: bool
) -> tuple[list[View], tuple[bool, ...]]:
    """Operands broadcast to a shape, and whether each varies along the innermost axis."""
    axis, result = _inner_axis(spec, last), []
    for operand in operands:
        if (strides := strides_over(shape, operand.shape, operand.strides)) is None:
            raise ValueError(
                f"{name} has an operand of shape {operand.shape}, which does not broadcast "
                f"to shape {shape}"
            )
        if strides[axis] not in (0, operand.dtype.itemsize):
            order = [*range(operand.ndim)]
            order[axis], order[-1] = order[-1], order[axis]
            swapped = operand.transposed(order)
            swapped = swapped._replace(array=steps.before(np.swapaxes, operand, axis, -1))
            operand = steps.converted(swapped, operand.dtype).transposed(order)
            strides = strides_over(shape, operand.shape, operand.strides) or ()
        if operand.shape == shape and shape[axis] == 1:  # it takes the kernel of longer ones
            adjacent = [*strides]
            adjacent[axis] = operand.dtype.itemsize
            strides = tuple(adjacent)
        result.append(View(operand.address, shape, strides, operand.dtype))
    return result, tuple([view.strides[axis] != 0 for view in result])


def _can_write(
    steps: Steps, out: View, dtype: np.dtype[Any], read: Sequence[View], after: Sequence[View]
) -> bool:
    """A post-op's operand may be `out` itself, as each element is read before it is written."""
    if not steps.is_writable(out) or out.dtype != dtype or not out.is_dense:
        return False
    own = out.address, strides_over(out.shape, out.shape, out.strides)
    others = [*read, *(view for view in after if (view.address, view.strides) != own)]
    return not any(overlap(out, view) for view in others)

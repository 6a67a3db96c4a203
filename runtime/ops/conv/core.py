"""The stateless core: a checked spec, packed weights and an input in; the result out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import BF16, F16, F32, S8, S32, U8, DType
from jitgen.kernels.conv.arguments import COUNTER_BYTES, View
from jitgen.kernels.conv.config import ConvConfig, Layer
from jitgen.kernels.conv.fusion import Fusion, with_residual
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.ops import post_ops
from jitgen.runtime.ops.checks import real_array, writable
from jitgen.runtime.ops.conv import checks, planning
from jitgen.runtime.ops.conv.algorithms import with_best_algorithm
from jitgen.runtime.ops.conv.geometry import Dimension
from jitgen.runtime.ops.conv.paths import with_best_path
from jitgen.runtime.ops.conv.planning import ConvPlan, ConvPlanner
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.post_ops import Binary, PostOp

_LARGEST_RESULT = 2**56  # elements


class Operands(NamedTuple):
    """Of the binary pre-ops and post-ops."""

    before: Sequence[Array] = ()
    after: Sequence[Array] = ()
    residual: Array | None = None


def operands_of(
    pre_ops: Sequence[PostOp], post_ops: Sequence[PostOp], residual: ArrayLike | None
) -> Operands:
    before, after = (
        [np.asarray(op.operand, np.float32) for op in ops if isinstance(op, Binary)]
        for ops in (pre_ops, post_ops)
    )
    added = None if residual is None else np.asarray(real_array("residual", residual), np.float32)
    return Operands(before, after, added)


# From a planner, and whether the call uses Toom-Cook: the buffer of packed parameters.
Packer = Callable[[ConvPlanner, bool], Array]


def run(spec: ConvSpec, operands: Operands, packer: Packer, x: Array, out: Any) -> Array:
    """`packer` is called once everything has been checked."""
    rank = len(spec.weight_shape) - 2
    inputs, shape = _shapes(spec, x.shape)
    if out is None and spec.post_ops.accumulates:
        raise ValueError("post_ops has an Accumulate, which adds to out; pass out=")
    out_dtype = None if out is None else writable(out).dtype
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {out.shape}")
    if (residual := operands.residual) is not None:
        if residual.shape != shape:
            raise ValueError(f"residual must have shape {shape}; got {residual.shape}")
        spec = spec._replace(post_ops=with_residual(spec.post_ops))
        operands = operands._replace(after=[residual, *operands.after])
    source, source_last = _in_either_layout(x, rank, spec.channels_last)
    result_last = _is_last(shape, rank, spec.channels_last)
    before, varies_before = _operands(spec, "pre_ops", operands.before, x.shape, source_last)
    after, varies_after = _operands(spec, "post_ops", operands.after, shape, result_last)
    planner = planner_for(
        spec,
        x.dtype,
        out_dtype,
        source_last,
        result_last,
        varies_before,
        varies_after,
        dispatch.target(),
    )
    if source.dtype != NUMPY_TYPES[planner.config.source]:
        source = source.astype(NUMPY_TYPES[planner.config.source])

    in_place = out is not None and out.flags.c_contiguous and out.dtype.isnative
    if in_place:
        read = source, *before, *(operand for operand in after if operand is not out)
        in_place = not any(np.may_share_memory(out, array) for array in read)
    result: Array = (
        out if in_place else arrays.aligned_empty(shape, NUMPY_TYPES[planner.config.result])
    )
    if not in_place and spec.post_ops.accumulates:
        result[...] = out
    if result.size:
        weights = planner.weights.addresses(
            arrays.address(packer(planner, planner.transforms(inputs)))
        )
        views = [
            _view(spec, source, source.strides),
            *[_view(spec, each, post_ops.broadcast_strides(each, x.shape)) for each in before],
            _view(spec, result, result.strides),
            *[_view(spec, each, post_ops.broadcast_strides(each, shape)) for each in after],
        ]
        _execute(planner, planner.plan(inputs, views, weights, threads.usable()))
    if out is None:
        return result
    if not in_place:
        out[...] = result
    return out  # type: ignore[no-any-return]


def _execute(planner: ConvPlanner, plan: ConvPlan) -> None:
    function, members = planner.function, plan.threads
    scratch = arrays.take_scratch(members * (COUNTER_BYTES + plan.scratch_bytes))
    counters, records = arrays.address(scratch), np.array(plan.records, np.int64).tobytes()
    own = range(counters + members * COUNTER_BYTES, 2**63, plan.scratch_bytes)
    together = members * max(1, plan.items * planning.SLICE_COST // plan.cost)
    for first in range(0, plan.items, together):
        scratch[: members * COUNTER_BYTES] = 0
        shared = members, first, min(together, plan.items - first), counters
        tasks = [
            function.pack(member, *shared, own[member], *plan.arguments[6:]) + records
            for member in range(members)
        ]
        threads.run(function, tasks)
    arrays.return_scratch(scratch)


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
    source, weights = _operand_types(x_dtype, spec.weight_dtype, bool(spec.pre_ops))
    depth, columns = (channels // spec.groups for channels in spec.channels)
    layer = Layer(spec.groups, depth, columns, weights, source == S8)
    layer = with_best_path(layer, dimensions, target.isa)
    if spec.algorithm == "auto":
        layer = with_best_algorithm(layer, dimensions, target.isa, spec.precision)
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
    )
    return ConvPlanner(config, dimensions, target)


def _shapes(spec: ConvSpec, x_shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch followed by the input's size, and the result's shape."""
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
    if math.prod(outputs) * channels * max((1, *batch)) > _LARGEST_RESULT:
        raise ValueError(
            f"stride, padding and dilation give a result of shape {shape}, which is too large"
        )
    return (math.prod(batch), *size), shape


def _operand_types(x: np.dtype[Any], weight: np.dtype[Any], pre_ops: bool) -> tuple[DType, DType]:
    """The types that the kernel reads. Whatever has no path of its own becomes float32."""
    source, weights = checks.kernel_type(x), checks.kernel_type(weight)
    if source in (U8, S8) and weights == S8 and not pre_ops:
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


def _in_either_layout(x: Array, rank: int, channels_last: bool) -> tuple[Array, bool]:
    """The input, contiguous in some layout, and whether its channels are last in memory."""
    if not x.flags.c_contiguous:
        axes = (-1, -rank - 1) if channels_last else (-rank - 1, -1)
        if np.moveaxis(x, *axes).flags.c_contiguous:
            return x, not channels_last
        x = np.ascontiguousarray(x)
    return x, _is_last(x.shape, rank, channels_last)


def _is_last(shape: tuple[int, ...], rank: int, channels_last: bool) -> bool:
    """With one pixel the two layouts are the same, and adjacent channels need no transposing."""
    return channels_last or math.prod(shape[-rank:]) == 1


def _operands(
    spec: ConvSpec, name: str, operands: Sequence[Array], shape: tuple[int, ...], last: bool
) -> tuple[list[Array], tuple[bool, ...]]:
    """Operands that are contiguous or repeat along the innermost axis, and which of the two."""
    rank, result, varies = len(spec.weight_shape) - 2, [], []
    axis = -1 if last == spec.channels_last else -2 if spec.channels_last else -rank - 1
    for operand in operands:
        try:
            step = np.broadcast_to(operand, shape).strides[axis] * (shape[axis] > 1)
        except ValueError:
            raise ValueError(
                f"{name} has a Binary operand of shape {operand.shape}, which does not broadcast "
                f"to shape {shape}"
            ) from None
        if step not in (0, 4):
            operand = np.moveaxis(np.ascontiguousarray(np.moveaxis(operand, axis, -1)), -1, axis)
        result.append(operand)
        varies.append(step != 0)
    return result, tuple(varies)


def _view(spec: ConvSpec, array: Array, steps: Sequence[int]) -> View:
    along = [0] * (len(spec.weight_shape) - len(steps)) + [*steps]  # the batch may be left out
    return View(arrays.address(array), along.pop(-1 if spec.channels_last else 1), *along)

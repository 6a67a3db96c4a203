"""The stateless core: checked parameters, packed weights and an input in; the result out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgen.asm.arguments import layout
from jitgen.dtypes import BF16, F16, F32, S8, S32, U8, DType
from jitgen.expr.post_ops import PostOpGraph
from jitgen.kernels.conv.blocks import SHARE_BYTES, Operand, Share
from jitgen.kernels.conv.config import ConvConfig, Layer, Shape, shape_for
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.ops import post_ops
from jitgen.runtime.ops.checks import writable
from jitgen.runtime.ops.conv import checks, planning
from jitgen.runtime.ops.conv.geometry import Dimension, Options
from jitgen.runtime.ops.conv.paths import with_best_path
from jitgen.runtime.ops.conv.planning import Plan

_LARGEST_RESULT = 2**56  # elements

_write_share = layout(Share).pack_into


class Spec(NamedTuple):
    """Everything about a convolution but its arrays."""

    weight_shape: tuple[int, ...]
    weight_dtype: np.dtype[Any]
    groups: int
    options: Options
    channels_last: bool
    biased: bool
    scaled: bool
    out_dtype: DType | None
    post_ops: PostOpGraph


class Parameters(NamedTuple):
    bias: Array  # float32, for each output channel
    scales: Array
    operands: Sequence[Array]  # of the binary post-ops


class Prepared(NamedTuple):
    """A spec met with an input's shape and type."""

    shape: Shape
    source_dtype: np.dtype[Any]
    result_dtype: np.dtype[Any]
    result_shape: tuple[int, ...]
    plan: Plan | None  # None for an empty batch


Packer = Callable[[Shape], Array]


def run(spec: Spec, parameters: Parameters, packer: Packer, x: Array, out: Any) -> Array:
    """`packer` gives the packed weights, once everything has been checked."""
    rank = len(spec.weight_shape) - 2
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"x must have {rank + 2} axes, or {rank + 1} without a batch, for weight of shape "
            f"{spec.weight_shape}; got shape {x.shape}"
        )
    if out is None and spec.post_ops.accumulates:
        raise ValueError("post_ops has an Accumulate, which adds to out; pass out=")
    out_dtype = None if out is None else writable(out).dtype
    source, source_last = _in_either_layout(x, rank, spec.channels_last)
    operands = [_along_last_axis(operand) for operand in parameters.operands]
    varies = tuple([operand.ndim > 0 and operand.shape[-1] > 1 for operand in operands])
    prepared = _prepare(
        spec, x.shape, x.dtype, source_last, out_dtype, varies, dispatch.target(), threads.usable()
    )
    shape = prepared.result_shape
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {out.shape}")
    records = b"".join([_record(operand, shape, spec) for operand in operands])
    if source.dtype != prepared.source_dtype:
        source = source.astype(prepared.source_dtype)

    in_place = out is not None and out.flags.c_contiguous and out.dtype.isnative
    if in_place:
        read = source, parameters.bias, parameters.scales, *operands
        in_place = not any(np.may_share_memory(out, array) for array in read)
    result: Array = out if in_place else arrays.aligned_empty(shape, prepared.result_dtype)
    if not in_place and spec.post_ops.accumulates:
        result[...] = out
    if prepared.plan:
        weights = packer(prepared.shape)
        _execute(prepared.plan, (source, result, weights, *parameters[:2]), records)
    if out is None:
        return result
    if not in_place:
        out[...] = result
    return out  # type: ignore[no-any-return]


def _execute(plan: Plan, operands: Sequence[Array], records: bytes) -> None:
    function, members = plan.function, plan.threads
    scratch = arrays.take_scratch(members * (SHARE_BYTES + plan.scratch_bytes))
    shares = arrays.address(scratch)
    addresses, description = [*map(arrays.address, operands)], plan.description + records
    own = range(shares + members * SHARE_BYTES, 2**63, plan.scratch_bytes)
    tasks = [
        function.pack(*addresses, own[member], shares, members, member) + description
        for member in range(members)
    ]
    for first in range(0, plan.items, plan.round_items):
        count = min(plan.round_items, plan.items - first)
        for member in range(members):
            start, stop = count * member // members, count * (member + 1) // members
            _write_share(scratch.data, member * SHARE_BYTES, first + start, first + stop)
        threads.run(function, tasks)
    arrays.return_scratch(scratch)


@cache.planned
def _prepare(
    spec: Spec,
    x_shape: tuple[int, ...],
    x_dtype: np.dtype[Any],
    source_last: bool,
    out_dtype: np.dtype[Any] | None,
    operands_vary: tuple[bool, ...],
    target: dispatch.Target,
    thread_count: int,
) -> Prepared:
    inputs, columns, *kernel = spec.weight_shape
    rank, channels = len(kernel), columns * spec.groups
    batch, image = x_shape[: -rank - 1], x_shape[-rank - 1 :]
    given, size = (image[-1], image[:-1]) if spec.channels_last else (image[0], image[1:])
    if given != inputs:
        raise ValueError(
            f"x must have {inputs} channels, as weight of shape {spec.weight_shape} says; got "
            f"shape {x_shape} with channels_last={spec.channels_last}"
        )
    if 0 in size:
        raise ValueError(f"x must have at least one pixel along each axis; got shape {x_shape}")
    dimensions = spec.options.dimensions(size, kernel)
    outputs = tuple(dimension.outputs for dimension in dimensions)
    if min(outputs) < 1:
        raise ValueError(
            f"padding {spec.options.padding} leaves an output of size {outputs} from x of shape "
            f"{x_shape}; each size must be at least 1"
        )
    shape = (*batch, *outputs, channels) if spec.channels_last else (*batch, channels, *outputs)
    if math.prod(outputs) * channels * max((1, *batch)) > _LARGEST_RESULT:
        raise ValueError(f"stride and dilation give a result of shape {shape}, which is too large")

    source, weights = _operand_types(x_dtype, spec.weight_dtype)
    layer = Layer(spec.groups, inputs // spec.groups, columns, weights, source == S8)
    layer = with_best_path(layer, dimensions, target.isa)
    needs_floats = spec.biased or spec.scaled or bool(spec.post_ops)
    if weights == S8:
        _check_sums_fit(layer, dimensions)
        usual = F32 if needs_floats else S32
    else:
        usual = source if source == weights else F32
    result = _result_type(spec.out_dtype, out_dtype) or usual
    scaled = spec.scaled or (weights == S8 and (needs_floats or result != S32))
    config = ConvConfig(
        layer,
        rank,
        source,
        result,
        source_last,
        spec.channels_last,
        scaled,
        spec.post_ops,
        operands_vary,
    )
    images, steps, plan = math.prod(batch), shape_for(config, target.isa), None
    if images:
        plan = planning.plan(steps, [Dimension(images, images), *dimensions], target, thread_count)
    dtypes = NUMPY_TYPES[source], NUMPY_TYPES[result]
    return Prepared(steps, *dtypes, shape, plan)


def _operand_types(x: np.dtype[Any], weight: np.dtype[Any]) -> tuple[DType, DType]:
    """The types that the kernel reads. Whatever has no path of its own becomes float32."""
    source, weights = checks.kernel_type(x), checks.kernel_type(weight)
    if source in (U8, S8) and weights == S8:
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
    products = layer.depth * math.prod(-(-d.taps // d.tap_period) for d in dimensions)
    most = S32.limits[1] // (128 * (128 if layer.signed else 255))
    if products > most:
        raise ValueError(
            f"weight gives each output {products} int8 products, and int32 is sure to hold only "
            f"{most}; use float weights"
        )


def _in_either_layout(x: Array, rank: int, channels_last: bool) -> tuple[Array, bool]:
    """The input, contiguous, and whether its channels are last in memory."""
    if not x.flags.c_contiguous:
        axes = (-1, -rank - 1) if channels_last else (-rank - 1, -1)
        if (moved := np.moveaxis(x, *axes)).flags.c_contiguous:
            x, channels_last = moved, not channels_last
        else:
            x = np.ascontiguousarray(x)
    # With one pixel the two layouts are the same, and adjacent channels need no staging.
    return x, channels_last or math.prod(x.shape[-rank:]) == 1


def _along_last_axis(operand: Array) -> Array:
    """The operand, with its last axis either adjacent in memory or of length 1."""
    if not operand.ndim or operand.strides[-1] == operand.itemsize or operand.shape[-1] <= 1:
        return operand
    return np.ascontiguousarray(operand)


def _record(operand: Array, shape: tuple[int, ...], spec: Spec) -> bytes:
    steps = list(post_ops.broadcast_strides(operand, shape))
    steps = [0] * (len(spec.weight_shape) - len(steps)) + steps  # the batch may be left out
    channel_step = steps.pop(-1 if spec.channels_last else 1)
    return layout(Operand).pack(*Operand(arrays.address(operand), channel_step, *steps))

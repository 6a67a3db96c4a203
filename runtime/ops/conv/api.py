"""The convolution functions, which pack their weights at each call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.conv import checks, core, geometry, specs
from jitgen.runtime.ops.conv.geometry import Padding, PerAxis
from jitgen.runtime.ops.conv.planning import ConvPlanner
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.conv.weights import Parameters
from jitgen.runtime.ops.post_ops import PostOp, traced


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    pre_ops: Sequence[PostOp] = (),
    residual: ArrayLike | None = None,
    post_ops: Sequence[PostOp] = (),
    algorithm: str = "auto",
    precision: str = "highest",
    out: Array | None = None,
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """A 1-D, 2-D or 3-D convolution, with the arguments of PyTorch's.

    `x` is `(N, C, *size)`, or `(N, *size, C)` with `channels_last`; `N` may be left out. `weight`
    is `(outputs, C / groups, *kernel)`. `padding` may be "same" or "valid", and each of its entries
    a `(before, after)` pair; it is added after `pre_ops`. The result is
    `post_ops(scale * sums + bias + residual)`, as `out_dtype`. The dtypes of `x` and `weight`
    choose float32, bfloat16, float16 or int8 arithmetic. `algorithm="direct"` rules out Toom-Cook.
    """
    weight = specs.checked_weight(weight)
    pre_ops, post_ops = traced(pre_ops, "pre_ops"), traced(post_ops)
    options = geometry.forward_options(weight.shape[2:], stride, padding, dilation)
    spec, parameters = specs.describe(
        *(weight, bias, groups, options),
        transposed=False,
        channels_last=channels_last,
        padding_mode=padding_mode,
        pre_ops=pre_ops,
        post_ops=post_ops,
        algorithm=algorithm,
        precision=precision,
        scale=scale,
        out_dtype=out_dtype,
    )
    return _run(spec, parameters, core.arguments_of(x, out, residual, pre_ops, post_ops))


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    channels_last: bool = False,
    pre_ops: Sequence[PostOp] = (),
    residual: ArrayLike | None = None,
    post_ops: Sequence[PostOp] = (),
    algorithm: str = "auto",
    precision: str = "highest",
    out: Array | None = None,
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """A 1-D, 2-D or 3-D transposed convolution, with the arguments of PyTorch's.

    `weight` is `(C, outputs / groups, *kernel)`. Each entry of `padding` may be a
    `(before, after)` pair. The other arguments are as for `conv`.
    """
    weight = specs.checked_weight(weight)
    pre_ops, post_ops = traced(pre_ops, "pre_ops"), traced(post_ops)
    options = geometry.options(weight.ndim - 2, stride, padding, output_padding, dilation)
    spec, parameters = specs.describe(
        *(weight, bias, groups, options),
        transposed=True,
        channels_last=channels_last,
        pre_ops=pre_ops,
        post_ops=post_ops,
        algorithm=algorithm,
        precision=precision,
        scale=scale,
        out_dtype=out_dtype,
    )
    return _run(spec, parameters, core.arguments_of(x, out, residual, pre_ops, post_ops))


def conv_backward_data(
    input_shape: Sequence[int],
    weight: ArrayLike,
    grad_output: ArrayLike,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    algorithm: str = "auto",
    precision: str = "highest",
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """A convolution's gradient with respect to its input, as `torch.nn.grad.convNd_input`.

    `weight` is the forward convolution's: `(outputs, inputs / groups, *kernel)`. With
    `channels_last`, both `input_shape` and `grad_output` have their channels last.
    """
    weight, gradient = specs.checked_weight(weight), real_array("grad_output", grad_output)
    rank = weight.ndim - 2
    options = geometry.options(rank, stride, padding, 0, dilation)
    spec, parameters = specs.describe(
        *(weight, None, groups, options),
        transposed=True,
        channels_last=channels_last,
        algorithm=algorithm,
        precision=precision,
        scale=scale,
        out_dtype=out_dtype,
    )
    shape, channels = checks.shape("input_shape", input_shape), spec.channels[1]
    channel_axis = len(shape) - (1 if channels_last else rank + 1)
    if len(shape) not in (rank + 1, rank + 2) or shape[channel_axis] != channels:
        raise ValueError(
            f"input_shape must have {rank} spatial axes and {channels} channels, as weight of "
            f"shape {weight.shape} in {groups} groups says; got {shape} with "
            f"channels_last={channels_last}"
        )
    batch, size = shape[: -rank - 1], shape[-rank - 1 : -1] if channels_last else shape[-rank:]
    # The forward pass leaves over what does not fill a stride: that is the output padding here.
    fits = [divmod(n - d.outputs(1), d.phases) for n, d in zip(size, spec.dimensions, strict=True)]
    forward = [strides + 1 for strides, _ in fits]
    if min(*forward, *size) < 1:
        raise ValueError(
            f"input_shape {shape} is empty or, once padded, smaller than the dilated kernel"
        )
    outputs = weight.shape[0]
    expected = (*batch, *forward, outputs) if channels_last else (*batch, outputs, *forward)
    if gradient.shape != expected:
        raise ValueError(
            f"grad_output must have shape {expected}, which the convolution makes of input_shape "
            f"{shape}; got {gradient.shape}"
        )
    options = options._replace(output_padding=tuple([rest for _, rest in fits]))
    return _run(spec._replace(options=options), parameters, core.arguments_of(gradient, None, None))


def _run(spec: ConvSpec, parameters: Parameters, arguments: tuple[Any, ...]) -> Array:
    return _launch_for(spec).run(tuple(parameters), *arguments)  # type: ignore[no-any-return]


@cache.planned
def _launch_for(spec: ConvSpec) -> Launch:
    return Launch(partial(_plan, spec))


def _plan(spec: ConvSpec, steps: Steps, parameters: tuple[Any, ...], *arguments: Any) -> View:
    def packer(steps: Steps, planner: ConvPlanner, transformed: bool) -> int:
        address = steps.scratch(planner.weights.nbytes(transformed=transformed))
        planner.weights.pack(steps, address, *parameters, transformed=transformed)
        return address

    return core.plan(spec, packer, steps, *arguments)

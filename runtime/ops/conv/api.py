"""`conv_transpose`, `ConvTranspose` and `conv_backward_data`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.kernels.conv.config import Layer, Shape, Tiling
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops import post_ops as post
from jitgen.runtime.ops.checks import flag, integer, real_array
from jitgen.runtime.ops.conv import checks, core, geometry, weights
from jitgen.runtime.ops.conv.core import Parameters, Spec
from jitgen.runtime.ops.post_ops import PostOp

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]

_MAX_TAPS = 2**22
_STATE_VERSION = 1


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
    post_ops: Sequence[PostOp] = (),
    out: Array | None = None,
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """A 1-D, 2-D or 3-D transposed convolution, with the arguments of PyTorch's.

    `x` is `(N, C, *size)`, or `(N, *size, C)` with `channels_last`; `N` may be left out. `weight`
    is `(C, outputs / groups, *kernel)`. Each entry of `padding` may be a `(before, after)` pair.
    The result is `post_ops(scale * sums + bias)`, as `out_dtype`. The dtypes of `x` and `weight`
    choose float32, bfloat16, float16 or int8 arithmetic.
    """
    weight = _checked_weight(weight)
    options = geometry.options(weight.ndim - 2, stride, padding, output_padding, dilation)
    spec, parameters = _describe(
        weight, bias, groups, options, channels_last, post_ops, scale, out_dtype
    )
    return _run_once(spec, parameters, weight, real_array("x", x), out)


class ConvTranspose:
    """`conv_transpose` with its weights copied, and packed once for each ISA that it meets."""

    __module__ = "jitgen"  # so that a pickle names nothing private

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        channels_last: bool = False,
        post_ops: Sequence[PostOp] = (),
        scale: ArrayLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> None:
        weight = _checked_weight(weight)
        options = geometry.options(weight.ndim - 2, stride, padding, output_padding, dilation)
        self._spec, (biases, scales, operands) = _describe(
            weight, bias, groups, options, channels_last, post_ops, scale, out_dtype
        )
        self._weight = np.array(weight, order="C")
        self._parameters = Parameters(biases.copy(), scales.copy(), operands)
        self._post_ops = tuple(post_ops)
        self._packed: dict[tuple[Layer, Tiling], Array] = {}

    def __call__(self, x: ArrayLike, out: Array | None = None) -> Array:
        parameters = self._parameters
        if parameters.operands:  # they are read at each call
            operands = post.check(self._post_ops, has_out=True).operands
            parameters = parameters._replace(operands=operands)
        return core.run(self._spec, parameters, self._packer, real_array("x", x), out)

    def _packer(self, shape: Shape) -> Array:
        key = shape.config.layer, shape.packing
        packed = self._packed.get(key)
        if packed is None:  # threads that race here each pack the same bytes
            packed = arrays.aligned_empty(weights.packed_bytes(self._weight, shape), np.uint8)
            weights.pack(self._weight, shape, packed)
            self._packed[key] = packed
        return packed

    def __repr__(self) -> str:
        spec = self._spec
        shown = {
            **spec.options._asdict(),
            "groups": spec.groups,
            "channels_last": spec.channels_last,
        }
        options = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"ConvTranspose({spec.weight_dtype} weight of shape {spec.weight_shape}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        """A version, and the constructor's arguments."""
        spec = self._spec
        return {
            "version": _STATE_VERSION,
            "weight": self._weight,
            "bias": self._parameters.bias if spec.biased else None,
            **spec.options._asdict(),
            "groups": spec.groups,
            "channels_last": spec.channels_last,
            "post_ops": self._post_ops,
            "scale": self._parameters.scales if spec.scaled else None,
            "out_dtype": spec.out_dtype and spec.out_dtype.numpy_name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("version", None)) != _STATE_VERSION:
            raise ValueError(
                f"this ConvTranspose was saved in format {version}, and this version of jitgen "
                f"reads format {_STATE_VERSION}"
            )
        ConvTranspose.__init__(self, **arguments)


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
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """A convolution's gradient with respect to its input, as `torch.nn.grad.convNd_input`.

    `weight` is the forward convolution's: `(outputs, inputs / groups, *kernel)`. With
    `channels_last`, both `input_shape` and `grad_output` have their channels last.
    """
    weight, gradient = _checked_weight(weight), real_array("grad_output", grad_output)
    rank = weight.ndim - 2
    options = geometry.options(rank, stride, padding, 0, dilation)
    spec, parameters = _describe(weight, None, groups, options, channels_last, (), scale, out_dtype)
    if not checks.is_sequence(input_shape):
        raise TypeError(f"input_shape must be a sequence of integers; got {input_shape!r}")
    shape = tuple([integer("input_shape", size, 0, 2**62) for size in input_shape])
    channels = weight.shape[1] * spec.groups
    channel_axis = len(shape) - (1 if channels_last else rank + 1)
    if len(shape) not in (rank + 1, rank + 2) or shape[channel_axis] != channels:
        raise ValueError(
            f"input_shape must have {rank} spatial axes and {channels} channels, as weight of "
            f"shape {weight.shape} in {groups} groups says; got {shape} with "
            f"channels_last={channels_last}"
        )
    batch, size = shape[: -rank - 1], shape[-rank - 1 : -1] if channels_last else shape[-rank:]
    # The forward pass leaves over what does not fill a stride: that is the output padding here.
    smallest = options.dimensions([1] * rank, weight.shape[2:])
    fits = [
        divmod(n - least.outputs, least.stride) for n, least in zip(size, smallest, strict=True)
    ]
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
    return _run_once(spec._replace(options=options), parameters, weight, gradient, None)


def _run_once(spec: Spec, parameters: Parameters, weight: Array, x: Array, out: Any) -> Array:
    borrowed = []

    def packer(shape: Shape) -> Array:
        borrowed.append(arrays.take_scratch(weights.packed_bytes(weight, shape)))
        weights.pack(weight, shape, borrowed[0])
        return borrowed[0]

    result = core.run(spec, parameters, packer, x, out)
    for packed in borrowed:
        arrays.return_scratch(packed)
    return result


def _checked_weight(value: ArrayLike) -> Array:
    weight = real_array("weight", value)
    if not 3 <= weight.ndim <= 5 or not weight.size:
        raise ValueError(
            f"weight must have two channel axes and one to three kernel axes, none of them empty; "
            f"got shape {weight.shape}"
        )
    if weight.size // (weight.shape[0] * weight.shape[1]) > _MAX_TAPS:
        raise ValueError(f"weight may have at most {_MAX_TAPS} taps; got shape {weight.shape}")
    return weight


def _describe(
    weight: Array,
    bias: ArrayLike | None,
    groups: int,
    options: geometry.Options,
    channels_last: bool,
    post_ops: Sequence[PostOp],
    scale: ArrayLike | None,
    out_dtype: DTypeLike | None,
) -> tuple[Spec, Parameters]:
    groups = integer("groups", groups, 1)
    if weight.shape[0] % groups:
        raise ValueError(f"groups must divide weight's first axis, {weight.shape[0]}; got {groups}")
    channels = weight.shape[1] * groups
    if max(channels, weight.shape[0]) > checks.MAX_CHANNELS:
        raise ValueError(
            f"weight may have at most {checks.MAX_CHANNELS} input or output channels; got shape "
            f"{weight.shape} in {groups} groups"
        )
    graph, operands = post.check(post_ops, has_out=True)
    biases = np.zeros(channels, np.float32) if bias is None else _by_channel("bias", bias, channels)
    if scale is not None and not real_array("scale", scale).ndim:
        scale = np.full(channels, scale)
    scales = (
        np.ones(channels, np.float32) if scale is None else _by_channel("scale", scale, channels)
    )
    spec = Spec(
        weight.shape,
        weight.dtype,
        groups,
        options,
        flag("channels_last", channels_last),
        biased=bias is not None,
        scaled=scale is not None,
        out_dtype=None if out_dtype is None else checks.result_type("out_dtype", out_dtype),
        post_ops=graph,
    )
    return spec, Parameters(biases, scales, operands)


def _by_channel(name: str, value: ArrayLike, channels: int) -> Array:
    values = real_array(name, value)
    if values.shape != (channels,):
        raise ValueError(
            f"{name} must have shape ({channels},), a value for each output channel; "
            f"got {values.shape}"
        )
    return np.ascontiguousarray(values, np.float32)

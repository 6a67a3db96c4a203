"""`ConvTranspose1d`, `2d` and `3d`. The forward pass is jitgen's; the gradients are PyTorch's."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import jitgen
from jitgen.interop.torch import costs, tensors
from jitgen.interop.torch.fallback import SLOWER, Reason
from jitgen.interop.torch.packed import MOST_COMPARED_BYTES, KeepsWeights
from jitgen.interop.torch.tensors import CHANNELS_LAST, as_array, as_tensor, is_channels_last
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import Array

# Saved programs name this schema, so it must never change.
_SCHEMA = (
    "(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
    "SymInt[] output_padding, SymInt groups, SymInt[] dilation, bool channels_last) -> Tensor"
)


class _Options(NamedTuple):
    """The schema's last arguments."""

    stride: Sequence[int]
    padding: Sequence[int]
    output_padding: Sequence[int]
    groups: int
    dilation: Sequence[int]
    channels_last: bool  # the result's memory format; its axes are always (N, C, ...)


def _bound(
    function: Callable[..., Any], weight: Tensor, bias: Tensor | None, options: _Options, *x: Array
) -> Any:
    biases = None if bias is None else as_array(bias)
    return function(*x, as_array(weight), biases, **options._asdict())


@on_torch_threads
def _run_on_tensor(convolution: Callable[[Array], Array], x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return as_tensor(convolution(as_array(x)))
    spatial = range(2, x.ndim)
    y = convolution(as_array(x).transpose(0, *spatial, 1))
    return as_tensor(y.transpose(0, -1, *[axis - 1 for axis in spatial]))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *values: Any) -> Tensor:
    options = _Options(*values)
    return _run_on_tensor(
        lambda array: _bound(jitgen.conv_transpose, weight, bias, options, array),
        x,
        options.channels_last,
    )


def _fake_forward(x: Tensor, weight: Tensor, _bias: Tensor | None, *values: Any) -> Tensor:
    options = _Options(*values)
    size = [
        (pixels - 1) * options.stride[axis]
        - 2 * options.padding[axis]
        + options.dilation[axis] * (taps - 1)
        + options.output_padding[axis]
        + 1
        for axis, (pixels, taps) in enumerate(zip(x.shape[2:], weight.shape[2:]))
    ]
    memory_format = CHANNELS_LAST[x.ndim] if options.channels_last else torch.contiguous_format
    shape = x.shape[0], weight.shape[1] * options.groups, *size
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = _Options(*inputs[3:])


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    options, wanted = ctx.options, ctx.needs_input_grad[:3]
    gradients = torch.ops.aten.convolution_backward(
        d_output,
        *ctx.saved_tensors,
        [d_output.shape[1]],
        options.stride,
        options.padding,
        options.dilation,
        True,
        options.output_padding,
        options.groups,
        wanted,
    )
    return *[g if needed else None for g, needed in zip(gradients, wanted)], *[None] * len(options)


conv_transpose = torch.library.custom_op(
    "jitgen::conv_transpose", _forward, mutates_args=(), device_types="cpu", schema=_SCHEMA
)
conv_transpose.register_fake(_fake_forward)
conv_transpose.register_autograd(_backward, setup_context=_setup_context)


class _EagerConvTranspose(torch.autograd.Function):
    """The operator without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        y = _forward(*arguments)
        _setup_context(ctx, arguments, y)
        return y

    backward = staticmethod(_backward)


class _ConvTranspose(KeepsWeights, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self._dispatch(input, output_size)  # type: ignore[no-any-return]

    def _decline(self, eager: bool, input: Any, others: Any) -> Reason | None:
        if not (eager and isinstance(input, Tensor)):
            return None
        channels, rank, dtype = self.in_channels or 1, len(self.kernel_size), input.dtype
        weights = channels * self.out_channels // self.groups * math.prod(self.kernel_size)
        half = dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        compares = self._packed is None
        slower = costs.convolution_is_slower(
            weights,
            channels,
            input.numel() // channels,
            half=half,
            plain=self.groups == 1 and (half or input.ndim != rank + 2 or len(input) == 1),
            packs=self._trains(input)
            or (compares and weights * dtype.itemsize > MOST_COMPARED_BYTES),
            compares=compares,
        )
        return SLOWER if slower else None

    def _run_jitgen(self, *arguments: Any) -> Any:
        input, output_size = arguments
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros'; got {self.padding_mode!r}")
        weight, bias = self._tensors(("weight", "bias"))
        operands = [weight, input] if bias is None else [weight, input, bias]
        names = "weight", "input", "bias"
        tensors.check(names, operands)
        if torch.is_autocast_enabled("cpu"):
            operands = [t.to(torch.get_autocast_dtype("cpu")) for t in operands]
        tensors.check_same_dtype(names, operands)
        weight, x, *biases = operands
        rank, channels = weight.ndim - 2, weight.shape[0]
        if x.ndim - rank not in (1, 2) or x.shape[-rank - 1] != channels:
            raise ValueError(
                f"input must have an optional batch axis, {channels} channels and {rank} spatial "
                f"axes; got shape {tuple(x.shape)}"
            )
        geometry: Any = self.stride, self.padding, self.kernel_size, rank, self.dilation
        output_padding = tuple(self._output_padding(x, output_size, *geometry))
        batch = x if x.ndim == weight.ndim else x.unsqueeze(0)
        last = is_channels_last(batch) or is_channels_last(weight)
        padding: Any = self.padding
        options = _Options(self.stride, padding, output_padding, self.groups, self.dilation, last)
        y = self._convolve(batch, weight, biases[0] if biases else None, options)
        return y if x.ndim == weight.ndim else y.squeeze(0)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options) -> Any:
        if not tensors.are_plain((x, weight, bias)):
            return conv_transpose(x, weight, bias, *options)
        if tensors.need_gradients((x, weight, bias)):
            return _EagerConvTranspose.apply(x, weight, bias, *options)  # type: ignore[no-untyped-call]

        def pack(kept: Sequence[Tensor]) -> Any:
            return _bound(jitgen.ConvTranspose, kept[0], None if bias is None else kept[1], options)

        layer = self._kept(options, [weight] if bias is None else [weight, bias], pack)
        if layer is None:
            return _forward(x, weight, bias, *options)
        return _run_on_tensor(layer, x, options.channels_last)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with jitgen's forward pass."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with jitgen's forward pass."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with jitgen's forward pass."""

"""`ConvTranspose1d`, `2d` and `3d`. The forward pass is jitgen's; the gradients are PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import jitgen
from jitgen.interop.torch import tensors
from jitgen.interop.torch.packed import Accelerated
from jitgen.interop.torch.tensors import as_array, as_tensor
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import Array

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Options(NamedTuple):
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
def _convolve(convolution: Callable[[Array], Array], x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return as_tensor(convolution(as_array(x)))
    spatial = range(2, x.ndim)
    y = convolution(as_array(x).transpose(0, *spatial, 1))
    return as_tensor(y.transpose(0, -1, *[axis - 1 for axis in spatial]))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *values: Any) -> Tensor:
    options = _Options(*values)
    return _convolve(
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
    memory_format = _CHANNELS_LAST[x.ndim] if options.channels_last else torch.contiguous_format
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
    "jitgen::conv_transpose",
    _forward,
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
    "SymInt[] output_padding, SymInt groups, SymInt[] dilation, bool channels_last) -> Tensor",
)
conv_transpose.register_fake(_fake_forward)
conv_transpose.register_autograd(_backward, setup_context=_setup_context)


def _is_channels_last(tensor: Tensor) -> bool:
    return (
        tensor.ndim in _CHANNELS_LAST
        and tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])
        and not tensor.is_contiguous()
    )


class _ConvTranspose(Accelerated, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros'; got {self.padding_mode!r}")
        weight, bias = self._tensors(("weight", "bias"))
        operands = [weight, input] if bias is None else [weight, input, bias]
        names, packed = ("weight", "input", "bias"), self._packed
        tensors.check(names, operands)
        if torch.is_autocast_enabled("cpu"):
            operands, packed = [t.to(torch.get_autocast_dtype("cpu")) for t in operands], None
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
        last = _is_channels_last(batch) or _is_channels_last(weight)
        padding: Any = self.padding
        options = _Options(self.stride, padding, output_padding, self.groups, self.dilation, last)

        given_bias = biases[0] if biases else None
        if not tensors.are_plain(operands) or tensors.need_gradients(operands):
            y: Tensor = conv_transpose(batch, weight, given_bias, *options)
        elif packed is None:
            y = _forward(batch, weight, given_bias, *options)
        else:
            layer = packed.get(
                options,
                [weight, *biases],
                lambda: _bound(jitgen.ConvTranspose, weight, given_bias, options),
            )
            y = _convolve(layer, batch, last)
        return y if x.ndim == weight.ndim else y.squeeze(0)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with jitgen's forward pass."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with jitgen's forward pass."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with jitgen's forward pass."""

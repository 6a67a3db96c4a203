"""The custom operators of both kinds of convolution, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import jitgen
from jitgen.interop.torch import tensors
from jitgen.interop.torch.fallback import context_reason
from jitgen.interop.torch.tensors import CHANNELS_LAST, as_array, as_tensor
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import Array

# Saved programs name these schemas, so they must never change.
_GEOMETRY = (
    "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, "
    "SymInt[] dilation, bool channels_last"
)
_OPTIONS = f'{_GEOMETRY}, str precision="highest"'
_SCHEMA = "(Tensor input, Tensor weight, Tensor? bias, {}) -> Tensor"
_GRADIENT_SCHEMA = (
    f"(Tensor d_output, Tensor input, Tensor weight, bool transposed, {_OPTIONS}) -> Tensor"
)


class Options(NamedTuple):
    """The schemas' last arguments."""

    stride: Sequence[int]
    padding: Sequence[int]
    output_padding: Sequence[int]  # zeros for a forward convolution
    groups: int
    dilation: Sequence[int]
    channels_last: bool  # the result's memory format; its axes are always (N, C, ...)
    precision: str = "highest"

    def keywords(self, transposed: bool) -> dict[str, Any]:
        keywords = self._asdict()
        if not transposed:
            del keywords["output_padding"]
        return keywords


@on_torch_threads
def run_on_tensor(convolution: Callable[[Array], Array], x: Tensor, channels_last: bool) -> Tensor:
    y = convolution(_in_layout(x, channels_last))
    return as_tensor(y.transpose(0, -1, *range(1, y.ndim - 1)) if channels_last else y)


def _in_layout(x: Tensor, channels_last: bool) -> Array:
    return as_array(x).transpose(0, *range(2, x.ndim), 1) if channels_last else as_array(x)


def convolve(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, *values: Any
) -> Tensor:
    options, function = Options(*values), jitgen.conv_transpose if transposed else jitgen.conv
    parameters = as_array(weight), None if bias is None else as_array(bias)
    return run_on_tensor(
        lambda array: function(array, *parameters, **options.keywords(transposed)),
        x,
        options.channels_last,
    )


def _fake_convolve(
    transposed: bool, x: Tensor, weight: Tensor, _bias: Tensor | None, *values: Any
) -> Tensor:
    options, size = Options(*values), []
    for axis, (pixels, taps) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        extra = options.dilation[axis] * (taps - 1) + 1 - 2 * options.padding[axis]
        if transposed:
            size.append((pixels - 1) * options.stride[axis] + extra + options.output_padding[axis])
        else:
            size.append((pixels - extra) // options.stride[axis] + 1)
    channels = weight.shape[1] * options.groups if transposed else weight.shape[0]
    return _empty(x, (x.shape[0], channels, *size), options.channels_last)


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    memory_format = CHANNELS_LAST[like.ndim] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def _forward_of_transposed(d_output: Tensor, options: Options) -> tuple[Tensor, dict[str, Any]]:
    """The input and options of the forward convolution that a transposed one is the gradient of."""
    padding = []
    for axis, (before, extra) in enumerate(zip(options.padding, options.output_padding), 2):
        padding.append((before, max(0, before - extra)))
        if extra > before:  # no input reaches these outputs
            d_output = d_output.narrow(axis, 0, max(1, d_output.shape[axis] - extra + before))
    return d_output, options.keywords(transposed=False) | {"padding": tuple(padding)}


def _input_gradient(
    d_output: Tensor, x: Tensor, weight: Tensor, transposed: bool, *values: Any
) -> Tensor:
    options = Options(*values)
    if transposed:
        d_output, keywords = _forward_of_transposed(d_output, options)
        convolution = partial(jitgen.conv, weight=as_array(weight), **keywords)
    else:
        shape = (len(x), *x.shape[2:], x.shape[1]) if options.channels_last else tuple(x.shape)
        keywords = options.keywords(transposed=False)
        convolution = partial(jitgen.conv_backward_data, shape, as_array(weight), **keywords)
    return run_on_tensor(convolution, d_output, options.channels_last)


@on_torch_threads
def _weight_gradient(
    d_output: Tensor, x: Tensor, weight: Tensor, transposed: bool, *values: Any
) -> Tensor:
    options = Options(*values)
    keywords = options.keywords(transposed=False)
    if transposed:
        (x, keywords), d_output = _forward_of_transposed(d_output, options), x
    read, gradient = (_in_layout(tensor, options.channels_last) for tensor in (x, d_output))
    result = jitgen.conv_backward_weights(read, tuple(weight.shape), gradient, **keywords)
    return as_tensor(result).to(weight.dtype)


def _setup_context(transposed: bool, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.transposed, ctx.options = transposed, Options(*inputs[3:])


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    options, wanted, saved = ctx.options, ctx.needs_input_grad[:3], ctx.saved_tensors
    arguments: Any = d_output, *saved, ctx.transposed, *options
    if torch.is_grad_enabled() or _needs_stock_operator(d_output):  # for gradients of gradients
        gradients = torch.ops.aten.convolution_backward(
            *(d_output, *saved, None, options.stride, options.padding, options.dilation),
            *(ctx.transposed, options.output_padding, options.groups, [*wanted[:2], False]),
        )
        d_input, d_weight = (g if needed else None for g, needed in zip(gradients, wanted[:2]))
    else:
        is_plain = tensors.are_plain((d_output, *saved))
        rules = (
            (_input_gradient, _weight_gradient) if is_plain else (input_gradient, weight_gradient)
        )
        d_input, d_weight = (rule(*arguments) if w else None for rule, w in zip(rules, wanted))
    d_bias = d_output.sum([0, *range(2, d_output.ndim)]) if wanted[2] else None
    return d_input, d_weight, d_bias, *[None] * len(options)


def _needs_stock_operator(d_output: Tensor) -> bool:
    """As the batched gradients of `is_grads_batched` do."""
    return torch._C._functorch.is_legacy_batchedtensor(d_output) or context_reason() is not None


def _operator(name: str, function: Callable[..., Tensor], schema: str, fake: Any) -> Any:
    operator = torch.library.custom_op(
        f"jitgen::{name}", function, mutates_args=(), device_types="cpu", schema=schema
    )
    operator.register_fake(fake)
    return operator


def _convolution_operator(name: str, transposed: bool, options: str) -> Any:
    function, fake = partial(convolve, transposed), partial(_fake_convolve, transposed)
    operator = _operator(name, function, _SCHEMA.format(options), fake)
    operator.register_autograd(_backward, setup_context=partial(_setup_context, transposed))
    return operator


_conv = _convolution_operator("conv", False, _OPTIONS)
_conv_transpose = _convolution_operator("conv_transpose", True, _GEOMETRY)
_conv_transpose_with_precision = _convolution_operator(
    "conv_transpose_with_precision", True, _OPTIONS
)
input_gradient = _operator(
    "conv_input_gradient",
    _input_gradient,
    _GRADIENT_SCHEMA,
    lambda _d_output, x, _weight, _transposed, *values: _empty(
        x, x.shape, Options(*values).channels_last
    ),
)
weight_gradient = _operator(
    "conv_weight_gradient",
    _weight_gradient,
    _GRADIENT_SCHEMA,
    lambda _d_output, _x, weight, *_: _empty(weight, weight.shape, channels_last=False),
)


def convolve_by_operator(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Any:
    if not transposed:
        return _conv(x, weight, bias, *options)
    if options.precision == "highest":
        return _conv_transpose(x, weight, bias, *options[:-1])
    return _conv_transpose_with_precision(x, weight, bias, *options)


class EagerConvolution(torch.autograd.Function):
    """Either operator without the dispatcher. The last argument says whether it is transposed."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        y = convolve(arguments[-1], *arguments[:-1])
        _setup_context(arguments[-1], ctx, arguments[:-1], y)
        return y

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, *d_outputs), None

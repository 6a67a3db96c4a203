"""`Conv1d`, `2d` and `3d`, and their transposed forms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import jitgen
from jitgen.interop.torch import conv_operators as operators
from jitgen.interop.torch import costs, tensors
from jitgen.interop.torch.conv_operators import Options
from jitgen.interop.torch.fallback import SLOWER, Reason
from jitgen.interop.torch.packed import MOST_COMPARED_BYTES, KeepsWeights
from jitgen.interop.torch.tensors import as_array, is_channels_last


class ConvolutionModule(KeepsWeights, nn.modules.conv._ConvNd):
    _precision = "highest"  # `accelerate` sets it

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
            input.numel() // channels // (1 if self.transposed else math.prod(self.stride)),
            half=half,
            plain=self.groups == 1 and (half or input.ndim != rank + 2 or len(input) == 1),
            packs=self._trains(input)
            or (compares and weights * dtype.itemsize > MOST_COMPARED_BYTES),
            compares=compares,
        )
        return SLOWER if slower else None

    def _geometry(self, x: Tensor, *others: Any) -> tuple[Tensor, Sequence[int], Sequence[int]]:
        """The input, padded where the operator cannot; the padding left; and the output padding."""
        raise NotImplementedError

    def _run_jitgen(self, *arguments: Any) -> Any:
        input, *others = arguments
        weight, bias = self._tensors(("weight", "bias"))
        operands = [weight, input] if bias is None else [weight, input, bias]
        names = "weight", "input", "bias"
        tensors.check(names, operands)
        if torch.is_autocast_enabled("cpu"):
            operands = [t.to(torch.get_autocast_dtype("cpu")) for t in operands]
        tensors.check_same_dtype(names, operands)
        weight, x, *biases = operands
        rank = weight.ndim - 2
        channels = weight.shape[0] if self.transposed else weight.shape[1] * self.groups
        if x.ndim - rank not in (1, 2) or x.shape[-rank - 1] != channels:
            raise ValueError(
                f"input must have an optional batch axis, {channels} channels and {rank} spatial "
                f"axes; got shape {tuple(x.shape)}"
            )
        x, padding, output_padding = self._geometry(x, *others)
        batch = x if x.ndim == weight.ndim else x.unsqueeze(0)
        last = is_channels_last(batch) or is_channels_last(weight)
        geometry = self.stride, padding, output_padding, self.groups, self.dilation
        options = Options(*geometry, last, self._precision)
        y = self._convolve(batch, weight, biases[0] if biases else None, options)
        return y if x.ndim == weight.ndim else y.squeeze(0)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Any:
        transposed = self.transposed
        if not tensors.are_plain((x, weight, bias)):
            return operators.convolve_by_operator(transposed, x, weight, bias, options)
        if tensors.need_gradients((x, weight, bias)):
            return operators.EagerConvolution.apply(x, weight, bias, *options, transposed)  # type: ignore[no-untyped-call]

        def pack(kept: Sequence[Tensor]) -> Any:
            kind: Any = jitgen.ConvTranspose if transposed else jitgen.Conv
            return kind(*map(as_array, kept), **options.keywords(transposed))

        layer = self._kept(options, [weight] if bias is None else [weight, bias], pack)
        if layer is None:
            return operators.convolve(transposed, x, weight, bias, *options)
        return operators.run_on_tensor(layer, x, options.channels_last)


class _Conv(ConvolutionModule):
    def forward(self, input: Tensor) -> Tensor:
        return self._dispatch(input)  # type: ignore[no-any-return]

    def _geometry(self, x: Tensor, *others: Any) -> tuple[Tensor, Sequence[int], Sequence[int]]:
        padding, zeros = self.padding, (0,) * len(self.kernel_size)
        if self.padding_mode == "zeros" and not isinstance(padding, str):
            return x, padding, zeros
        pads = self._reversed_padding_repeated_twice
        if self.padding_mode == "zeros" and pads[::2] == pads[1::2]:
            return x, tuple(pads[::-2]), zeros
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return nn.functional.pad(x, pads, mode), zeros, zeros


class _ConvTranspose(ConvolutionModule, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self._dispatch(input, output_size)  # type: ignore[no-any-return]

    def _geometry(self, x: Tensor, *others: Any) -> tuple[Tensor, Sequence[int], Sequence[int]]:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros'; got {self.padding_mode!r}")
        rank = len(self.kernel_size)
        sizes: Any = *others, self.stride, self.padding, self.kernel_size, rank, self.dilation
        return x, sizes[2], tuple(self._output_padding(x, *sizes))


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, run by jitgen."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, run by jitgen."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, run by jitgen."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, run by jitgen."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, run by jitgen."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, run by jitgen."""

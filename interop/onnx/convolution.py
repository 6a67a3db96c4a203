"""ConvTranspose nodes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jitgen
from jitgen.interop.onnx.nodes import FLOATS, NOT_WORTH_IT, Array, NodeInfo, Shape, Unsupported
from jitgen.runtime.ops.conv import geometry
from jitgen.runtime.ops.conv.layers import transposed_over
from jitgen.runtime.ops.ort.tensors import NodeTensors, running

_PER_AXIS = ("kernel_shape", "strides", "dilations", "output_padding")
_ATTRIBUTES = {*_PER_AXIS, "auto_pad", "group", "output_shape", "pads"}
_LEAST_PRODUCTS = 2**23


class _OutputAxis(NamedTuple):
    padding: tuple[int, int]
    computed: int
    outputs: int  # more than `computed` when `output_shape` reaches past every input


class _SizedConvolution(NamedTuple):
    size: Shape  # of X, without the batch and the channels
    output: Shape  # without the batch
    computed: Shape
    padding: Sequence[Shape]
    convolve: Callable[..., Array]


class ConvTransposeOperator:
    def __init__(self, node: NodeInfo) -> None:
        node.require(FLOATS, _ATTRIBUTES)
        attributes, rank = node.attributes, _rank(node)
        self._auto_pad = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        self._groups = attributes.get("group", 1)
        self._kernel = tuple(attributes.get("kernel_shape", ()))
        self._strides = attributes.get("strides", [1] * rank)
        self._dilations = attributes.get("dilations", [1] * rank)
        self._output_padding = attributes.get("output_padding", [0] * rank)
        self._pads = attributes.get("pads", [0] * 2 * rank)
        self._output_shape = attributes.get("output_shape", [None] * rank)
        for name in (*_PER_AXIS, "output_shape", "pads"):
            values, count = attributes.get(name), 2 * rank if name == "pads" else rank
            if values is not None and (len(values) != count or min(values) < 0):
                raise Unsupported(f"{name}={values}")
        if self._auto_pad != "NOTSET" and any(self._pads):
            raise Unsupported("both auto_pad and pads")
        x, weight = node.input(0), node.input(1)
        if weight.shape and 0 in weight.shape:
            raise Unsupported(f"empty weights of shape {weight.shape}")
        try:
            padding = list(zip(self._pads[:rank], self._pads[rank:]))
            geometry.options(rank, self._strides, padding, self._output_padding, self._dilations)
        except (TypeError, ValueError) as error:
            raise Unsupported(error) from None

        self._constant = node.constant(1, 2)
        self._last_plan: _SizedConvolution | None = None
        products = x.likely_size() * weight.likely_size(slice(1, None))
        self.reason_to_leave = None if products >= _LEAST_PRODUCTS else NOT_WORTH_IT
        self.only_on_jitgen = any(
            self._may_overhang(axis, x.size(2 + axis), weight.size(2 + axis))
            for axis in range(rank)
        )

    def _may_overhang(self, axis: int, size: int | None, taps: int | None) -> bool:
        """Whether the output may end a stride or more past the last one that an input reaches."""
        overhang = self._output_padding[axis]
        if self._output_shape[axis] is not None:
            if size is None or taps is None:
                return True
            _, computed, outputs = self._axis(axis, size, taps)
            overhang += outputs - computed
        return bool(overhang >= self._strides[axis])

    def __call__(self, tensors: NodeTensors) -> None:
        x, plan = tensors.input(0), self._last_plan
        if plan is None or plan.size != x.shape[2:]:
            plan = self._plan(x, tensors.input(1), tensors.input(2))
            if self._constant:
                self._last_plan = plan
        y = tensors.output(0, (len(x), *plan.output))
        if plan.computed != plan.output[1:]:
            bias = tensors.input(2)
            y[...] = 0 if bias is None else bias.reshape(-1, *[1] * len(plan.size))
            y = y[..., *map(slice, plan.computed)]
        plan.convolve(x, out=y)

    def _plan(self, x: Array, weight: Array, bias: Array | None) -> _SizedConvolution:
        rank, kernel = len(self._strides), weight.shape[2:]
        if x.ndim != rank + 2 or weight.ndim != rank + 2:
            raise ValueError(
                f"X and W must have {rank + 2} axes; got shapes {x.shape} and {weight.shape}"
            )
        if self._kernel and self._kernel != kernel:
            raise ValueError(f"W must end in kernel_shape, {self._kernel}; got {weight.shape}")
        axes = [self._axis(i, x.shape[2 + i], kernel[i]) for i in range(rank)]
        padding, computed, outputs = zip(*axes)
        if min(outputs) < 1:
            raise ValueError(f"X of shape {x.shape} leaves no output after padding {padding}")
        output = weight.shape[1] * self._groups, *outputs
        return _SizedConvolution(
            x.shape[2:], output, computed, padding, self._function(weight, bias, padding)
        )

    def _axis(self, axis: int, size: int, taps: int) -> _OutputAxis:
        stride, dilation = self._strides[axis], self._dilations[axis]
        extra, wanted = self._output_padding[axis], self._output_shape[axis]
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extra
        if wanted is None and not self._auto_pad.startswith("SAME"):
            before, after = self._pads[axis :: len(self._strides)]
        else:
            total = max(0, full - (size * stride if wanted is None else wanted))
            before = total // 2 if self._auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        computed = full - before - after
        return _OutputAxis((before, after), computed, computed if wanted is None else wanted)

    def _function(
        self, weight: Array, bias: Array | None, padding: Sequence[Shape]
    ) -> Callable[..., Array]:
        options: dict[str, Any] = {
            "stride": self._strides,
            "padding": padding,
            "output_padding": self._output_padding,
            "groups": self._groups,
            "dilation": self._dilations,
        }
        if not self._constant:
            return partial(jitgen.conv_transpose, weight=weight, bias=bias, **options)
        last = self._last_plan
        if last and last.padding == padding:  # only `output_shape` ties it to X's size
            return last.convolve
        return transposed_over(lambda: running.get().input(1), bias, **options)


def _rank(node: NodeInfo) -> int:
    ranks = [len(value.shape) - 2 for value in node.inputs[:2] if value and value.shape]
    ranks += [len(node.attributes[name]) for name in _PER_AXIS if name in node.attributes]
    if not ranks or not 1 <= ranks[0] <= 3:
        raise Unsupported(f"{ranks[0] if ranks else 'an unknown number of'} spatial axes")
    return ranks[0]

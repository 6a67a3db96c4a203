"""Convolutions, and products with a matrix of weights, which are convolutions of one tap."""

import math
import operator
from collections.abc import Callable, Sequence

from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.symbols import larger
from jitgen.runtime.ops.conv import geometry, specs
from jitgen.runtime.ops.conv.algorithms import int16_product_cost
from jitgen.runtime.ops.ort.operators import folding
from jitgen.runtime.ops.ort.operators.calls import Call
from jitgen.runtime.ops.ort.operators.packing import PackedInput
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.values import Value

_AMPLIFIED_ERROR_SHARE = 0.15  # of the usual bound on rounding errors
_POINTWISE = geometry.options(1, 1, 0, 0, 1)


def multiply_cost(precision: str) -> float:
    """Of a wide layer's products on this CPU, over float32's."""
    return int16_product_cost(dispatch.target().isa) if precision == "high" else 1


def window_padding(
    call: Call, x: Value, axes: Sequence[tuple[int, int, int]]
) -> list[tuple[int, int]]:
    """Before and after each spatial axis, given its window's taps, stride and dilation."""
    rank, mode = len(axes), call.attribute("auto_pad", "NOTSET")
    if x.rank != rank + 2:
        raise ValueError(f"X must have {rank + 2} axes; got shape {x.shape}")
    if not mode.startswith("SAME"):
        pads = call.attribute("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    result = []
    for (taps, stride, dilation), size in zip(axes, x.shape[2:]):
        total = int(larger(0, (taps - 1) * dilation - (size - 1) % stride))
        halves = total // 2, total - total // 2
        result.append(halves if mode == "SAME_UPPER" else halves[::-1])
    return result


def convolution(call: Call, *, transposed: bool) -> Value:
    x, kernel = call.tensor(), call.parameter(1).read().shape[2:]
    if tuple(call.attribute("kernel_shape", kernel)) != kernel:
        raise ValueError(
            f"W must end in kernel_shape, {call.attribute('kernel_shape')}; got {kernel}"
        )
    strides, dilations = (
        call.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    padding = window_padding(call, x, list(zip(kernel, strides, dilations, strict=True)))
    if not transposed:
        x, earlier = call.program.unpadded(x)
        padding = [(a + c, b + d) for (a, b), (c, d) in zip(padding, earlier)]
    extra = tuple(call.attribute("output_padding", [0]))
    options = geometry.options(len(kernel), tuple(strides), tuple(padding), extra, tuple(dilations))
    return _convolved(call, x, _as_given, options, transposed=transposed)


def matmul(call: Call) -> Value:
    return _multiplied(call, call.tensor(), _from_columns)


def gemm(call: Call) -> Value:
    p, x, alpha = call.program, call.tensor(), call.attribute("alpha", 1.0)
    if x.rank != 2:
        raise ValueError(f"A must have two axes; got shape {x.shape}")
    x = values.transposed(x, (1, 0)) if call.attribute("transA") else x
    y = _multiplied(call, x, _from_rows if call.attribute("transB") else _from_columns)
    y = p.apply(lambda product: product * alpha, y)
    if not call.has(2) or not (beta := call.attribute("beta", 1.0)):
        return y
    result = p.apply(operator.add, y, p.apply(lambda c: c * beta, call.tensor(2)))
    if result.shape != y.shape:
        raise ValueError(f"C must broadcast to shape {y.shape}; got {call.tensor(2).shape}")
    return result


def _multiplied(call: Call, x: Value, arrange: Callable[[Array], Array]) -> Value:
    p = call.program
    if not x.rank:
        raise ValueError("A must have an axis; got a scalar")
    rows = x if x.rank == 3 else p.reshaped(x, (1, math.prod(x.shape[:-1]), x.shape[-1]))
    y = _convolved(call, values.transposed(rows, (0, 2, 1)), arrange, _POINTWISE)
    return p.reshaped(values.transposed(y, (0, 2, 1)), (*x.shape[:-1], y.shape[1]))


def _convolved(
    call: Call,
    x: Value,
    arrange: Callable[[Array], Array],
    options: geometry.Options,
    *,
    transposed: bool = False,
) -> Value:
    """`arrange` gives the weights as PyTorch has them. Nodes that share weights pack them once."""
    others = [n for n in range(2, len(call)) if call.has(n) and call.node.op_type != "Gemm"]
    memo, groups = call.memo(1, *others), call.attribute("group", 1)
    share = _AMPLIFIED_ERROR_SHARE if call.node.is_amplified else 1.0
    if (
        key := (arrange, options, groups, transposed, share, call.attribute("epsilon"))
    ) not in memo:
        weights = call.parameter(1)
        spec, parameters = specs.describe(
            specs.checked_weight(arrange(weights.read())),
            call.parameter(2).read() if 2 in others else None,
            groups,
            options,
            transposed=transposed,
            channels_last=False,
            algorithm="auto",
            precision=call.precision,
            scale=None,
            out_dtype=None,
        )
        bias = parameters.bias
        if folding.NORM in others:
            arrange, bias = folding.folded(call, spec, bias)
        packer = PackedInput(weights, arrange, bias)
        spec = spec._replace(error_share=share, biased=bias is not None)
        memo.setdefault(key, (spec, packer))
    return call.program.convolved(x, *memo[key])


def _as_given(weight: Array) -> Array:
    return weight


def _from_rows(matrix: Array) -> Array:
    if matrix.ndim != 2:
        raise ValueError(f"B must have two axes; got shape {matrix.shape}")
    return matrix[:, :, None]


def _from_columns(matrix: Array) -> Array:
    return _from_rows(matrix.T)

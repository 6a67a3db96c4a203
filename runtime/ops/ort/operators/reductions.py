"""Reductions, and the norms, softmax and pooling that are made of them."""

import math
import operator
from collections.abc import Callable, Sequence

from jitgen.dtypes import S64
from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.runtime.ops.ort.operators.calls import Call, axis_of
from jitgen.runtime.ops.ort.operators.folding import scale_and_shift
from jitgen.runtime.ops.ort.operators.products import window_padding
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.program import Program
from jitgen.runtime.ops.region.values import Value

Formula = Callable[[Program, Value, Sequence[int]], Value]


def _formula(
    reduction: str,
    lift: Callable[[Node], Node] = lambda x: x,
    finish: Callable[[Node], Node] = lambda x: x,
) -> Formula:
    return lambda p, x, axes: p.apply(finish, p.reduced(p.apply(lift, x), reduction, axes))


def _square(x: Node) -> Node:
    return x * x


def _shifted(p: Program, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """`x` less its maximum, so that `exp` cannot overflow; and that maximum."""
    peak = p.reduced(x := p.shared(x), "max", axes)
    return p.apply(operator.sub, x, peak), peak


def _log_sum_exp(p: Program, x: Value, axes: Sequence[int]) -> Value:
    shifted, peak = _shifted(p, x, axes)
    total = p.reduced(p.apply(ops.exp, shifted), "sum", axes)
    return p.apply(
        lambda s, m: ops.where(ops.equal(abs(m), math.inf), m, ops.log(s) + m), total, peak
    )


FORMULAS: dict[str, Formula] = {
    "ReduceL1": _formula("sum", abs),
    "ReduceL2": _formula("sum", _square, ops.sqrt),
    "ReduceLogSum": _formula("sum", finish=ops.log),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _formula("max"),
    "ReduceMean": _formula("mean"),
    "ReduceMin": _formula("min"),
    "ReduceProd": _formula("prod"),
    "ReduceSum": _formula("sum"),
    "ReduceSumSquare": _formula("sum", _square),
}


def reduce(formula: Formula, call: Call) -> Value:
    x = call.tensor()
    axes = [axis_of(axis, x.rank) for axis in call.integers(1, "axes") or ()]
    if not axes and not call.attribute("noop_with_empty_axes"):
        axes = list(range(x.rank))
    return _shaped(call, x, axes, formula(call.program, x, axes))


def position(reduction: str, call: Call) -> Value:
    x = call.tensor()
    axes = [axis_of(call.attribute("axis", 0), x.rank)]
    if not call.attribute("select_last_index"):
        return _shaped(call, x, axes, call.program.reduced(x, reduction, axes))
    p, last = call.program, x.shape[axes[0]] - 1
    from_end = p.reduced(values.sliced(x, axes[0], last, last + 1, -1), reduction, axes)
    end = values.dense((), S64, (), p.steps.table([last]))
    return _shaped(call, x, axes, p.apply(operator.sub, end, from_end))


def _shaped(call: Call, x: Value, axes: Sequence[int], result: Value) -> Value:
    if call.attribute("keepdims", 1):
        return result
    return call.program.reshaped(result, tuple([n for i, n in enumerate(x.shape) if i not in axes]))


def softmax(call: Call) -> Value:
    p, axes = call.program, _softmax_axes(call)
    powers = p.shared(p.apply(ops.exp, _shifted(p, call.tensor(), axes)[0]))
    return p.apply(operator.truediv, powers, p.reduced(powers, "sum", axes))


def log_softmax(call: Call) -> Value:
    p, axes = call.program, _softmax_axes(call)
    shifted, _ = _shifted(p, call.tensor(), axes)
    # The maximum's own term, 1, is kept out of the sum, where it would round the small ones away.
    peaks = p.reduced(p.apply(lambda x: ops.where(ops.equal(x, 0), 1, 0), shifted), "sum", axes)
    rest = p.reduced(
        p.apply(lambda x: ops.where(ops.equal(x, 0), 0, ops.exp(x)), shifted), "sum", axes
    )
    return p.apply(operator.sub, shifted, p.apply(lambda n, s: ops.log1p(n - 1 + s), peaks, rest))


def _softmax_axes(call: Call) -> Sequence[int]:
    rank = call.tensor().rank
    if call.opset < 13:
        return range(axis_of(call.attribute("axis", 1), rank), rank)
    return [axis_of(call.attribute("axis", -1), rank)]


def layer_norm(call: Call) -> list[Value]:
    x, gain, *bias = (call.tensor(index) for index in range(3) if call.has(index))
    axes = range(axis_of(call.attribute("axis", -1), x.rank), x.rank)
    standard, *statistics = _standardized(call, x, axes)
    return [_scaled(call.program, standard, gain, *bias), *statistics]


def instance_norm(call: Call) -> Value:
    x = call.tensor()
    gain, bias = (_by_channel(call, call.tensor(index), x) for index in (1, 2))
    return _scaled(call.program, _standardized(call, x, range(2, x.rank))[0], gain, bias)


def batch_norm(call: Call) -> Value:
    """One that no convolution's weights took in is a multiply-add."""
    x, epsilon, memo = call.tensor(), call.attribute("epsilon"), call.memo(1, 2, 3, 4)
    if epsilon not in memo:
        memo[epsilon] = scale_and_shift(call, 1)
    vectors = (_by_channel(call, call.constant(each), x) for each in memo[epsilon])
    return _scaled(call.program, x, *vectors)


def _standardized(call: Call, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Also the mean, and the inverse of the deviation."""
    p, epsilon = call.program, call.attribute("epsilon", 1e-5)
    mean = p.reduced(x := p.shared(x), "mean", axes)
    centred = p.apply(operator.sub, x, mean)
    variance = p.reduced(p.apply(_square, centred), "mean", axes)
    inverse = p.apply(lambda v: 1 / ops.sqrt(v + epsilon), variance)
    return p.apply(operator.mul, centred, inverse), mean, inverse


def _scaled(p: Program, x: Value, gain: Value, bias: Value | None = None) -> Value:
    return p.apply(ops.multiply_add, x, gain, bias) if bias else p.apply(operator.mul, x, gain)


def _by_channel(call: Call, vector: Value, x: Value) -> Value:
    if x.rank < 2 or vector.shape != x.shape[1:2]:
        raise ValueError(f"shape {vector.shape} is not that of the channels of shape {x.shape}")
    return call.program.reshaped(vector, (x.shape[1], *[1] * (x.rank - 2)))


def global_pool(reduction: str, call: Call) -> Value:
    x = call.tensor()
    return call.program.reduced(x, reduction, range(2, x.rank))


def max_pool(call: Call) -> Value:
    return _pooled(call, call.tensor(), "max", -math.inf, -math.inf)


def average_pool(call: Call) -> Value:
    x = call.tensor()
    if not any(any(each) for each in _pool_padding(call, x)):
        return _pooled(call, x, "mean", 0, 0)
    ones = values.number(1, shape=(1, 1, *x.shape[2:]))
    counts = _pooled(call, ones, "sum", call.attribute("count_include_pad", 0), 0)
    return call.program.apply(operator.truediv, _pooled(call, x, "sum", 0, 0), counts)


def _pooled(call: Call, x: Value, reduction: str, padding: float, overhang: float) -> Value:
    """The last two are what a window finds in the padding, and past that under `ceil_mode`."""
    p, rank, widths = call.program, x.rank, [(0, 0, 0)] * 2 + _pool_padding(call, x)
    x = p.padded(x, [each[:2] for each in widths], values.number(padding))
    x = p.shared(p.padded(x, [(0, each[2]) for each in widths], values.number(overhang)))
    for axis, (taps, stride, dilation) in enumerate(_pool_axes(call), 2):
        count = (x.shape[axis] - (taps - 1) * dilation - 1) // stride + 1
        if count < 1:
            raise ValueError(
                f"a window of {taps} does not fit axis {axis} of shape {x.shape[:rank]}"
            )
        x = values.windows(x, axis, count, stride, taps, dilation)
    return p.reshaped(p.reduced(x, reduction, range(rank, x.rank)), x.shape[:rank])


def _pool_axes(call: Call) -> list[tuple[int, int, int]]:
    kernel = call.attribute("kernel_shape")
    steps = (call.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    return list(zip(kernel, *steps, strict=True))


def _pool_padding(call: Call, x: Value) -> list[tuple[int, int, int]]:
    """Before and after each spatial axis, and how far the last window reaches past that."""
    axes, result = _pool_axes(call), []
    padding = window_padding(call, x, axes)
    for (taps, stride, dilation), (before, after), size in zip(axes, padding, x.shape[2:]):
        travel = before + size + after - (taps - 1) * dilation - 1
        overhang = -travel % stride if call.attribute("ceil_mode") else 0
        starts_inside = overhang and travel + overhang < before + size
        result.append((before, after, overhang if starts_inside else 0))
    return result

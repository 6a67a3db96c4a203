"""Operators that move data. Most are views, and the rest are stores into parts of one buffer."""

from collections.abc import Callable
from itertools import accumulate

from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.axes import Shape, broadcast_shape
from jitgen.runtime.ops.fusion.tensors import element_type
from jitgen.runtime.ops.ort.operators import shapes
from jitgen.runtime.ops.ort.operators.calls import Call, axis_of
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.values import Value

# Pairs of a Resize's coordinate and rounding modes with which a whole scale just repeats pixels.
REPEATING_MODES = {
    ("asymmetric", "floor"),
    *(
        (mode, f"round_prefer_{way}")
        for mode in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
}


def reshaped(rule: Callable[[Call, Shape], Shape], call: Call) -> Value:
    x = call.tensor()
    return call.program.reshaped(x, rule(call, x.shape))


def transpose(call: Call) -> Value:
    x = call.tensor()
    axes = call.attribute("perm") or values.c_order(x.rank)
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"perm must order {x.rank} axes; got {axes}")
    return values.transposed(x, axes)


def expand(call: Call) -> Value:
    x, wanted = call.tensor(), _lengths(call, 1)
    if (shape := broadcast_shape([x.shape, wanted])) is None:
        raise ValueError(f"shape {x.shape} does not broadcast with {wanted}")
    return values.expanded(call.program.shared(x), shape)


def constant_of_shape(call: Call) -> Value:
    if (value := call.attribute("value")) is None:
        return values.number(0, shape=_lengths(call, 0))
    return values.number(value.item(), element_type(value.dtype), _lengths(call, 0))


def sliced(call: Call) -> Value:
    x = call.tensor()
    for stretch in shapes.stretches(call, x.shape):
        x = values.sliced(x, *stretch)
    return x


def split(call: Call) -> list[Value]:
    x, count = call.tensor(), len(call.node.outputs)
    length = x.shape[axis := axis_of(call.attribute("axis", 0), x.rank)]
    if not (parts := call.integers(1, "split")):
        part = -(-length // count) if call.attribute("num_outputs") else length // count
        parts = [*[part] * (count - 1), smaller(part, length - part * (count - 1))]
    if len(parts) != count or sum(parts) != length or any(part < 0 for part in parts):
        raise ValueError(f"an axis of length {length} does not split into {count} parts of {parts}")
    starts = accumulate(parts, initial=0)
    return [values.sliced(x, axis, start, part) for start, part in zip(starts, parts)]


def concat(call: Call) -> Value:
    parts = call.tensors()
    return call.program.joined(parts, axis_of(call.attribute("axis"), parts[0].rank))


def pad(call: Call) -> Value:
    x, amounts = call.tensor(), call.integers(1, "pads") or []
    axes = [axis_of(axis, x.rank) for axis in call.integers(3) or range(x.rank)]
    if len(amounts) != 2 * len(axes):
        raise ValueError(f"pads must have {2 * len(axes)} values; got {amounts}")
    widths = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :]):
        start, stop = larger(-before, 0), x.shape[axis] - larger(-after, 0)
        if stop < start:
            raise ValueError(f"pads {amounts} remove more than there is of shape {x.shape}")
        x = values.sliced(x, axis, start, stop - start)
        widths[axis] = larger(before, 0), larger(after, 0)
    if (mode := call.attribute("mode", "constant")) == "constant":
        fill = call.tensor(2) if call.has(2) else values.number(call.attribute("value", 0.0))
        return call.program.padded(x, widths, call.program.reshaped(fill, ()))
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = call.program.shared(x)
            left, right = _borders(x, axis, before, after, mode)
            x = call.program.joined([left, x, right], axis)
    return x


def resize(call: Call) -> Value:
    """By whole scales, in one of the `REPEATING_MODES`."""
    x, scales = call.program.shared(call.tensor()), [*map(int, call.constants(2))]
    if len(scales) != x.rank:
        raise ValueError(f"scales must have {x.rank} values; got {scales}")
    shape = tuple([length * scale for length, scale in zip(x.shape, scales)])
    result = target = values.dense(shape, x.dtype, x.order)
    for axis, (length, scale) in enumerate(zip(x.shape, scales)):
        if scale > 1:
            target = values.windows(target, axis, length, scale, scale, 1)
            x = values.windows(x, axis, length, 1, scale, 0)
    call.program.store(x, target)
    return result


def _borders(x: Value, axis: int, before: int, after: int, mode: str) -> tuple[Value, Value]:
    last = x.shape[axis] - 1
    most = {"edge": larger(before, after), "reflect": last, "wrap": last + 1}[mode]
    if last < 0 or before > most or after > most:
        raise ValueError(f"{mode} padding of {before} and {after} is too wide for shape {x.shape}")
    left, right, step = {
        "edge": (0, last, 0),
        "reflect": (before, last - 1, -1),
        "wrap": (last + 1 - before, 0, 1),
    }[mode]
    return values.sliced(x, axis, left, before, step), values.sliced(x, axis, right, after, step)


def _lengths(call: Call, index: int) -> Shape:
    shape = tuple(call.integers(index) or ())
    if any(length < 0 for length in shape):
        raise ValueError(f"a shape has no negative length; got {shape}")
    return shape

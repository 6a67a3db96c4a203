"""What the operators that move data do to a shape, whether the data is a tensor or some sizes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.operators.calls import Call, axis_of

_ENDLESS = 2**62  # models write "to the end" as the largest int64, to which nothing can be added


class Stretch(NamedTuple):
    axis: int
    start: int
    length: int
    step: int


def reshape(call: Call, old: Shape) -> Shape:
    wanted = call.integers(1) or []
    copies = not call.attribute("allowzero")
    new = [old[axis] if copies and n == 0 else n for axis, n in enumerate(wanted)]
    open_axes = [axis for axis, n in enumerate(new) if n == -1]
    known = math.prod(n for axis, n in enumerate(new) if axis not in open_axes)
    if len(open_axes) == 1 and known > 0:
        new[open_axes[0]] = math.prod(old) // known
    if any(n < 0 for n in new) or math.prod(new) != math.prod(old):
        raise ValueError(f"shape {old} cannot become {wanted}")
    return tuple(new)


def flatten(call: Call, old: Shape) -> Shape:
    axis = call.attribute("axis", 1)
    return math.prod(old[:axis]), math.prod(old[axis:])


def squeeze(call: Call, old: Shape) -> Shape:
    axes = [axis_of(axis, len(old)) for axis in call.integers(1, "axes") or ()]
    axes = axes or [axis for axis, n in enumerate(old) if n == 1]
    if any(old[axis] != 1 for axis in axes):
        raise ValueError(f"axes {axes} of shape {old} must have length 1")
    return tuple([n for axis, n in enumerate(old) if axis not in axes])


def unsqueeze(call: Call, old: Shape) -> Shape:
    given, new = call.integers(1, "axes") or [], list(old)
    axes = {axis_of(axis, len(old) + len(given)) for axis in given}
    if len(axes) < len(given):
        raise ValueError(f"axes {given} name an axis twice")
    for axis in sorted(axes):
        new.insert(axis, 1)
    return tuple(new)


RESHAPES = {"Flatten": flatten, "Reshape": reshape, "Squeeze": squeeze, "Unsqueeze": unsqueeze}


def stretches(call: Call, shape: Shape) -> Iterator[Stretch]:
    """What a Slice takes along each of its axes."""
    starts, ends = call.integers(1, "starts") or [], call.integers(2, "ends") or []
    axes = [axis_of(axis, len(shape)) for axis in call.integers(3, "axes") or range(len(starts))]
    steps = [*map(int, call.integers(4) or [1] * len(starts))]
    if 0 in steps or len(set(axes)) < len(axes):
        raise ValueError(f"no step may be 0, and no axis repeated; got {steps} on axes {axes}")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = shape[axis]
        if step > 0:
            start, end = (_clamped(index, length, 0, length) for index in (start, end))
            count = (end - start + step - 1) // step
        else:
            # ONNX Runtime reads the largest int32 or int64 as "to the end" in either direction.
            end = -_ENDLESS if end in (2**31 - 1, 2**63 - 1) else end
            start, end = (
                _clamped(start, length, 0, length - 1),
                _clamped(end, length, -1, length - 1),
            )
            count = smaller((start - end - step - 1) // -step, length)
        yield Stretch(axis, start, larger(count, 0), step)


def _clamped(index: int, length: int, lowest: int, highest: int) -> int:
    if index < 0:
        return lowest if index <= -_ENDLESS else larger(index + length, lowest)
    return highest if index >= _ENDLESS else smaller(index, highest)

"""Arrays as loops over strided memory: broadcasting, and ordering and merging axes by stride.

Reductions and element-wise kernels both plan with it. Every size may be a launch's symbol.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import larger, smaller

Shape = tuple[int, ...]


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # in bytes, for each array

    @property
    def stride(self) -> int:
        """The first array's, which decides the order of the loops."""
        return self.strides[0]

    @property
    def distance(self) -> float:
        """Orders axes from the innermost. A broadcast axis comes last."""
        return abs(self.stride) or math.inf


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """By NumPy's rules, or None if they allow none."""
    result: list[int] = []
    for axis in range(-max(map(len, shapes)), 0):
        length, *others = (shape[axis] for shape in shapes if -axis <= len(shape))
        for other in others:
            if other != length and other != 1:
                if length != 1:
                    return None
                length = other
        result.append(length)
    return tuple(result)


def strides_over(shape: Shape, own: Shape, strides: Shape) -> Shape | None:
    """An array's strides when it is broadcast to `shape`, or None if it cannot be."""
    missing = len(shape) - len(own)
    if missing < 0 or any(n != size and n != 1 for n, size in zip(own, shape[missing:])):
        return None
    return (0,) * missing + tuple([0 if n == 1 else stride for n, stride in zip(own, strides)])


def memory_order(axes: Sequence[Axis]) -> list[int]:
    """The axes' positions, innermost first.

    Of two axes, the first array that moves along both decides. If none does, the later is inner.
    """

    def lies_inside(one: Axis, other: Axis) -> bool | None:
        if one.length == 1 or other.length == 1:
            return None
        pairs = zip(one.strides, other.strides)
        return next((abs(a) < abs(b) for a, b in pairs if a and b), None)

    order: list[int] = []
    for index in reversed(range(len(axes))):
        place = len(order)
        for earlier in reversed(range(len(order))):
            inside = lies_inside(axes[index], axes[order[earlier]])
            if inside is False:
                break
            place = earlier if inside else place
        order.insert(place, index)
    return order


def by_distance(axes: Sequence[Axis]) -> list[int]:
    """Like `memory_order`, for the first array alone. Its broadcast axes come last."""
    return sorted(range(len(axes)), key=lambda index: (axes[index].distance, -index))


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The same loops, innermost first, on the fewest axes."""
    result: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if result and axis.strides == tuple([result[-1].length * n for n in result[-1].strides]):
            result[-1] = Axis(result[-1].length * axis.length, result[-1].strides)
        else:
            result.append(axis)
    return tuple(result)


def dense_strides(shape: Sequence[int], order: Sequence[int], size: int) -> list[int]:
    """Strides without gaps, for elements of `size` bytes and axes in this order in memory."""
    strides = [0] * len(shape)
    for index in order:
        strides[index] = size
        size *= shape[index]
    return strides


def empty_in_order(
    steps: Steps, shape: Shape, order: Sequence[int], dtype: np.dtype[Any], *, aligned: bool = False
) -> View:
    """A new array whose axes lie in this order in memory, innermost first."""
    if len(order) > 1 and list(order) == sorted(order) and not aligned:
        return steps.fortran_empty(shape, dtype)
    stored = list(reversed(order))
    empty = steps.aligned_empty if aligned else steps.empty
    array = empty(tuple([shape[index] for index in stored]), dtype)
    if stored == sorted(stored):
        return array
    back = tuple(map(stored.index, sorted(stored)))
    return array.transposed(back)._replace(array=steps.before(np.ndarray.transpose, array, back))


def overlap(a: View, b: View) -> bool:
    """Whether the stretches of memory that two arrays span meet, as in `np.may_share_memory`."""
    (a_start, a_stop), (b_start, b_stop) = _span(a), _span(b)
    return larger(a_start, b_start) < smaller(a_stop, b_stop) and a.size != 0 and b.size != 0


def may_overlap_itself(view: View) -> bool:
    """False where each axis steps over all that the axes inside it span."""
    span = view.dtype.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(view.strides, view.shape) if n > 1):
        if stride < span:
            return True
        span += stride * (length - 1)
    return False


def _span(view: View) -> tuple[int, int]:
    start, stop = view.address, view.address + view.dtype.itemsize
    for length, stride in zip(view.shape, view.strides):
        if stride < 0:
            start += (length - 1) * stride
        else:
            stop += (length - 1) * stride
    return start, stop

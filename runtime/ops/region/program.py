"""Collecting a region's stages, and laying out the arena in which they pass values on."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

from jitgen.dtypes import S64
from jitgen.expr.graph import Node
from jitgen.expr.numpy_functions import known_value
from jitgen.runtime.machine.arrays import NUMPY_TYPES
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import example, larger
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.conv import core
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.region import merging, values
from jitgen.runtime.ops.region.stages import (
    Convolution,
    Opaque,
    Stage,
    StagePlanner,
    Store,
    inner_axis,
)
from jitgen.runtime.ops.region.values import Buffer, Value

_MOST_SOURCES, _MOST_COST = 8, 256  # of one stage's graph

Widths = Sequence[tuple[int, int]]  # before and after each axis


class Program:
    """Its methods return values, and add the stages that those need."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._stages: list[Stage] = []
        self._zero_padded: dict[Buffer, tuple[Value, Value, Widths]] = {}  # after, before, by what

    def apply(self, function: Callable[..., Node], *operands: Value) -> Value:
        """An element-wise function. An operand that it would compute many times is stored first."""
        result = values.combined(function, operands)
        is_large = len(result.sources) > _MOST_SOURCES or result.cost > _MOST_COST
        early = [
            bool(x.sources) and not x.is_view and (is_large or _is_broadcast(x, result.shape))
            for x in operands
        ]
        if not any(early):
            return result
        operands = tuple([self.stored(x) if store else x for x, store in zip(operands, early)])
        return values.combined(function, operands)

    def shared(self, x: Value) -> Value:
        """A value that several stages will read."""
        streams = x.streams
        is_cheap = x.cost <= merging.CHEAP and len(streams) <= 1
        is_post_op = any(each.buffer.has_one_reader for each in streams)
        if x.is_view or not x.sources or (is_cheap and not is_post_op):
            for each in streams:
                each.buffer.has_one_reader = False
            return x
        return self.stored(x)

    def stored(self, x: Value, order: Shape | None = None) -> Value:
        result = values.dense(x.shape, x.dtype, x.order if order is None else order)
        self.store(x, result)
        return result

    def store(self, x: Value, target: Value) -> None:
        """`target` is a view of the same shape."""
        if math.prod(x.shape):
            self._stages.append(Store(x, target.sources[0]))

    def reshaped(self, x: Value, shape: Shape) -> Value:
        if not math.prod(shape):
            return values.number(0, x.dtype, shape)
        result = values.reshaped(x, shape)
        return result or self.reshaped(self.stored(x, values.c_order(x.rank)), shape)

    def joined(self, parts: Sequence[Value], axis: int) -> Value:
        edges = [0, *accumulate(part.shape[axis] for part in parts)]
        shape = values.replaced(parts[0].shape, axis, edges[-1])
        if any(part.shape != values.replaced(shape, axis, part.shape[axis]) for part in parts):
            shapes = " and ".join(str(part.shape) for part in parts)
            raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
        result = values.dense(shape, parts[0].dtype, values.best_order(parts))
        for part, start in zip(parts, edges):
            self.store(part, values.sliced(result, axis, start, part.shape[axis]))
        return result

    def padded(self, x: Value, widths: Widths, fill: Value) -> Value:
        if not any(before or after for before, after in widths):
            return x
        shape = tuple([before + n + after for n, (before, after) in zip(x.shape, widths)])
        result = inside = values.dense(shape, x.dtype, x.order)
        for axis, (length, (before, after)) in enumerate(zip(x.shape, widths)):
            for start, width in (0, before), (before + length, after):
                border = values.sliced(inside, axis, start, width)
                self.store(values.expanded(fill, border.shape), border)
            inside = values.sliced(inside, axis, before, length)
        self.store(x, inside)
        if known_value(fill.node) == 0:
            self._zero_padded[result.sources[0].buffer] = result, x, widths
        return result

    def unpadded(self, x: Value) -> tuple[Value, Widths]:
        """An image without the zeros that `padded` put around it, and their widths."""
        if x.is_view and (found := self._zero_padded.get(x.sources[0].buffer)):
            result, inside, widths = found
            is_fixed = all(type(width) is int for pair in widths for width in pair)
            if result is x and is_fixed and not any((*widths[0], *widths[1])) and all(inside.shape):
                return inside, widths[2:]
        return x, [(0, 0)] * (x.rank - 2)

    def reduced(self, x: Value, reduction: str, axes: Sequence[int]) -> Value:
        """The reduced axes are kept, with length 1."""
        axes = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
        dtype = S64 if reduction.startswith("arg") else x.dtype
        if not axes:
            return x if dtype == x.dtype else values.number(0, dtype, x.shape)
        if not math.prod(x.shape[axis] for axis in axes):
            raise ValueError(f"a region reduces no empty axis; got shape {x.shape}")
        shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
        result, x = values.dense(shape, dtype, x.order), x if x.sources else self.stored(x)
        if math.prod(shape):
            self._stages.append(Store(x, result.sources[0], reduction, axes))
        return result

    def convolved(self, x: Value, spec: ConvSpec, packer: core.Packer) -> Value:
        """`x` and the result have their channels on the second axis, whatever their layout."""
        if x.rank != spec.rank + 2:
            raise ValueError(f"X must have {spec.rank + 2} axes; got shape {x.shape}")
        order = values.channels_last(x.rank)
        result = values.dense(core.result_shape(spec, x.shape), x.dtype, order)
        if not (x.is_view and x.streams and inner_axis(x.sources[0], x.shape)):
            x = self.stored(x, order)
        if x.shape[0]:
            (source,), (target,) = x.sources, result.sources
            target.buffer.has_one_reader = True
            self._stages.append(Convolution(spec, packer, source, x.shape, target, result.shape))
        return result

    def fill(self, planner: StagePlanner, results: Sequence[Value], *operands: Value) -> None:
        """Have a planner of the caller's write new buffers. The operands are views."""
        self._stages.append(Opaque(planner, results, operands))

    def run(self, call: Callable[[StagePlanner, Sequence[View]], None]) -> None:
        """Lay out the arena, and `call` each stage's planner with its views."""
        stages = merging.merged(self._stages)
        calls = [stage.call(self.steps) for stage in stages]
        self._allocate(stages)
        for planner, arrays in calls:
            views = [
                View(cast(int, buffer.address) + offset, shape, strides, NUMPY_TYPES[dtype])
                for (buffer, dtype, offset, strides), shape in arrays
            ]
            call(planner, views)

    def _allocate(self, stages: Sequence[Stage]) -> None:
        """Buffers that are not alive together share a slot, which is as large as the largest.

        Any choice of a free slot is right for all sizes. This call's only make it a tight one.
        """
        uses = [dict.fromkeys(each.buffer for each in (*x.targets, *x.sources)) for x in stages]
        last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        sizes, free, slots = list[int](), list[int](), dict[Buffer, int]()
        for index, buffers in enumerate(uses):
            for buffer in (each for each in buffers if each.address is None and each not in slots):
                if not free:
                    free.append(len(sizes))
                    sizes.append(0)
                wanted = example(buffer.nbytes)
                slot = min(free, key=lambda n: abs(example(sizes[n]) - wanted))
                free.remove(slot)
                slots[buffer], sizes[slot] = slot, larger(sizes[slot], buffer.nbytes)
            # The latest to be freed comes first, as it is the likeliest to be in the cache.
            free[:0] = [
                slots[each] for each in buffers if last_use[each] == index and each in slots
            ]
        starts = [*map(self.steps.scratch, sizes)]  # apart, as an allocator reuses those best
        for buffer, slot in slots.items():
            buffer.address = starts[slot]


def _is_broadcast(x: Value, shape: Shape) -> bool:
    padded = (1,) * (len(shape) - x.rank) + x.shape
    return any(own == 1 and length != 1 for own, length in zip(padded, shape))

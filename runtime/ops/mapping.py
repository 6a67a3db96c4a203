"""The planner of an element-wise kernel: the order of its loops, its copies and its tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgen.dtypes import DType, dtype_named
from jitgen.kernels.loops.elementwise import Body, ElementwiseConfig, Operand, generate
from jitgen.runtime.machine import cache, tuning
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import (
    Axis,
    Shape,
    empty_in_order,
    memory_order,
    merged,
    overlap,
    strides_over,
)

NumpyType = np.dtype[Any]
Source = tuple[View, NumpyType]  # with the type that the kernel is to read it as

_ELEMENT_COST = 4
_ENOUGH_ROWS = 64  # to share out evenly


def run(
    steps: Steps,
    body: Body,
    lanes: DType,
    shape: Shape,
    sources: Sequence[Source],
    outputs: Sequence[View | NumpyType],
) -> list[Any]:
    """Each output: the array given, or else a new one in the inputs' order in memory."""
    given = [output for output in outputs if isinstance(output, View)]
    order = memory_order(_axes(shape, [*given, *(view for view, _ in sources)]))
    targets = [_target(steps, output, shape, order) for output in outputs]
    if targets[0].size:
        written = [target for target in targets if any(target is output for output in given)]
        read = [_readable(steps, source, shape, order, written) for source in sources]
        _run_kernel(steps, body, lanes, read, targets, order)
    results: list[Any] = []
    for output, target in zip(outputs, targets):
        if not isinstance(output, View):
            results.append(target if shape else steps.scalar(target.address, target.dtype))
            continue
        if target is not output:
            steps.after(np.copyto, output, target)
        results.append(output)
    return results


def _axes(shape: Shape, views: Sequence[View]) -> list[Axis]:
    strides = [strides_over(shape, view.shape, view.strides) or () for view in views]
    return list(map(Axis, shape, zip(*strides)))


def _target(steps: Steps, output: View | NumpyType, shape: Shape, order: list[int]) -> View:
    if not isinstance(output, View):
        return empty_in_order(steps, shape, order, output)
    if output.transposed(order[::-1]).is_dense:
        return output
    return empty_in_order(steps, shape, order, output.dtype)


def _readable(
    steps: Steps, source: Source, shape: Shape, order: list[int], written: list[View]
) -> View:
    """Dense or repeated on the innermost axis, and with no element stored before it is loaded."""
    view, dtype = source
    if not view.ndim and view.dtype == np.float64 and dtype == np.float32:  # a Python float
        return View(steps.table([steps.float32_bits(view)]), (), (), dtype)
    axes = _axes(shape, [view])
    inner = next((axes[index].stride for index in order if shape[index] != 1), 0)
    is_plain = view.dtype == dtype and (inner == dtype.itemsize or inner == 0)
    if is_plain and not any(_clash(view, target) for target in written):
        return view
    missing = len(shape) - view.ndim
    own_order = [index - missing for index in order if index >= missing]
    copy = empty_in_order(steps, view.shape, own_order, dtype)
    steps.before(np.copyto, copy, view, "unsafe")
    return copy


def _clash(source: View, target: View) -> bool:
    def place(view: View) -> object:
        return view.address, view.dtype.itemsize, view.shape, view.strides

    return overlap(source, target) and place(source) != place(target)


def _run_kernel(
    steps: Steps, body: Body, lanes: DType, read: list[View], written: list[View], order: list[int]
) -> None:
    operands = [*read, *written]
    axes = _axes(written[0].shape, operands)
    single = Axis(1, tuple([view.dtype.itemsize for view in operands]))
    loops = merged(axes[index] for index in order)[::-1] or (single,)
    dtypes = [dtype_named(view.dtype.name) for view in operands]
    inputs = [Operand(dtype, step == 0) for dtype, step, _ in zip(dtypes, loops[-1].strides, read)]
    config = ElementwiseConfig(body, lanes, tuple(inputs), tuple(dtypes[len(read) :]), len(loops))

    size, lengths, split = written[0].size, [loop.length for loop in loops], 0
    if len(loops) > 1 and size * _ELEMENT_COST >= tuning.THREAD_COST and lengths[0] < _ENOUGH_ROWS:
        split = max(range(len(loops)), key=lengths.__getitem__)
    outer_strides = [stride for loop in loops[:-1] for stride in loop.strides]

    def task(first: int, stop: int) -> list[int]:
        starts = [view.address + first * step for view, step in zip(operands, loops[split].strides)]
        return [*lengths[:split], stop - first, *lengths[split + 1 :], *starts, *outer_strides]

    share_out(steps, cache.load(generate, config), lengths[split], task, size * _ELEMENT_COST, size)

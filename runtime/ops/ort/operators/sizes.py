"""Arithmetic on shapes. It is done while a run is planned, so it does not cut a region."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.operators import shapes
from jitgen.runtime.ops.ort.operators.calls import Call, Sizes, as_sizes, axis_of


def shape_of(call: Call) -> Sizes:
    return as_sizes(call.tensor().shape[call.attribute("start") : call.attribute("end")])


def gather(call: Call) -> Sizes:
    data, indices = call.sizes(), call.sizes(1).astype(np.int64)
    axis = axis_of(call.attribute("axis", 0), data.ndim)
    shape = *data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]
    return data.take(indices.ravel(), axis).reshape(shape)


def concat(call: Call) -> Sizes:
    return np.concatenate([call.sizes(index) for index in range(len(call))], call.attribute("axis"))


def sliced(call: Call) -> Sizes:
    data = call.sizes()
    for axis, start, length, step in shapes.stretches(call, data.shape):
        data = data.take(int(start) + step * np.arange(int(length)), axis)
    return data


def reshaped(rule: Callable[[Call, Shape], Shape], call: Call) -> Sizes:
    data = call.sizes()
    return data.reshape([*map(int, rule(call, data.shape))])


def _arithmetic(function: Callable[[int, int], int], call: Call) -> Sizes:
    left, right = np.broadcast_arrays(call.sizes(0), call.sizes(1))
    return as_sizes([*map(function, left.flat, right.flat)], left.shape)


def _truncated_quotient(a: int, b: int) -> int:
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


ARITHMETIC = {
    "Add": partial(_arithmetic, operator.add),
    "Sub": partial(_arithmetic, operator.sub),
    "Mul": partial(_arithmetic, operator.mul),
    "Div": partial(_arithmetic, _truncated_quotient),
}

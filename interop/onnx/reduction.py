"""ReduceSum, ReduceMean, ReduceMax, ReduceMin, ReduceProd, ReduceL1 and ReduceL2 nodes."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

import jitgen
from jitgen.interop.onnx.nodes import ELEMENTS, FLOATS, INTEGERS, Array, Node, Value
from jitgen.runtime.ops.ort.call import Call

_REALS = FLOATS | {TensorProto.DOUBLE}
_LEAST_ELEMENTS = 2**18
_SHORT_RUN = 16

REDUCTIONS: dict[str, tuple[Callable[..., Any], frozenset[int]]] = {
    "ReduceSum": (jitgen.sum, _REALS | INTEGERS),
    "ReduceProd": (jitgen.prod, _REALS | INTEGERS),
    "ReduceMax": (jitgen.max, ELEMENTS),
    "ReduceMin": (jitgen.min, ELEMENTS),
    "ReduceMean": (jitgen.mean, _REALS),
    "ReduceL1": (partial(jitgen.vector_norm, ord=1), _REALS),
    "ReduceL2": (jitgen.vector_norm, _REALS),
}


class Reduction:
    def __init__(self, node: Node) -> None:
        self._reduce, elements = REDUCTIONS[node.op_type]
        node.require(elements, {"axes", "keepdims", "noop_with_empty_axes"})
        self._axes = node.attributes.get("axes", [])  # an input in later opsets
        self._keepdims = bool(node.choice("keepdims", 1, 0))
        self._no_axes = () if node.choice("noop_with_empty_axes", 0, 1) else None
        self.worthwhile = _is_worthwhile(node)

    def __call__(self, call: Call) -> None:
        data, given = call.input(0), call.input(1)
        axes = self._axes if given is None else given.ravel().tolist()
        axis = tuple({normalize_axis_index(each, data.ndim) for each in axes}) or self._no_axes
        if data.size or self._reduce not in (jitgen.max, jitgen.min):
            result = self._reduce(data, axis=axis, keepdims=self._keepdims)
        else:
            nothing = _limits(data)[self._reduce is jitgen.min]
            result = self._reduce(data, axis=axis, keepdims=self._keepdims, initial=nothing)
        output = call.output(0, result.shape)
        np.copyto(output, result, casting="unsafe")  # integers wrap, as they do in their own type


def _limits(data: Array) -> tuple[float, float]:
    if data.dtype.kind in "iu":
        return np.iinfo(data.dtype).min, np.iinfo(data.dtype).max
    return (False, True) if data.dtype.kind == "b" else (-np.inf, np.inf)


def _is_worthwhile(node: Node) -> bool:
    """Only where ONNX Runtime has no vectorised loop: elsewhere both wait for memory."""
    data, given = node.inputs[0] or Value(), node.inputs[1]
    axes = node.attributes.get("axes", []) if given is None else given.content
    if not data.shape or axes is None or not np.size(axes):
        return False
    # A reduction is cheap, so a wrong guess at an open dimension would cost more than it gains.
    if math.prod(1 if size is None else size for size in data.shape) < _LEAST_ELEMENTS:
        return False
    rank = len(data.shape)
    named = {int(axis) % rank for axis in np.ravel(axes)}
    last_reduced, alike = next(groupby(axis in named for axis in reversed(range(rank))))
    innermost_run = data.likely_size(slice(-len(list(alike)), None))
    return (
        innermost_run < _SHORT_RUN
        or node.op_type in ("ReduceL1", "ReduceL2")
        or (node.op_type in ("ReduceMax", "ReduceMin", "ReduceProd") and not last_reduced)
    )

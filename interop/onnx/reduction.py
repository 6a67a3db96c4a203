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
from jitgen.interop.onnx.nodes import ELEMENTS, FLOATS, INTEGERS, NOT_WORTH_IT, Array, NodeInfo
from jitgen.runtime.ops.ort.tensors import NodeTensors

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


class ReduceOperator:
    only_on_jitgen = False

    def __init__(self, node: NodeInfo) -> None:
        self._reduce, elements = REDUCTIONS[node.op_type]
        node.require(elements, {"axes", "keepdims", "noop_with_empty_axes"})
        self._axes = node.attributes.get("axes", [])  # an input in later opsets
        self._keepdims = bool(node.choice("keepdims", 1, 0))
        self._no_axes = () if node.choice("noop_with_empty_axes", 0, 1) else None
        self._checks_overflow = _may_overflow_64_bits(node)
        self.reason_to_leave = _reason_to_leave(node)

    def __call__(self, tensors: NodeTensors) -> None:
        data, given = tensors.input(0), tensors.input(1)
        axes = self._axes if given is None else given.ravel().tolist()
        axis = tuple({normalize_axis_index(each, data.ndim) for each in axes}) or self._no_axes
        reduce = partial(self._reduce, axis=axis, keepdims=self._keepdims)
        if not data.size and self._reduce in (jitgen.max, jitgen.min):
            result = reduce(data, initial=_limits(data)[self._reduce is jitgen.min])
        elif not data.size and self._reduce is jitgen.mean:  # 0, as in ONNX Runtime
            result = jitgen.sum(data, axis=axis, keepdims=self._keepdims)
        else:
            result = reduce(data)
        output = tensors.output(0, result.shape)
        if data.dtype.kind not in "iu":
            output[...] = result
            return
        lowest, highest = _limits(data)  # integers saturate, as in ONNX Runtime
        output[...] = np.clip(result, lowest, highest)
        if self._checks_overflow:
            estimate = reduce(data.astype(np.float64))
            wrapped = abs(estimate - result) > 2.0**63  # by a multiple of 2**64
            output[wrapped & (estimate < 0)], output[wrapped & (estimate > 0)] = lowest, highest


def _limits(data: Array) -> tuple[float, float]:
    if data.dtype.kind in "iu":
        return np.iinfo(data.dtype).min, np.iinfo(data.dtype).max
    return (False, True) if data.dtype.kind == "b" else (-np.inf, np.inf)


def _may_overflow_64_bits(node: NodeInfo) -> bool:
    if node.op_type == "ReduceSum":
        return node.element in (TensorProto.INT64, TensorProto.UINT64)
    return node.op_type == "ReduceProd" and node.element in INTEGERS


def _reason_to_leave(node: NodeInfo) -> str | None:
    """Take one only where ONNX Runtime has no vectorised loop: elsewhere both wait for memory."""
    data, given = node.input(0), node.inputs[1]
    shape = data.likely_shape
    axes = node.attributes.get("axes", []) if given is None else given.content
    if shape is None or axes is None:
        return "its shape or its axes are not known when the model loads"
    # A reduction is cheap, so a wrong guess at an open dimension would cost more than it gains.
    small = math.prod(1 if size is None else size for size in shape) < _LEAST_ELEMENTS
    if small or not np.size(axes) or _may_overflow_64_bits(node):
        return NOT_WORTH_IT
    rank = len(shape)
    named = {int(axis) % rank for axis in np.ravel(axes)}
    last_reduced, alike = next(groupby(axis in named for axis in reversed(range(rank))))
    innermost_run = data.likely_size(slice(-len(list(alike)), None))
    faster = (
        innermost_run < _SHORT_RUN
        or node.op_type in ("ReduceL1", "ReduceL2")
        or (node.op_type in ("ReduceMax", "ReduceMin", "ReduceProd") and not last_reduced)
    )
    return None if faster else NOT_WORTH_IT

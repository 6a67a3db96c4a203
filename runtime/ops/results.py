"""Storing a graph's tensors as a call's results: new arrays, NumPy scalars, or the caller's own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import empty_in_order, may_overlap_itself, overlap
from jitgen.runtime.ops.fusion.tensors import Graph, Tensor

_ALIGNED_BYTES = 2**19  # from here, stores that split cache lines cost more than aligning does


class Result(NamedTuple):
    tensor: Tensor
    out: View | None = None  # of the same shape
    order: Sequence[int] | None = None  # of a new array's axes; by default as the inputs' lie


def store_results(
    steps: Steps, graph: Graph, results: Sequence[Result], read: Sequence[View]
) -> list[Any]:
    """What a planner returns for each. `read` are the arrays that an `out` might overlap."""
    groups: list[list[int]] = []
    for n, (tensor, out, _) in enumerate(results):
        if same := [each for each in groups if results[each[0]].tensor.shape == tensor.shape]:
            same[0].append(n)
        else:
            groups.append([n])
        for _, other, _ in results[:n] if out else ():
            if out and other and overlap(out, other):
                steps.before(_check_separate, out, other)
    in_place = graph.is_element_wise and len(groups) == 1

    targets: dict[int, View] = {}
    for group in groups:
        tensors = [results[n].tensor for n in group]
        shape, order = tensors[0].shape, None
        for n, tensor in zip(group, tensors):
            out = results[n].out
            if out and _is_plain(out) and not any(_clash(x, out, in_place) for x in read):
                targets[n] = out
                continue
            dtype = out.dtype.newbyteorder("=") if out else NUMPY_TYPES[tensor.dtype]
            if not shape and not out:
                targets[n] = View(steps.table([0]), (), (), dtype)
            else:
                order = order or graph.memory_order(tensors)
                aligned = math.prod(shape) * dtype.itemsize >= _ALIGNED_BYTES
                chosen = results[n].order or order
                targets[n] = empty_in_order(steps, shape, chosen, dtype, aligned=aligned)
        graph.store(tensors, [targets[n] for n in group])
    return [_finished(steps, result, targets[n]) for n, result in enumerate(results)]


def _finished(steps: Steps, result: Result, target: View) -> Any:
    if result.out is None:
        return target if target.shape else steps.scalar(target.address, target.dtype)
    if target is not result.out:
        steps.after(np.copyto, result.out, target)
    return result.out


def _is_plain(out: View) -> bool:
    return out.dtype.isnative and not may_overlap_itself(out)


def _clash(source: View, target: View, in_place: bool) -> bool:
    """Whether an element could be stored before it is loaded."""

    def place(view: View) -> object:
        return view.address, view.dtype.itemsize, view.shape, view.strides

    return overlap(source, target) and not (in_place and place(source) == place(target))


def _check_separate(one: Array, other: Array) -> None:
    if np.shares_memory(one, other):
        raise ValueError("out must be separate arrays; got two that overlap")

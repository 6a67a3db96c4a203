"""The public post-ops, and the checks that every operator makes on a sequence of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.expr.graph import Node
from jitgen.expr.post_ops import BINARY, ELTWISE, OPERAND, VALUE, PostOpGraph, accumulate, compose
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import as_float, real_array

MAX_POST_OPS = 32

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@lru_cache(maxsize=1024)  # callers often make their post-ops anew for each call
def _graph_of(function: Callable[..., Node], *arguments: object) -> Node:
    return function(VALUE, *arguments)


class _PostOp:
    _graph: Node

    def _define(self, function: Callable[..., Node], *arguments: object) -> None:
        object.__setattr__(self, "_graph", _graph_of(function, *arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        """A public name and its arguments, so that a pickle outlives changes to the internals."""
        return type(self), tuple([value for name, value in vars(self).items() if name != "_graph"])


@dataclass(frozen=True)
class Eltwise(_PostOp):
    """Apply an activation or another function, such as "relu", to each result.

    docs/reductions.md lists the functions, and what `alpha` and `beta` mean to each.
    """

    __module__ = "jitgen"

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        _check_name("Eltwise", self.name, ELTWISE)
        values = list(ELTWISE[self.name].__defaults__ or ())
        for index, (label, given) in enumerate((("alpha", self.alpha), ("beta", self.beta))):
            if given is None:
                continue
            if index >= len(values):
                raise ValueError(f"Eltwise({self.name!r}) takes no {label}; got {given!r}")
            values[index] = _number(label, given, may_be_infinite=math.isinf(values[index]))
        self._define(ELTWISE[self.name], *values)


@dataclass(frozen=True, eq=False)
class Binary(_PostOp):
    """Combine each result with an operand, as "add" does. docs/reductions.md lists the names.

    The operand is read at each call, as float32, and broadcast to the result by NumPy's rules.
    """

    __module__ = "jitgen"

    name: str
    operand: ArrayLike

    def __post_init__(self) -> None:
        _check_name("Binary", self.name, BINARY)
        real_array("operand", self.operand)
        self._define(BINARY[self.name], OPERAND)


@dataclass(frozen=True)
class Accumulate(_PostOp):
    """Add `scale` times what `out` held before the call."""

    __module__ = "jitgen"

    scale: float = 1.0

    def __post_init__(self) -> None:
        self._define(accumulate, _number("scale", self.scale))


class Traced:
    """An element-wise Python function as a post-op. The arrays that it uses become operands."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        from jitgen.runtime.ops.capturing import trace_with_arrays

        self.function = function
        self._graph, self.operands = trace_with_arrays(function, VALUE)

    def __repr__(self) -> str:
        return repr(self.function)


_Step = Eltwise | Binary | Accumulate | Traced
PostOp = _Step | Callable[[Any], Any]


class CheckedPostOps(NamedTuple):
    graph: PostOpGraph  # hashable, for a kernel's config
    operands: tuple[Array, ...]  # float32, with any strides, not yet broadcast


def check(post_ops: Sequence[PostOp], *, has_out: bool, name: str = "post_ops") -> CheckedPostOps:
    """Split a caller's `post_ops` into what a kernel is made from and what it reads."""
    steps = traced(post_ops, name)
    graph = compose(*[step._graph for step in steps])
    if graph.accumulates and not has_out:
        raise ValueError("post_ops has an Accumulate, which adds to out; pass out=")
    if len(graph.operands) > MAX_POST_OPS:
        raise ValueError(
            f"{name} may read at most {MAX_POST_OPS} arrays; got {len(graph.operands)}"
        )
    return CheckedPostOps(graph, operands_of(steps))


def traced(post_ops: Sequence[PostOp], name: str = "post_ops") -> tuple[_Step, ...]:
    """The same steps, with each function called once and for all."""
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"{name} must be a list or tuple of post-ops; got {post_ops!r}")
    if len(post_ops) > MAX_POST_OPS:
        raise ValueError(f"{name} may have at most {MAX_POST_OPS} steps; got {len(post_ops)}")
    for index, op in enumerate(post_ops):
        if not isinstance(op, _Step) and (isinstance(op, type) or not callable(op)):
            raise TypeError(
                f"{name}[{index}] must be an Eltwise, a Binary, an Accumulate or an element-wise "
                f"function; got {op!r}"
            )
    return tuple([op if isinstance(op, _Step) else Traced(op) for op in post_ops])


def operands_of(steps: Sequence[PostOp]) -> tuple[Array, ...]:
    """What `traced` steps read, as it is now."""
    arrays: list[ArrayLike] = []
    for step in steps:
        if isinstance(step, Binary):
            arrays.append(step.operand)
        elif isinstance(step, Traced):
            arrays += step.operands
    return tuple([np.asarray(array, np.float32) for array in arrays])


def _check_name(kind: str, name: object, valid: Collection[str]) -> None:
    if not isinstance(name, str) or name not in valid:
        raise ValueError(f"{kind}'s name must be one of {', '.join(valid)}; got {name!r}")


def _number(label: str, value: object, *, may_be_infinite: bool = False) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{label} must be a real number; got {value!r}")
    number = as_float(value) + 0.0  # -0.0 equals 0.0, so the two must make the same kernel
    if abs(number) <= _LARGEST_FLOAT32:
        return number
    if may_be_infinite and not math.isnan(number):
        return math.copysign(math.inf, number)
    raise ValueError(f"{label} must be a number within float32's range; got {value!r}")

"""The public post-ops, and the checks that every operator makes on a chain of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.expr.post_ops import ACCUMULATE, BINARY, ELTWISE, Chain, Step, accumulates
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import as_float, real_array

MAX_POST_OPS = 32

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class _PostOp:
    def __reduce__(self) -> tuple[Any, ...]:
        """A public name and its arguments, so that a pickle outlives changes to the internals."""
        return type(self), tuple([value for name, value in vars(self).items() if name != "_step"])


@dataclass(frozen=True)
class Eltwise(_PostOp):
    """Apply a function to each result.

    `relu` (negative slope `alpha=0`), `linear` (`alpha * x + beta`, by default 1 and 0), `clip`
    (to `alpha` and `beta`, by default unbounded) and `swish` (`x * sigmoid(alpha * x)`, `alpha=1`)
    take numbers. `sigmoid`, `tanh`, `exp`, `log`, `sqrt`, `square`, `abs` and `gelu` take none.
    """

    __module__ = "jitgen"

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        _check_name("Eltwise", self.name, ELTWISE)
        values = list(ELTWISE[self.name].defaults)
        for index, (label, given) in enumerate((("alpha", self.alpha), ("beta", self.beta))):
            if given is None:
                continue
            if index >= len(values):
                raise ValueError(f"Eltwise({self.name!r}) takes no {label}; got {given!r}")
            values[index] = _number(label, given, may_be_infinite=self.name == "clip")
        if self.name == "clip" and values[0] > values[1]:
            raise ValueError(f"clip needs alpha <= beta; got alpha={values[0]}, beta={values[1]}")
        object.__setattr__(self, "_step", Step(self.name, *values))


@dataclass(frozen=True, eq=False)
class Binary(_PostOp):
    """`result <name> operand`, for `add`, `sub`, `mul`, `div`, `min` or `max`.

    The operand is read at each call, as float32, and broadcast to the result by NumPy's rules.
    """

    __module__ = "jitgen"

    name: str
    operand: ArrayLike

    def __post_init__(self) -> None:
        _check_name("Binary", self.name, BINARY)
        real_array("operand", self.operand)
        object.__setattr__(self, "_step", Step(self.name))


@dataclass(frozen=True)
class Accumulate(_PostOp):
    """Add `scale` times what `out` held before the call."""

    __module__ = "jitgen"

    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_step", Step(ACCUMULATE, _number("scale", self.scale)))


PostOp = Eltwise | Binary | Accumulate


class Checked(NamedTuple):
    chain: Chain  # hashable, for a kernel's config
    operands: tuple[Array, ...]  # one for each Binary: float32, with any strides, not yet broadcast


def check(post_ops: Sequence[PostOp], *, has_out: bool) -> Checked:
    """Split a caller's `post_ops` into what a kernel is made from and what it reads."""
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list or tuple of post-ops; got {post_ops!r}")
    if len(post_ops) > MAX_POST_OPS:
        raise ValueError(f"post_ops may have at most {MAX_POST_OPS} steps; got {len(post_ops)}")
    for index, post_op in enumerate(post_ops):
        if not isinstance(post_op, PostOp):
            raise TypeError(
                f"post_ops[{index}] must be an Eltwise, a Binary or an Accumulate; got {post_op!r}"
            )
    chain = tuple([vars(post_op)["_step"] for post_op in post_ops])
    if not has_out and accumulates(chain):
        raise ValueError("post_ops has an Accumulate, which adds to out; pass out=")
    operands = [np.asarray(op.operand, np.float32) for op in post_ops if isinstance(op, Binary)]
    return Checked(chain, tuple(operands))


def broadcast_strides(operand: Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A Binary operand's byte strides over a result of this shape: 0 where it repeats."""
    return strides_over(shape, operand.shape, operand.strides)


def strides_over(
    shape: tuple[int, ...], own: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, ...]:
    """`broadcast_strides`, from the operand's `own` shape and its strides."""
    missing = len(shape) - len(own)
    if missing < 0 or any(n not in (1, size) for n, size in zip(own, shape[missing:])):
        raise ValueError(
            f"post_ops has a Binary operand of shape {own}, which does not broadcast to the "
            f"result's shape {shape}"
        )
    return (0,) * missing + tuple([0 if n == 1 else stride for n, stride in zip(own, strides)])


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

"""Checking a convolution's arguments, and describing it apart from its arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.dtypes import DType
from jitgen.expr.post_ops import NO_POST_OPS, PostOpGraph
from jitgen.kernels.conv.config import PADDING_MODES
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops import post_ops as post
from jitgen.runtime.ops.checks import flag, integer, real_array
from jitgen.runtime.ops.conv import checks
from jitgen.runtime.ops.conv.algorithms import ERROR_BOUNDS
from jitgen.runtime.ops.conv.geometry import Dimension, Options
from jitgen.runtime.ops.conv.weights import Parameters
from jitgen.runtime.ops.post_ops import PostOp

ALGORITHMS = ("auto", "direct")

_MAX_TAPS = 2**22


class ConvSpec(NamedTuple):
    weight_shape: tuple[int, ...]
    weight_dtype: np.dtype[Any]
    groups: int
    options: Options
    transposed: bool
    channels_last: bool = False
    padding_mode: str = "zeros"
    biased: bool = False
    scaled: bool = False
    out_dtype: DType | None = None
    pre_ops: PostOpGraph = NO_POST_OPS
    post_ops: PostOpGraph = NO_POST_OPS
    algorithm: str = "auto"
    precision: str = "highest"
    error_share: float = 1.0  # of the bound for that precision

    @property
    def error_bound(self) -> float:
        return ERROR_BOUNDS[self.precision] * self.error_share

    @property
    def rank(self) -> int:
        return len(self.weight_shape) - 2

    @property
    def channels(self) -> tuple[int, int]:
        """Those of the input and of the result."""
        whole, grouped = self.weight_shape[0], self.weight_shape[1] * self.groups
        return (whole, grouped) if self.transposed else (grouped, whole)

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return self.options.dimensions(self.weight_shape[2:], transposed=self.transposed)


def checked_weight(value: ArrayLike) -> Array:
    weight = real_array("weight", value)
    check_weight_shape("weight", weight.shape)
    return weight


def check_weight_shape(name: str, shape: tuple[int, ...]) -> None:
    if not 3 <= len(shape) <= 5 or 0 in shape:
        raise ValueError(
            f"{name} must have two channel axes and one to three kernel axes, none of them empty; "
            f"got shape {shape}"
        )
    if math.prod(shape[2:]) > _MAX_TAPS:
        raise ValueError(f"{name} may have at most {_MAX_TAPS} taps; got shape {shape}")


def checked_groups(groups: int, weight_shape: tuple[int, ...]) -> int:
    groups = integer("groups", groups, 1)
    if weight_shape[0] % groups:
        raise ValueError(f"groups must divide weight's first axis, {weight_shape[0]}; got {groups}")
    if max(weight_shape[0], weight_shape[1] * groups) > checks.MAX_CHANNELS:
        raise ValueError(
            f"weight may have at most {checks.MAX_CHANNELS} input or output channels; got shape "
            f"{weight_shape} in {groups} groups"
        )
    return groups


def describe(
    weight: Array,
    bias: ArrayLike | None,
    groups: int,
    options: Options,
    *,
    transposed: bool,
    channels_last: bool,
    padding_mode: str = "zeros",
    pre_ops: Sequence[PostOp] = (),
    post_ops: Sequence[PostOp] = (),
    algorithm: str,
    precision: str,
    scale: ArrayLike | None,
    out_dtype: DTypeLike | None,
) -> tuple[ConvSpec, Parameters]:
    spec = ConvSpec(
        weight.shape,
        weight.dtype,
        checked_groups(groups, weight.shape),
        options,
        transposed,
        flag("channels_last", channels_last),
        checks.choice("padding_mode", padding_mode, PADDING_MODES),
        biased=bias is not None,
        scaled=scale is not None,
        out_dtype=None if out_dtype is None else checks.result_type("out_dtype", out_dtype),
        pre_ops=post.check(pre_ops, has_out=True, name="pre_ops").graph,
        post_ops=post.check(post_ops, has_out=True).graph,
        algorithm=checks.choice("algorithm", algorithm, ALGORITHMS),
        precision=checks.choice("precision", precision, ERROR_BOUNDS),
    )
    if spec.pre_ops.accumulates:
        raise ValueError("pre_ops cannot have an Accumulate; put it in post_ops")
    channels = spec.channels[1]
    if scale is not None and not real_array("scale", scale).ndim:
        scale = np.full(channels, scale)
    vectors = _by_channel("bias", bias, channels), _by_channel("scale", scale, channels)
    return spec, Parameters(weight, *vectors)


def _by_channel(name: str, value: ArrayLike | None, channels: int) -> Array | None:
    if value is None:
        return None
    values = real_array(name, value)
    if values.shape != (channels,):
        raise ValueError(
            f"{name} must have shape ({channels},), a value for each output channel; "
            f"got {values.shape}"
        )
    return values.astype(np.float32, order="C")

"""The arithmetic of one axis of a convolution, and the options that set it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jitgen.runtime.ops.checks import LARGEST, integer
from jitgen.runtime.ops.conv import checks

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]

_MAX_STRIDE = 2**16  # each phase has an entry in a layer's tables


class Dimension(NamedTuple):
    """Output `o` and tap `k` read input `(o * stride + k * dilation - before) / phases`.

    A transposed convolution takes this form with its taps reversed. Its stride becomes `phases`,
    and it reads only where the division is exact.
    """

    taps: int = 1
    stride: int = 1
    phases: int = 1
    dilation: int = 1
    before: int = 0  # the padding, which may be negative
    after: int = 0

    def outputs(self, inputs: int) -> int:
        padded = (inputs - 1) * self.phases + self.before + self.after
        return (padded - (self.taps - 1) * self.dilation) // self.stride + 1

    def shift(self, tap: int) -> int:
        """For output `position * phases + phase`, the tap reads `position * stride + shift`."""
        return -((self.before - tap * self.dilation) // self.phases)

    @property
    def reach(self) -> int:
        """How far apart the inputs of the first and the last tap are."""
        return self.shift(self.taps - 1) - self.shift(0)

    @property
    def tap_period(self) -> int:
        """How far apart the taps of one phase are."""
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def spacing(self) -> int:
        """How far apart their inputs are."""
        return self.tap_period * self.dilation // self.phases

    @property
    def phase_taps(self) -> int:
        """The most that a phase has."""
        return -(-self.taps // self.tap_period)

    def taps_by_phase(self) -> list[range]:
        result, period = [range(0)] * self.phases, self.tap_period
        for first in range(min(period, self.taps)):
            phase = (self.before - first * self.dilation) % self.phases
            result[phase] = range(first, self.taps, period)
        return result


class Options(NamedTuple):
    """PyTorch's arguments, checked, with a value for each axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def dimensions(self, kernel: Sequence[int], *, transposed: bool) -> tuple[Dimension, ...]:
        result = []
        for taps, stride, (before, after), extra, dilation in zip(kernel, *self, strict=True):
            if transposed:
                span = (taps - 1) * dilation
                padding = span - before, span - after + extra
                result.append(Dimension(taps, 1, stride, dilation, *padding))
            else:
                result.append(Dimension(taps, stride, 1, dilation, before, after))
        return tuple(result)


def options(rank: int, stride: Any, padding: Any, output_padding: Any, dilation: Any) -> Options:
    given = stride, padding, output_padding, dilation
    return (_cached_options if checks.is_plain(given) else _checked_options)(rank, *given)


def forward_options(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Options:
    """`padding` may also be "valid", or "same", which puts an odd pixel after the input."""
    if not isinstance(padding, str):
        return options(len(kernel), stride, padding, 0, dilation)
    unpadded = options(len(kernel), stride, 0, 0, dilation)
    if checks.choice("padding", padding, ("same", "valid")) == "valid":
        return unpadded
    if max(unpadded.stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1; got {stride}")
    spans = [(taps - 1) * step for taps, step in zip(kernel, unpadded.dilation, strict=True)]
    return options(len(kernel), 1, [(span // 2, span - span // 2) for span in spans], 0, dilation)


def _checked_options(
    rank: int, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> Options:
    def numbers(name: str, value: Any, lowest: int, highest: int = LARGEST) -> tuple[int, ...]:
        return tuple(
            [integer(name, each, lowest, highest) for each in _per_axis(name, value, rank)]
        )

    pairs = [
        checks.pair("padding", each if checks.is_sequence(each) else (each, each))
        for each in _per_axis("padding", padding, rank)
    ]
    result = Options(
        numbers("stride", stride, 1, _MAX_STRIDE),
        tuple(pairs),
        numbers("output_padding", output_padding, 0),
        numbers("dilation", dilation, 1),
    )
    for extra, *limits in zip(result.output_padding, result.stride, result.dilation, strict=True):
        if extra >= max(limits):
            raise ValueError(
                f"output_padding must be smaller than stride or dilation; got {output_padding} "
                f"with stride {stride} and dilation {dilation}"
            )
    return result


_cached_options = lru_cache(maxsize=256)(_checked_options)


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if checks.is_sequence(value) else [value]
    if len(values) not in (1, rank):
        hint = ", which may be a (before, after) pair" if name == "padding" else ""
        raise ValueError(
            f"{name} must be an integer, or have one entry for each of the {rank} spatial "
            f"axes{hint}; got {value!r}"
        )
    return values * rank if len(values) == 1 else values

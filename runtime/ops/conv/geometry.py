"""The arithmetic of one axis of a transposed convolution, and the options that set it."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from jitgen.runtime.ops.checks import LARGEST, integer
from jitgen.runtime.ops.conv import checks

_MAX_STRIDE = 2**16  # each phase has an entry in a plan's tables


class Dimension(NamedTuple):
    """Input `i` and tap `k` meet at output `i * stride + k * dilation - padding`."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def shift(self, tap: int) -> int:
        """For output `position * stride + phase`, the tap reads input `position + shift`."""
        return -((tap * self.dilation - self.padding) // self.stride)

    @property
    def reach(self) -> int:
        """How far apart the inputs of the first and the last tap are."""
        return self.shift(0) - self.shift(self.taps - 1)

    @property
    def tap_period(self) -> int:
        """How far apart the taps of one phase are."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def segments(self, skip_padding: bool) -> Iterator[tuple[tuple[int, int, int], range]]:
        """Runs of positions that take the same taps, as ((phase, first, stop), taps)."""
        period, spacing = self.tap_period, self.tap_period * self.dilation // self.stride
        taps_of = {
            (first * self.dilation - self.padding) % self.stride: range(first, self.taps, period)
            for first in range(min(period, self.taps))
        }
        for phase in range(min(self.stride, self.outputs)):
            positions, taps = -((phase - self.outputs) // self.stride), taps_of.get(phase, range(0))
            if not (taps and skip_padding):
                yield (phase, 0, positions), taps
                continue
            shift = self.shift(taps[0])
            entries = range(
                -shift, len(taps) * spacing - shift, spacing
            )  # where a tap meets input 0
            edges = [*entries, *(entry + self.inputs for entry in entries)]
            inside = {edge for edge in edges if 0 < edge < positions}
            for first, stop in pairwise([0, *sorted(inside), positions]):
                entered = max(0, (first + shift) // spacing + 1)
                passed = max(0, (first + shift - self.inputs) // spacing + 1)
                yield (phase, first, stop), taps[passed:entered]


class Options(NamedTuple):
    """PyTorch's arguments, checked, with a value for each axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def dimensions(self, inputs: Sequence[int], kernel: Sequence[int]) -> list[Dimension]:
        result = []
        for size, taps, stride, padding, extra, dilation in zip(inputs, kernel, *self, strict=True):
            outputs = (size - 1) * stride + (taps - 1) * dilation + 1 - sum(padding) + extra
            result.append(Dimension(size, outputs, taps, stride, dilation, padding[0]))
        return result


def options(rank: int, stride: Any, padding: Any, output_padding: Any, dilation: Any) -> Options:
    given = stride, padding, output_padding, dilation
    return (_remembered_options if checks.is_plain(given) else _checked_options)(rank, *given)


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


_remembered_options = lru_cache(maxsize=256)(_checked_options)


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if checks.is_sequence(value) else [value]
    if len(values) not in (1, rank):
        hint = ", which may be a (before, after) pair" if name == "padding" else ""
        raise ValueError(
            f"{name} must be an integer, or have one entry for each of the {rank} spatial "
            f"axes{hint}; got {value!r}"
        )
    return values * rank if len(values) == 1 else values

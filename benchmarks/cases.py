"""The kinds of work that are timed: their shapes, their inputs and their least possible cost."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]

CACHE_LINE = 64
# PyTorch's names for the parameters of a one-layer recurrent module.
PARAMETERS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
# The largest error of a right result, relative to the largest entry of the float64 one.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}
HIGH_TOLERANCE = 3e-3


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Start on a cache line, so that the allocator's luck decides no comparison."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: DTypeLike | None = None) -> Array:
    copy = aligned_zeros(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy


class _Draw:
    """Uniform float32 arrays that are the same in every process."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def __call__(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Array:
        array = aligned_zeros(shape)
        self._rng.random(dtype=np.float32, out=array)
        array *= high - low
        array += low
        return array


def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Case(ABC):
    """One row of a report. Cases of one `group` share a table and a geometric mean."""

    name: str
    group: str = field(default="", kw_only=True)
    # So short that the Python call dominates, which a user of a C library does not pay.
    call_bound: bool = field(default=False, kw_only=True)

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def inputs(self) -> Arrays: ...

    @property
    def flops(self) -> int:
        """Twice the multiply-adds that the result needs; 0 where that is no useful limit."""
        return 0

    @property
    def nbytes(self) -> int:
        """The bytes that must be read or written at least once; 0 where unknown."""
        return 0

    @property
    def tolerance(self) -> float:
        return TOLERANCES["float32"]


@dataclass(frozen=True)
class Reduction(Case):
    operation: Literal["sum", "mean", "max"]
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def describe(self) -> str:
        return f"{self.operation} {_by(self.shape)} over {','.join(map(str, self.axes))}"

    def inputs(self) -> Arrays:
        return {"x": _Draw()(*self.shape, low=0)}

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))

    @property
    def nbytes(self) -> int:
        return 4 * (math.prod(self.shape) + math.prod(self.kept_shape))


@dataclass(frozen=True)
class Statistic(Case):
    """One of NumPy's functions, along an axis of a matrix."""

    operation: Literal["var", "nanmean", "argmax"]
    shape: tuple[int, int]
    axis: int

    def describe(self) -> str:
        return f"{self.operation} {_by(self.shape)} over {self.axis}"

    def inputs(self) -> Arrays:
        return {"x": _Draw()(*self.shape, low=0)}

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True)
class Fused(Case):
    """A function that is written with NumPy."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float32"

    def describe(self) -> str:
        return ", ".join(dict.fromkeys(map(_by, self.shapes))) + " f64" * (self.dtype == "float64")

    def inputs(self) -> Arrays:
        draw = _Draw()
        drawn = (draw(*shape, low=0.05, high=0.95) for shape in self.shapes)
        return {f"x{n}": aligned_copy(array, self.dtype) for n, array in enumerate(drawn)}

    @property
    def nbytes(self) -> int:
        inputs = self.inputs().values()
        return sum(x.nbytes for x in (*inputs, *numbered(self.function(*inputs)).values()))


def numbered(results: Any) -> Arrays:
    """A function's one result or several, by name."""
    several = results if isinstance(results, tuple) else (results,)
    return {f"y{n}": np.asarray(result) for n, result in enumerate(several)}


@dataclass(frozen=True)
class RaggedSums(Case):
    """Many calls, on arrays whose lengths keep changing."""

    count: int
    longest: int

    def describe(self) -> str:
        return f"{self.count} sums of 1 to {self.longest}"

    def inputs(self) -> Arrays:
        lengths = np.random.default_rng(0).integers(1, self.longest + 1, self.count)
        return {"x": _Draw()(self.longest, low=0), "lengths": lengths}

    def pieces(self, data: Arrays) -> list[Array]:
        return [data["x"][:length] for length in data["lengths"]]


@dataclass(frozen=True)
class Recurrent(Case):
    """One layer over a sequence, from a given state. GRUs are linear before reset.

    No library has the light GRU built in, so each runs it as a user would write it.

    The `gradients` task adds the backward pass for a given output gradient. The `step` task is a
    whole PyTorch training step: forward, mean squared error, backward and Adam.
    """

    cell: Literal["LSTM", "GRU", "AUGRU", "LiGRU"]
    steps: int
    batch: int
    input_size: int
    units: int
    dtype: str = "float32"
    task: Literal["inference", "gradients", "step"] = "inference"
    precision: str = "highest"  # jitgen's

    def describe(self) -> str:
        return f"{self.cell} {self.input_size}>{self.units}, T={self.steps}, N={self.batch}"

    @property
    def gates(self) -> int:
        return {"LSTM": 4, "LiGRU": 2}.get(self.cell, 3)

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "LSTM" else ("h",)

    def inputs(self) -> Arrays:
        draw = _Draw()
        rows, bound = self.gates * self.units, self.units**-0.5
        shapes = ((rows, self.input_size), (rows, self.units), (rows,), (rows,))
        data = {
            name: draw(*shape, low=-bound, high=bound)
            for name, shape in zip(PARAMETERS, shapes, strict=True)
        }
        data["x"] = draw(self.steps, self.batch, self.input_size)
        for name in self.states:
            # A single frame starts from zeros, as a new stream does.
            shape = (1, self.batch, self.units)
            data[name] = aligned_zeros(shape) if self.steps == 1 else draw(*shape)
        if self.cell == "AUGRU":
            data["attention"] = draw(self.steps, self.batch, low=0)
        if self.task != "inference":
            name = "dy" if self.task == "gradients" else "target"
            data[name] = draw(self.steps, self.batch, self.units)
        return data

    @property
    def _weights(self) -> int:
        return self.gates * self.units * (self.input_size + self.units)

    @property
    def flops(self) -> int:
        products = self._weights * (1 if self.task == "inference" else 3)
        if self.task == "step":  # The input needs no gradient.
            products -= self.gates * self.units * self.input_size
        return 2 * self.steps * self.batch * products

    @property
    def nbytes(self) -> int:
        itemsize = {"float32": 4, "int8": 1}.get(self.dtype, 2)
        return itemsize * (self._weights + self.steps * self.batch * (self.input_size + self.units))

    @property
    def tolerance(self) -> float:
        return HIGH_TOLERANCE if self.precision == "high" else TOLERANCES[self.dtype]


@dataclass(frozen=True)
class Convolution(Case):
    """A convolution without bias. Inputs and results are listed channels-first."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    size: tuple[int, ...]
    kernel: int
    stride: int
    padding: int
    dilation: int = 1
    channels_last: bool = True
    transposed: bool = True
    weight_gradient: bool = False  # of a forward convolution, in place of its output

    def describe(self) -> str:
        groups = f" g{self.groups}" if self.groups > 1 else ""
        dilation = f" d{self.dilation}" if self.dilation > 1 else ""
        return (
            f"{'transposed ' * self.transposed}"
            f"{self.in_channels}>{self.out_channels}{groups}, {_by(self.size)}, "
            f"k{self.kernel} s{self.stride} p{self.padding}{dilation}, N={self.batch}"
        )

    @property
    def out_size(self) -> tuple[int, ...]:
        extra = (self.kernel - 1) * self.dilation + 1 - 2 * self.padding
        if self.transposed:
            return tuple((n - 1) * self.stride + extra for n in self.size)
        return tuple((n - extra) // self.stride + 1 for n in self.size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        whole, grouped = (self.in_channels, self.out_channels)[:: 1 if self.transposed else -1]
        return (whole, grouped // self.groups, *[self.kernel] * len(self.size))

    def inputs(self) -> Arrays:
        draw = _Draw()
        x = draw(self.batch, self.in_channels, *self.size)
        if self.weight_gradient:
            return {"x": x, "dy": draw(self.batch, self.out_channels, *self.out_size)}
        return {"x": x, "weight": draw(*self.weight_shape)}

    @property
    def flops(self) -> int:
        taps = 1
        offsets = np.arange(self.kernel) * self.dilation - self.padding
        for sizes in zip(self.size, self.out_size, strict=True):
            coarse, fine = sizes if self.transposed else sizes[::-1]
            lands = np.arange(coarse)[:, None] * self.stride + offsets
            taps *= int(np.count_nonzero((lands >= 0) & (lands < fine)))
        return 2 * self.batch * self.in_channels * self.out_channels // self.groups * taps

    @property
    def nbytes(self) -> int:
        read = self.in_channels * math.prod(self.size)
        written = self.out_channels * math.prod(self.out_size)
        return 4 * (self.batch * (read + written) + math.prod(self.weight_shape))


@dataclass(frozen=True)
class Network(Case):
    """A small PyTorch network's training step: forward, mean squared error, backward and Adam."""

    kind: Literal["unet", "denoiser"]
    shape: tuple[int, ...]  # of the input and the target

    def describe(self) -> str:
        return _by(self.shape)

    def inputs(self) -> Arrays:
        draw = _Draw()
        return {"x": draw(*self.shape), "target": draw(*self.shape)}

    @property
    def tolerance(self) -> float:
        return 1e-3  # Rounding can put a ReLU on its other side.


@dataclass(frozen=True)
class PostGemm(Case):
    """The gate gradients of one step of a linear-before-reset GRU."""

    batch: int
    units: int

    def describe(self) -> str:
        return f"{self.units} units, N={self.batch}"

    def inputs(self) -> Arrays:
        draw = _Draw()
        rows = {
            name: draw(self.batch, self.units) for name in ("grid", "h_prev", "d_layer", "d_iter")
        }
        return {"gates": draw(self.batch, 3, self.units, low=0), **rows}

    @property
    def nbytes(self) -> int:
        return 4 * 14 * self.batch * self.units  # Seven planes are read and seven written.


@dataclass(frozen=True)
class Staging(Case):
    """The copy of an image into padded channel blocks. Its peer is a copy of as many bytes."""

    shape: tuple[int, int, int]
    block: int
    padding: int

    def describe(self) -> str:
        return f"{_by(self.shape)}, blocks of {self.block}"

    def inputs(self) -> Arrays:
        return {"d_out": _Draw()(*self.shape)}

    @property
    def nbytes(self) -> int:
        height, width, channels = self.shape
        padded = (height + 2 * self.padding) * (width + 2 * self.padding)
        return 4 * (math.prod(self.shape) + padded * (channels + -channels % self.block))


@dataclass(frozen=True)
class Model(Case):
    """A whole ONNX model."""

    path: Path
    feeds: Mapping[str, Array]
    precision: str = "highest"  # jitgen's

    def describe(self) -> str:
        return ", ".join(f"{name} {_by(a.shape) or 'scalar'}" for name, a in self.feeds.items())

    def inputs(self) -> Arrays:
        return dict(self.feeds)

    @property
    def tolerance(self) -> float:
        # Both sides round, through a graph of any depth.
        return 10 * HIGH_TOLERANCE if self.precision == "high" else 1e-3

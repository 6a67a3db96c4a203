"""`elementwise`: a NumPy function from one vector body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.asm.assembler import Kernel
from jitgen.dtypes import BF16, F16, F32, F64, S8, S16, S32, U8, U16, DType, dtype_named
from jitgen.isa import Isa
from jitgen.kernels.loops.elementwise import Body, ElementwiseConfig, Operand, generate
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.checks import integer, real_array
from jitgen.runtime.ops.custom.definition import Definition

# For each lane type, the element types that its loads and stores convert.
_ELEMENTS = {
    F32: (F32, F16, BF16, S32, S16, U16, S8, U8),
    F64: (F64, F32),
    S32: (S32, S16, U16, S8, U8),
}
_MOST_OUTPUTS = 16
_MOST_AXES = 32  # that NumPy can broadcast
_ELEMENTS_PER_THREAD = 2**16  # fewer are done before another thread has started
_ELEMENTS_PER_CALL = 2**23  # so that Python sees Ctrl-C

_Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # shape, strides, dtype


class _Plan(NamedTuple):
    function: Function
    lengths: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # by axis, then by operand


class Elementwise(Definition):
    """Call it with arrays or numbers, which broadcast together, and optionally `out=`."""

    def __init__(self, body: Callable[..., Any], dtype: DTypeLike, outputs: int) -> None:
        super().__init__(body, reserved=("out",))
        self._outputs = integer("outputs", outputs, 1, _MOST_OUTPUTS)
        self._inputs = self._positional[1:]
        if not self._inputs:
            raise TypeError(f"{self._name} must take `v` and then at least one input")
        self._lanes = _lane_type(dtype)
        self._dtype = np.dtype(self._lanes.numpy_name)
        self._known = {self._dtype}  # of the dtypes that the kernel converts: names are slow

    def __call__(
        self, *inputs: ArrayLike, out: Array | tuple[Array, ...] | None = None, **options: Any
    ) -> Any:
        self._check_count(inputs, self._inputs)
        body = self._body(options)
        sources = [self._input(name, value) for name, value in zip(self._inputs, inputs)]
        shape = self._shape(sources)
        if out is None:
            targets = results = [arrays.empty(shape, self._dtype) for _ in range(self._outputs)]
        else:
            results = self._checked_out(out, shape)
            shape = results[0].shape
            targets = [a if a.flags.c_contiguous else arrays.empty(shape, a.dtype) for a in results]
            sources = [_safe_from(targets, source) for source in sources]
        if 0 not in shape:
            operands = [*sources, *targets]
            layouts = tuple([(array.shape, array.strides, array.dtype) for array in operands])
            _run(_plan(body, self._lanes, len(sources), layouts, dispatch.target()), operands)
        for result, target in zip(results, targets):
            if result is not target:
                result[...] = target
        returned = results if shape or out is not None else [result[()] for result in results]
        return returned[0] if self._outputs == 1 else tuple(returned)

    def _generate(self, body: Body, isa: Isa) -> Kernel:
        inputs = (Operand(self._lanes),) * len(self._inputs)
        outputs = (self._lanes,) * self._outputs
        return generate(ElementwiseConfig(body, self._lanes, inputs, outputs), isa)

    def _converts(self, dtype: np.dtype[Any]) -> bool:
        if dtype not in self._known and dtype.isnative and dtype.name in self._element_names():
            self._known.add(dtype)
        return dtype in self._known

    def _element_names(self) -> list[str]:
        return [element.numpy_name for element in _ELEMENTS[self._lanes]]

    def _input(self, name: str, value: ArrayLike) -> Array:
        """An array of a type that the kernel loads, and dense or repeated on its last long axis."""
        array = real_array(name, value)
        if array.ndim > _MOST_AXES:
            raise ValueError(f"{name} may have at most {_MOST_AXES} axes; got {array.ndim}")
        if not self._converts(array.dtype):
            if not self._lanes.is_float:
                _check_integers(name, array, self._lanes)
            return array.astype(self._dtype, order="C")
        if array.flags.c_contiguous:
            return array
        last = [stride for length, stride in zip(array.shape, array.strides) if length > 1][-1]
        return array if last in (0, array.itemsize) else np.ascontiguousarray(array)

    def _shape(self, sources: Sequence[Array]) -> tuple[int, ...]:
        shapes = {source.shape for source in sources} - {()}
        try:
            return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            found = ", ".join(f"{name} {a.shape}" for name, a in zip(self._inputs, sources))
            raise ValueError(f"the inputs must broadcast together; got {found}") from None

    def _checked_out(self, out: object, shape: tuple[int, ...]) -> list[Array]:
        results: list[Any] = list(out) if isinstance(out, tuple) else [out]
        if len(results) != self._outputs:
            raise ValueError(f"out must be {self._outputs} array(s); got {len(results)}")
        for position, result in enumerate(results):
            if not isinstance(result, np.ndarray) or arrays.is_masked(result):
                raise TypeError(f"out must be a plain NumPy array; got {type(result).__name__}")
            if not self._converts(result.dtype):
                names = ", ".join(self._element_names())
                raise TypeError(f"out must have one of the dtypes {names}; got {result.dtype}")
            if not result.flags.writeable:
                raise ValueError("out must be writable; got a read-only array")
            if result.shape != shape:
                raise ValueError(f"out must have shape {shape}; got {result.shape}")
            if any(np.shares_memory(result, other) for other in results[:position]):
                raise ValueError("out must be separate arrays; got two that overlap")
        return results


@overload
def elementwise(body: Callable[..., Any], /) -> Elementwise: ...
@overload
def elementwise(
    *, dtype: DTypeLike = ..., outputs: int = ...
) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(
    body: Callable[..., Any] | None = None, /, *, dtype: DTypeLike = "float32", outputs: int = 1
) -> Elementwise | Callable[[Callable[..., Any]], Elementwise]:
    """Turn `body(v, *inputs)`, which computes on one vector of each input, into a NumPy function.

    The lanes and the results have `dtype`: float32, float64 or int32. The body returns a tuple if
    there are several `outputs`. It runs only while code is generated, once for each loop in it.
    """
    decorate = partial(Elementwise, dtype=dtype, outputs=outputs)
    return decorate if body is None else decorate(body)


def _lane_type(dtype: DTypeLike) -> DType:
    try:
        lanes = dtype_named(np.dtype(dtype).name)
    except (TypeError, ValueError):
        lanes = None
    if lanes is None or lanes not in _ELEMENTS:
        raise TypeError(f"dtype must be float32, float64 or int32; got {dtype!r}")
    return lanes


def _check_integers(name: str, array: Array, lanes: DType) -> None:
    if array.dtype.kind not in "iub":
        raise TypeError(f"{name} must hold integers; got dtype {array.dtype}")
    low, high = lanes.limits
    if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        raise ValueError(
            f"{name} must fit in {lanes.numpy_name}; got values from {array.min()} to {array.max()}"
        )


def _safe_from(targets: Sequence[Array], source: Array) -> Array:
    """The source, or a copy where a store could change an element before it is loaded."""

    def place(array: Array) -> object:
        return arrays.address(array), array.shape, array.strides, array.itemsize

    clash = any(np.may_share_memory(source, a) and place(source) != place(a) for a in targets)
    return source.copy() if clash else source


@cache.planned
def _plan(
    body: Body, lanes: DType, inputs: int, layouts: tuple[_Layout, ...], target: Target
) -> _Plan:
    shape = layouts[-1][0]
    dtypes = [dtype_named(dtype.name) for _, _, dtype in layouts]
    lengths: list[int] = []
    strides: list[tuple[int, ...]] = []
    for axis in range(-len(shape), 0):
        if shape[axis] == 1:
            continue
        steps = tuple(
            own_strides[axis] if -axis <= len(own_shape) and own_shape[axis] > 1 else 0
            for own_shape, own_strides, _ in layouts
        )
        if lengths and strides[-1] == tuple(step * shape[axis] for step in steps):
            lengths[-1], strides[-1] = lengths[-1] * shape[axis], steps
        else:
            lengths.append(shape[axis])
            strides.append(steps)
    if not lengths:
        lengths, strides = [1], [tuple(dtype.size for dtype in dtypes)]
    sources = tuple(Operand(dtype, step == 0) for dtype, step in zip(dtypes[:inputs], strides[-1]))
    config = ElementwiseConfig(body, lanes, sources, tuple(dtypes[inputs:]), len(lengths))
    return _Plan(cache.load(generate, config, target), tuple(lengths), tuple(strides))


def _run(plan: _Plan, operands: Sequence[Array]) -> None:
    """Split the longest axis among threads and calls."""
    function, lengths, strides = plan
    starts = [arrays.address(operand) for operand in operands]
    outer_strides = [step for steps in strides[:-1] for step in steps]
    size = math.prod(lengths)
    if size < 2 * _ELEMENTS_PER_THREAD:
        function.run(function.pack(*lengths, *starts, *outer_strides))
        return
    axis = lengths.index(longest := max(lengths))
    parts = min(threads.usable(), size // _ELEMENTS_PER_THREAD)
    share = max(1, min(-(-longest // parts), _ELEMENTS_PER_CALL * longest // size))
    tasks = [
        function.pack(
            *lengths[:axis],
            min(share, longest - first),
            *lengths[axis + 1 :],
            *[start + first * step for start, step in zip(starts, strides[axis])],
            *outer_strides,
        )
        for first in range(0, longest, share)
    ]
    threads.run_in_rounds(function, tasks, parts)

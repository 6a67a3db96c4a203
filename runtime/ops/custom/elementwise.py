"""`elementwise`: a NumPy function from one vector body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from numbers import Real
from typing import Any, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from jitgen.asm.assembler import Kernel
from jitgen.dtypes import BF16, F16, F32, F64, S8, S16, S32, U8, U16, DType, dtype_named
from jitgen.expr import ops
from jitgen.expr.graph import Node, substitute, variable
from jitgen.isa import Isa
from jitgen.kernels.loops.nest import kernel
from jitgen.kernels.loops.nest.config import Loop, NestConfig, Operand, element
from jitgen.runtime.machine import arrays, dispatch
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import Shape, broadcast_shape
from jitgen.runtime.ops.checks import integer, real_array
from jitgen.runtime.ops.custom.definition import Body, Definition
from jitgen.runtime.ops.fusion.tensors import Graph, Tensor
from jitgen.runtime.ops.results import Result, store_results
from jitgen.simd.vectors import Vec, Vectors

# For each lane type, the element types that its loads and stores convert.
_ELEMENTS = {
    F32: (F32, F16, BF16, S32, S16, U16, S8, U8),
    F64: (F64, F32),
    S32: (S32, S16, U16, S8, U8),
}
_MOST_OUTPUTS = 16
_MOST_AXES = 32


class Elementwise(Definition):
    """Call it with arrays or numbers, which broadcast together, and optionally `out=`."""

    def __init__(
        self, body: Callable[..., Any], dtype: DTypeLike, outputs: int, features: Sequence[str] = ()
    ) -> None:
        super().__init__(body, ("out",), features)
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
        launch = self._launch(options) if options or not self._usual else self._usual
        for value in inputs:
            if type(value) is not ndarray and type(value) is not float:
                self._check_count(inputs, self._inputs)
                inputs = tuple(map(real_array, self._inputs, inputs))
                break
        if out is not None and type(out) is not ndarray:
            _check_arrays(out if isinstance(out, tuple) else (out,))
            out = tuple(out) if isinstance(out, tuple) else out
        return launch.run(out, *inputs)

    def _plan(self, body: Body, steps: Steps, out: Any, *inputs: View) -> Any:
        self._check_count(inputs, self._inputs)
        read = [self._readable(steps, *named) for named in zip(self._inputs, inputs)]
        if (shape := broadcast_shape([view.shape for view in inputs])) is None:
            found = ", ".join(f"{name} {view.shape}" for name, view in zip(self._inputs, inputs))
            raise ValueError(f"the inputs must broadcast together; got {found}")
        outs = [None] * self._outputs if out is None else self._checked_out(steps, out, shape)
        graph = Graph(steps, body.name)
        nodes = self._results(body, [self._load(graph, view).node for view in read])
        wanted = [Result(Tensor(node, shape), view) for node, view in zip(nodes, outs)]
        with dispatch.using(self._target()):
            results = store_results(steps, graph, wanted, read)
        return results[0] if self._outputs == 1 else tuple(results)

    def _generate(self, body: Body, isa: Isa) -> Kernel:
        count = len(self._inputs)
        arrays = [element(f"x{n}", self._lanes, [0]) for n in range(count + self._outputs)]
        operands = tuple(Operand(array, self._lanes, contiguous=(0,)) for array in arrays)
        stores = tuple(zip(arrays[count:], self._results(body, arrays[:count])))
        return kernel.generate(NestConfig(body.name, (Loop(0, True),), operands, stores, 1), isa)

    def _results(self, body: Body, inputs: Sequence[Node]) -> list[Node]:
        parameters, results = _graph(body, self._lanes, len(inputs), self._outputs)
        return substitute(results, dict(zip(parameters, inputs)))

    def _load(self, graph: Graph, view: View) -> Tensor:
        if self._converts(view.dtype):
            return graph.load(view, dtype=self._lanes)
        return graph.load(view).astype(self._lanes)

    def _converts(self, dtype: np.dtype[Any]) -> bool:
        if dtype not in self._known and dtype.isnative and dtype.name in self._element_names():
            self._known.add(dtype)
        return dtype in self._known

    def _element_names(self) -> list[str]:
        return [element.numpy_name for element in _ELEMENTS[self._lanes]]

    def _readable(self, steps: Steps, name: str, view: View) -> View:
        """The array, or a copy of it in a dtype that a kernel can load."""
        assert view.array
        if view.ndim > _MOST_AXES:
            raise ValueError(f"{name} may have at most {_MOST_AXES} axes; got {view.ndim}")
        if self._converts(view.dtype):
            return view
        real_array(name, view.array.value)
        if not self._lanes.is_float:
            steps.before(_check_integers, name, view, self._lanes)
        # Wider elements would leave the body only half of its lanes.
        is_number = not view.ndim and view.dtype == np.float64
        return view if is_number else steps.converted(view, self._dtype)

    def _checked_out(self, steps: Steps, out: Any, shape: Shape) -> list[View]:
        results: list[View] = [out] if isinstance(out, View) else list(out)
        if len(results) != self._outputs:
            raise ValueError(f"out must be {self._outputs} array(s); got {len(results)}")
        for result in results:
            if not self._converts(result.dtype):
                names = ", ".join(self._element_names())
                raise TypeError(f"out must have one of the dtypes {names}; got {result.dtype}")
            if not steps.is_writable(result):
                raise ValueError("out must be writable; got a read-only array")
            if result.shape != shape:
                raise ValueError(f"out must have shape {shape}; got {result.shape}")
        return results


@overload
def elementwise(body: Callable[..., Any], /) -> Elementwise: ...
@overload
def elementwise(
    *, dtype: DTypeLike = ..., outputs: int = ..., features: Sequence[str] = ...
) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(
    body: Callable[..., Any] | None = None,
    /,
    *,
    dtype: DTypeLike = "float32",
    outputs: int = 1,
    features: Sequence[str] = (),
) -> Elementwise | Callable[[Callable[..., Any]], Elementwise]:
    """Turn `body(v, *inputs)`, which computes on one vector of each input, into a NumPy function.

    The lanes and the results have `dtype`: float32, float64 or int32. The body returns a tuple if
    there are several `outputs`. It runs only while code is generated, several times a kernel.
    `features` are what its instructions need of the CPU beyond the ISA level, such as "gfni".
    """
    decorate = partial(Elementwise, dtype=dtype, outputs=outputs, features=features)
    return decorate if body is None else decorate(body)


@lru_cache(maxsize=1024)
def _graph(body: Body, lanes: DType, inputs: int, outputs: int) -> tuple[list[Node], list[Node]]:
    """The body's parameters and results. It is kept, as a kernel is found by its nodes."""

    def emit(v: Vectors, *values: Vec) -> list[Vec]:
        returned = body.emit(v, *map(Vec.copy, values))  # the body may change them in place
        results: tuple[Any, ...] = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != outputs:
            raise TypeError(
                f"{body.name} returned {len(results)} values, not {outputs}; "
                f"declare it with elementwise(outputs={len(results)})"
            )
        for result in results:
            if isinstance(result, Vec) and result.v.dtype != lanes:
                raise TypeError(f"{body.name} must return {lanes} lanes; got {result.v.dtype}")
            if not isinstance(result, Vec | Real):
                raise TypeError(f"{body.name} must return a vector or a number; got {result!r}")
        return [*map(v.value, results)]

    parameters = [variable(f"parameter{n}", lanes) for n in range(inputs)]
    return parameters, ops.opaque(emit, parameters, outputs)


def _lane_type(dtype: DTypeLike) -> DType:
    try:
        lanes = dtype_named(np.dtype(dtype).name)
    except (TypeError, ValueError):
        lanes = None
    if lanes is None or lanes not in _ELEMENTS:
        raise TypeError(f"dtype must be float32, float64 or int32; got {dtype!r}")
    return lanes


def _check_integers(name: str, value: ArrayLike, lanes: DType) -> None:
    array, (low, high) = np.asarray(value), lanes.limits
    if array.dtype.kind not in "iub":
        raise TypeError(f"{name} must hold integers; got dtype {array.dtype}")
    if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        raise ValueError(
            f"{name} must fit in {lanes.numpy_name}; got values from {array.min()} to {array.max()}"
        )


def _check_arrays(out: tuple[object, ...]) -> None:
    for result in out:
        if not isinstance(result, ndarray) or arrays.is_masked(result):
            raise TypeError(f"out must be a plain NumPy array; got {type(result).__name__}")

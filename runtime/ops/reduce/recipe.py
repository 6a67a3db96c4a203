"""NumPy's type rules: what a reduction reads, computes in and writes for one call's options."""

from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from jitgen.dtypes import DTYPES, F32, F64, U8, DType
from jitgen.expr.post_ops import NO_POST_OPS, PostOpGraph
from jitgen.kernels.loops.reduce.config import Elements, Output
from jitgen.kernels.loops.reduce.reducer import Reducer
from jitgen.runtime.ops.reduce.reductions import NumpyType, Reduction

_TYPES = {dtype.numpy_name: dtype for dtype in DTYPES} | {"bool": U8}


class Options(NamedTuple):
    """What a call asks for beyond an array and its axes."""

    dtype: NumpyType | None = None
    initial: bool = False
    post_ops: PostOpGraph = NO_POST_OPS
    out_dtype: NumpyType | None = None


class Recipe(NamedTuple):
    reduction: Reduction
    elements: Elements
    output: Output
    result: NumpyType  # before any conversion
    written: NumpyType  # by the kernel

    def reducer(self, attempt: int) -> Reducer:
        """The reducer to use after so many have met a range error."""
        widening = self.reduction.reducers(self.elements.dtype, self.output.result)
        reducer = next(islice(widening, attempt, None))
        return reducer.before_initial() if self.output.initial else reducer


@lru_cache(maxsize=256)  # NumPy takes microseconds to spell a dtype's name
def element_type(dtype: NumpyType, argument: str) -> DType:
    if dtype.name not in _TYPES:
        raise TypeError(f"{argument} must be one of {', '.join(_TYPES)}; got {dtype}")
    return _TYPES[dtype.name]


def _result_dtype(reduction: Reduction, source: NumpyType, dtype: NumpyType | None) -> NumpyType:
    element = element_type(source, "a's dtype")
    if dtype is not None:
        return dtype
    native = source if source.isnative else source.newbyteorder("=")
    return native if element.is_float else reduction.integer_result(native)


@lru_cache(maxsize=256)
def recipe_for(
    reduction: Reduction, source: NumpyType, options: Options, out: NumpyType | None
) -> Recipe:
    dtype = _result_dtype(reduction, source, options.dtype)
    element, result = element_type(source, "a's dtype"), element_type(dtype, "dtype")
    written = _written_dtype(dtype, options, out)
    target = element_type(written, "out_dtype")
    # As in NumPy, a float `out` takes the place of integer arithmetic, or widens a float's.
    widens = target == F64 or (target.is_float and not result.is_float)
    if widens and out is not None and options.dtype is None and options.out_dtype is None:
        dtype, result = np.dtype(np.float64), F64
    elements = Elements(element, not source.isnative, source.kind == "b")
    output = Output(options.initial, result, options.post_ops, target)
    return Recipe(reduction, elements, output, dtype, written)


def _written_dtype(result: NumpyType, options: Options, out: NumpyType | None) -> NumpyType:
    """An integer `out` of another type gets a cast of the result, unless out_dtype asks for it."""
    out = out if out is None or out.isnative else out.newbyteorder("=")
    if options.out_dtype is not None:
        if options.out_dtype.kind == "b":
            raise TypeError("out_dtype must be a float or integer type; got bool")
        if out is not None and out != options.out_dtype:
            raise TypeError(
                f"out_dtype must agree with out's dtype, {out}; got {options.out_dtype}"
            )
        return options.out_dtype
    if options.post_ops and (result.kind in "iub" or result.itemsize > F32.size):
        raise TypeError(
            f"post_ops compute in float32, which would lose digits of this {result} result; pass "
            "out_dtype to accept that"
        )
    if out is not None and out.kind not in "iub":
        return out
    if out is not None and options.post_ops:
        raise TypeError(f"out is {out}: pass out_dtype too, to round what the post_ops give")
    return result

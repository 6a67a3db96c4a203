"""Each reduction as one value: its reducers, and NumPy's rules for its dtype and for no elements.

The extended reducers are built only when the others have overflowed.
"""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitgen.deferred import DeferredModule
from jitgen.dtypes import F32, F64, S64, U64, DType
from jitgen.kernels.loops.reduce import reducers
from jitgen.kernels.loops.reduce.reducer import Reducer

if TYPE_CHECKING:
    from jitgen.kernels.loops.reduce import extended
else:
    extended = DeferredModule("jitgen.kernels.loops.reduce.extended")

NumpyType = np.dtype[Any]

# Ordinary data, raised to these, is within the range of float64 and of float32.
_LARGEST_PLAIN_ORDER, _LARGEST_SINGLE_ORDER = 32, 5
_ORDER_LIKE_INFINITY = 2.0**60  # the root of any count rounds to 1
_ORDER_LIKE_ZERO = 2.0**-100  # the root of 2 overflows, whatever it multiplies


class IfEmpty(Enum):
    """What a reduction of no elements does, unless it is given an initial value."""

    FINISH = "finishes the identity"
    WARN = "does so with a warning"
    RAISE = "raises ValueError"


class Reduction(NamedTuple):
    name: str  # NumPy's, in messages
    # From the types of the elements and the result. Each reducer takes over when the one before
    # meets one of its range errors, so the last must have none.
    reducers: Callable[[DType, DType], Iterator[Reducer]]
    # The result's dtype, from that of bool or integer elements. Floats keep theirs.
    integer_result: Callable[[NumpyType], NumpyType] = lambda dtype: dtype
    if_empty: IfEmpty = IfEmpty.FINISH
    scalars_have_axis: bool = True  # as a ufunc's `reduce` takes axis 0 or -1 of a 0-d array


def narrowest_lanes(element: DType, result: DType) -> DType:
    """The cheapest lanes that hold both types' digits."""
    if not result.is_float:
        return result
    return F32 if element.is_float and max(element.size, result.size) <= F32.size else F64


def _widening(
    plain: Callable[[DType], Reducer],
    widest: Callable[[], Reducer],
    element: DType,
    result: DType,
) -> Iterator[Reducer]:
    if not result.is_float:
        yield plain(U64 if result.kind == "u" else S64)
        return
    if narrowest_lanes(element, result) == F32:
        yield plain(F32)
    yield plain(F64)
    yield widest()


def _products(element: DType, result: DType) -> Iterator[Reducer]:
    yield next(_widening(reducers.product, extended.product, element, result))
    if result.is_float:
        yield extended.product_in_batches()
        yield extended.product()


def _exact(reducer: Callable[[DType], Reducer], element: DType, result: DType) -> Iterator[Reducer]:
    yield reducer(narrowest_lanes(element, result))


def _norms(order: float, element: DType, result: DType) -> Iterator[Reducer]:
    single = narrowest_lanes(element, result) == F32
    if single and order in (0.5, 1, 2):
        yield reducers.norm(F32, order)
    if single and order % 0.5 and 1 < order < _LARGEST_SINGLE_ORDER:
        yield reducers.single_norm(order)
    if order % 0.5 == 0 and order <= _LARGEST_PLAIN_ORDER:
        yield reducers.norm(F64, order)
    # An order below one magnifies the error of each power.
    yield extended.norm(order, precise=order < 2**-4 or not single)


def _64_bits(dtype: NumpyType) -> NumpyType:
    return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


def _float64(_dtype: NumpyType) -> NumpyType:
    return np.dtype(np.float64)


SUM = Reduction("sum", partial(_widening, reducers.total, extended.total), _64_bits)
PROD = Reduction("prod", _products, _64_bits)
MEAN = Reduction(
    "mean",
    partial(_widening, reducers.mean, extended.mean),
    _float64,
    IfEmpty.WARN,
    scalars_have_axis=False,
)
MAX = Reduction("maximum", partial(_exact, reducers.maximum), if_empty=IfEmpty.RAISE)
MIN = Reduction("minimum", partial(_exact, reducers.minimum), if_empty=IfEmpty.RAISE)


@lru_cache(maxsize=1024)
def vector_norm(order: float) -> Reduction:
    if order >= _ORDER_LIKE_INFINITY:
        widening = partial(_exact, reducers.largest_magnitude)
    else:
        widening = partial(_norms, max(order, _ORDER_LIKE_ZERO))
    return Reduction("vector_norm", widening, _float64, scalars_have_axis=False)


EUCLIDEAN_NORM = vector_norm(2.0)

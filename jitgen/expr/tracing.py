"""A Python function written with NumPy becomes a graph, by running on stand-ins for its arrays.

NumPy hands each call to the stand-in (`__array_ufunc__`, `__array_function__`), and only the
function's name is used, so this module does not import it.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

from jitgen.dtypes import BOOL, F32, DType
from jitgen.expr import ops
from jitgen.expr.graph import Node, constant
from jitgen.expr.numpy_functions import AS_LOGICAL, LOGICAL, ON_FLOATS
from jitgen.origins import running_user_code

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least that rounds to infinity
_LIBRARIES = "jitgen", "numpy", "scipy"
_ELEMENT_WISE = "only element-wise operations can, and each element must stand alone"


class TraceError(TypeError, AttributeError):
    """Names what cannot be traced, and the user's line. `hasattr` takes it as a no."""

    def __init__(self, what: str, reason: str = _ELEMENT_WISE) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
            frame = frame.f_back
        place = f" ({frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""
        super().__init__(f"{what} cannot be traced{place}: {reason}")


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: _dispatch(name, self, *others)


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """An operator, its reflected form and its in-place form."""
    return (
        _operator(name),
        lambda self, other: _dispatch(name, other, self),
        lambda self, other: self.assign(_dispatch(name, self, other)),
    )


def refused(what: str, reason: str = _ELEMENT_WISE) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TraceError(what, reason)

    return refuse


class Tracer:
    """Stands in for an array. Operators and NumPy's functions all end in `operate`."""

    rank = 0  # of several stand-ins in one operation, the highest operates

    def operate(self, name: str, operands: tuple[Any, ...]) -> Tracer:
        """Apply the function that NumPy calls `name`."""
        raise NotImplementedError

    def assign(self, value: Any) -> Self:
        """Change in place, as `+=` does."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Tracer:
        if method != "__call__":
            raise TraceError(f"{ufunc.__name__}.{method}")
        if options:
            raise TraceError(f"{min(options)}= of {ufunc.__name__}", "leave it out")
        return _dispatch(ufunc.__name__, *operands)

    def __array_function__(
        self, function: Any, _types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tracer:
        if function.__name__ not in _FUNCTIONS:
            raise TraceError(function.__name__)
        result: Tracer = call(function.__name__, _FUNCTIONS[function.__name__], args, kwargs)
        return result

    def clip(self, min: Any = None, max: Any = None) -> Tracer:
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        return _dispatch("clip", self, low, high)

    def copy(self) -> Tracer:
        return _dispatch("copy", self)

    def astype(self, dtype: Any) -> Tracer:
        """A trace has one float type, which stands for both float32 and float64."""
        if getattr(dtype, "__name__", str(dtype)) not in ("float", "float32", "float64"):
            raise TraceError(f"astype({dtype!r})", "the type must be float32 or float64")
        return _dispatch("positive", self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else TraceError(f"the attribute {name}")

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    __bool__ = refused("an array's truth", "in place of if, and, or, max and min, use np.where")
    __float__ = refused("an array as a Python number", "use NumPy's functions, not math's")
    __array__ = refused("a conversion to a NumPy array")


def call(
    name: str, traced: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call what stands for NumPy's function, which may take fewer arguments."""
    try:
        return traced(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(traced).bind(*args, **kwargs)
        except TypeError as error:
            raise TraceError(f"this call of {name}", str(error)) from None
        raise


def _dispatch(name: str, *operands: Any) -> Tracer:
    tracers = [operand for operand in operands if isinstance(operand, Tracer)]
    return max(tracers, key=lambda tracer: tracer.rank).operate(name, operands)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return Tracer.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


# NumPy's element-wise functions that are not ufuncs, with the arguments that can be traced.
_FUNCTIONS: dict[str, Callable[..., Tracer]] = {
    "clip": _clip,
    "copy": lambda a: a.copy(),
    "full_like": lambda a, fill_value: _dispatch("full_like", a, fill_value),
    "ones_like": lambda a: _dispatch("full_like", a, 1),
    "round": lambda a: _dispatch("rint", a),
    "where": lambda condition, x, y: _dispatch("where", condition, x, y),
    "zeros_like": lambda a: _dispatch("full_like", a, 0),
}


class Element(Tracer):
    """Any one element of an array of floats or truth values. The array's shape is not known."""

    def __init__(self, node: Node, float_type: DType = F32) -> None:
        self.node, self.float_type = node, float_type

    def operate(self, name: str, operands: tuple[Any, ...]) -> Element:
        if not any(name in table for table in (ON_FLOATS, LOGICAL, AS_LOGICAL, _FUNCTIONS)):
            raise TraceError(name)
        nodes = [_node(operand, self.float_type) for operand in operands]
        return Element(_apply(name, nodes, self.float_type), self.float_type)

    def assign(self, value: Any) -> Self:
        self.node = _node(value, self.float_type)
        return self

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype.numpy_name} array>"

    __getitem__ = refused("indexing")
    __setitem__ = refused("assignment to an index", "use np.where")
    __iter__ = refused("a loop over an array")
    __len__ = refused("an array's length")


def _node(value: Any, float_type: DType) -> Node:
    if isinstance(value, Element):
        return value.node
    if isinstance(value, Tracer):
        raise TraceError(repr(value), "it is several arrays, where one is needed")
    number = value.item() if getattr(value, "size", None) == 1 else value
    if not isinstance(number, int | float):
        what = f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TraceError(what, "a value that is not an argument must be one real number")
    if float_type == F32 and abs(number) >= _FLOAT32_OVERFLOW:
        number = math.inf if number > 0 else -math.inf
    node = constant(number, float_type)
    return _truth(node) if isinstance(number, bool) else node


def _truth(node: Node) -> Node:
    return node if node.dtype == BOOL else ops.not_equal(node, 0)


def _number(node: Node, float_type: DType) -> Node:
    return ops.where(node, constant(1, float_type), 0) if node.dtype == BOOL else node


def _apply(name: str, nodes: list[Node], float_type: DType) -> Node:
    if all(node.dtype == BOOL for node in nodes):
        name = AS_LOGICAL.get(name, name)
    if name in LOGICAL:
        return LOGICAL[name](*map(_truth, nodes))
    if name in ("copy", "full_like"):
        return nodes[-1]
    numbers = [_number(node, float_type) for node in nodes]
    if name == "where":
        chosen = ops.where(_truth(nodes[0]), *numbers[1:])
        return _truth(chosen) if nodes[1].dtype == nodes[2].dtype == BOOL else chosen
    if name not in ON_FLOATS:
        raise TraceError(f"{name} of floats", "put each comparison in brackets")
    return ON_FLOATS[name](*numbers)


def result_node(value: Any, float_type: DType = F32) -> Node:
    """What a traced function returned, as a float. Truth values become 0 and 1."""
    return _number(_node(value, float_type), float_type)


def trace(function: Callable[..., Any], *arguments: Node) -> Node:
    """The graph of an element-wise function of arrays of one float type."""
    float_type = arguments[0].dtype
    with running_user_code():
        result = function(*(Element(node, float_type) for node in arguments))
    return result_node(result, float_type)

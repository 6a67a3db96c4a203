"""All that a function can read, as nested tuples that a launch compares from call to call.

That is its arguments, and its globals, closure and defaults, and those of the functions that it
calls. A tuple is a function and the parts from which that makes the value again, with stand-ins
for the arrays and numbers. Of any other object, only the attributes that the code names are taken.

Finding out how to flatten a value is slow, so it gives a *flattener*, which later calls try first.
That leaves alone any part that has changed its type, and the launch then finds no trace that fits.
"""

import builtins
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import chain, repeat
from types import (
    BuiltinFunctionType,
    CellType,
    EllipsisType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jitgen.runtime.machine.arrays import is_masked
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.jit.uses import Uses, names_used, parameter_uses

Flattener = Callable[[Any], Any]

_LEAVES = frozenset({np.ndarray, float, int, bool, NoneType})

# What these hold does not change, and depends on nothing but its arguments.
_LIBRARIES = {"jitgen", "ml_dtypes", "numpy", "scipy"}
_LIBRARIES |= {"_functools", "_operator", "builtins", "functools", "itertools", "math", "operator"}
_IMMUTABLE = np.dtype, np.ufunc, Enum, EllipsisType, bytes, complex, frozenset, range
_READING_METHODS = frozenset({"get", "items", "keys", "values"})
_DEFAULTS = "__defaults__", "__kwdefaults__"
_RECORD_MEMBERS = {  # what a dataclass has beside its fields, unless it is given methods
    *vars(dataclasses.make_dataclass("Record", [], frozen=True)),
    *("__firstlineno__", "__post_init__", "__static_attributes__"),
}
_MOST_DEPTH = 32
_MISSING, _ITSELF = object(), object()


class _Read(NamedTuple):
    name: str
    cell: CellType | None  # None for a global
    uses: Uses


class Typed(NamedTuple):
    """A NumPy scalar."""

    dtype: type[np.generic]
    number: Any


class Wrapper:
    """A callable that stands for its `__wrapped__` while another function is traced."""

    __wrapped__: Callable[..., Any]


class Capture:
    """Makes flatteners. `opaque` is set to the first object whose changes could go unseen."""

    def __init__(self) -> None:
        self.opaque: object = None
        self._inside: list[tuple[object, Uses]] = []

    def of_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]:
        """From `out` and the arguments to what `planner.plan` takes."""
        captured = self.flattener(function)
        by_place, by_name = (
            [self._of_argument(function, *each) for each in given]
            for given in (enumerate(args), kwargs.items())
        )
        positional = _in_parts(tuple, tuple, by_place, 0) if any(by_place) else tuple
        named = _in_parts(dict, _names_then_values, by_name, len(kwargs))

        def flatten(out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
            flat = captured(function) if captured else function
            return out, flat, named(kwargs) if kwargs else None, positional(args)

        return flatten

    def flattener(self, value: Any, uses: Uses = None) -> Flattener | None:
        """None for a value that is flat already."""
        kind = type(value)
        if kind in _LEAVES or _is_constant(value, uses):
            return None
        if kind is str:
            return _in_parts(str, sys.intern)
        if isinstance(value, np.generic):
            is_plain = kind in (np.bool, np.str_)
            return _in_parts(kind, kind.item if is_plain else lambda x: (Typed, kind, x.item()))
        if isinstance(value, np.ndarray) and not (is_masked(value) or kind is np.matrix):
            return _in_parts(kind, np.asarray)
        is_cycle = any(value is outer and uses is used for outer, used in self._inside)
        flattener = None
        if not is_cycle and len(self._inside) < _MOST_DEPTH:
            self._inside.append((value, uses))
            flattener = self._of_container(value, uses)
            self._inside.pop()
        if flattener is None and self.opaque is None:
            self.opaque = value
        return flattener or (lambda x: (_Opaque(x),))

    def _of_argument(self, function: Any, parameter: int | str, value: Any) -> Flattener | None:
        if type(value) in _LEAVES:
            return None
        if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
            return _in_parts(type(value), functools.partial(real_array, f"argument {parameter}"))
        return self.flattener(value, parameter_uses(function, parameter))

    def _of_container(self, value: Any, uses: Uses) -> Flattener | None:
        """None if it is opaque."""
        kind = type(value)

        def parts(split: Flattener, *used: Uses, first: int = 1) -> Flattener:
            each = zip(split(value)[first:], chain(used, repeat(None)))
            return _in_parts(kind, split, [self.flattener(*pair) for pair in each], first)

        if isinstance(value, Wrapper):
            wrapped = self.flattener(value.__wrapped__) or (lambda x: x)
            return _in_parts(kind, lambda x: wrapped(x.__wrapped__))
        if kind is FunctionType:
            if (reads := reads_of(value)) is None:
                return None
            if not reads:
                return lambda x: x
            return parts(_function_splitter(value, reads), *(x.uses for x in reads), first=2)
        if kind is MethodType:
            owner = parameter_uses(value.__func__, 0)
            return parts(lambda x: (MethodType, x.__func__, x.__self__), None, owner)
        if kind is functools.partial:
            return parts(lambda x: (_partial, x.func, x.args, x.keywords))
        if kind is slice:
            return parts(lambda x: (slice, x.start, x.stop, x.step))
        if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return parts(lambda x: (_tuple if kind is tuple else kind, *x))
        if kind is list and not uses:
            return parts(lambda x: (_list, *x))
        if kind is dict and (not uses or uses.keys() <= _READING_METHODS):
            return parts(lambda x: (as_dict, *x, *x.values()))
        if uses is None and _is_record(kind):
            return parts(lambda x: (_record, kind, vars(x)), first=2)
        if uses is None or kind in (list, dict):
            return None
        names, missing = tuple(uses), repeat(_MISSING)
        return parts(
            lambda x: (_namespace, *names, *map(getattr, repeat(x), names, missing)),
            *uses.values(),
            first=1 + len(names),
        )


def _in_parts(
    kind: type, split: Flattener, parts: Sequence[Flattener | None] = (), first: int = 0
) -> Flattener:
    """Split a value of this type, and flatten its parts from the `first` on."""
    nested = [(place, part) for place, part in enumerate(parts, first) if part]
    if not nested:
        return lambda value: split(value) if type(value) is kind else value
    count = first + len(parts)

    def flatten(value: Any) -> Any:
        if type(value) is not kind:
            return value
        flat = list(split(value))
        for place, part in nested if len(flat) == count else ():
            flat[place] = part(flat[place])
        return tuple(flat)

    return flatten


def _names_then_values(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return *map(sys.intern, kwargs), *kwargs.values()


def _function_splitter(function: FunctionType, reads: Sequence[_Read]) -> Flattener:
    def getter(name: str, cell: CellType | None, _: Uses) -> Callable[[], Any]:
        if name in _DEFAULTS:
            return functools.partial(getattr, function, name)
        if cell is None:
            return functools.partial(function.__globals__.get, name, _MISSING)
        return functools.partial(_content, cell)

    def unless_recursive(get: Callable[[], Any]) -> Callable[[], Any]:
        found = get()
        if (found.__wrapped__ if isinstance(found, Wrapper) else found) is not function:
            return get
        return lambda: _ITSELF if (now := get()) is found else now

    getters = [unless_recursive(getter(*read)) for read in reads]
    return lambda x: (_rebuilt_function, x, *map(operator.call, getters if x is function else ()))


class _Opaque(NamedTuple):
    value: Any

    def __call__(self) -> Any:
        return self.value


def rebuilt(flat: Any, leaf: Callable[[Any], Any]) -> Any:
    """The value again, with `leaf` of everything that is not a tuple."""
    if type(flat) is not tuple:
        return leaf(flat)
    make, *parts = flat
    if make is _rebuilt_function:
        make = functools.partial(make, parts.pop(0))
    return leaf(make(*(rebuilt(part, leaf) for part in parts)))


_reads: WeakKeyDictionary[FunctionType, tuple[_Read, ...] | None] = WeakKeyDictionary()


def reads_of(function: FunctionType) -> tuple[_Read, ...] | None:
    """What the function reads that may change, or None if it assigns to any of that."""
    if function not in _reads:
        _reads[function] = _find_reads(function)
    return _reads[function]


def _find_reads(function: FunctionType) -> tuple[_Read, ...] | None:
    code = function.__code__
    cells, reads = dict(zip(code.co_freevars, function.__closure__ or ())), []
    for (scope, name), uses in names_used(code).items():
        if scope == "assigned global" or (scope == "assigned cell" and name in cells):
            return None
        if scope == "global":
            value = function.__globals__.get(name, _MISSING)
            is_builtin = value is _MISSING and hasattr(builtins, name)
            if not is_builtin and not (isinstance(value, ModuleType) and _is_constant(value, uses)):
                reads.append(_Read(name, None, uses))
        elif scope == "local" and name in cells:
            reads.append(_Read(name, cells[name], uses))
    for name, values in (
        ("__defaults__", function.__defaults__ or ()),
        ("__kwdefaults__", (function.__kwdefaults__ or {}).values()),
    ):
        if not all(isinstance(x, int | float | str | None) or _is_constant(x, {}) for x in values):
            reads.append(_Read(name, None, None))
    return tuple(reads)


def _is_constant(value: Any, uses: Uses) -> bool:
    if isinstance(value, _IMMUTABLE) or value is _MISSING or value is _ITSELF:
        return True
    if isinstance(value, ModuleType):
        return _is_library(value.__name__) and "random" not in (uses or ())
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return False
    if isinstance(value, type) and issubclass(value, tuple | Enum):
        return True
    is_function = isinstance(value, type | FunctionType | BuiltinFunctionType | type(np.sum))
    return is_function and _is_library(value.__module__ or "")


def _is_record(kind: type) -> bool:
    """Whether an instance is only its attributes, with no method that could read anything else."""
    if not dataclasses.is_dataclass(kind):
        return kind is SimpleNamespace
    members = {name for each in kind.__mro__[:-1] for name in vars(each)}
    return members <= _RECORD_MEMBERS | {field.name for field in dataclasses.fields(kind)}


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and ".random" not in module


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _rebuilt_function(function: FunctionType, *values: Any) -> FunctionType:
    code, names = function.__code__, dict(function.__globals__)
    cells = dict(zip(code.co_freevars, function.__closure__ or ()))
    reads = reads_of(function) or ()
    found = [(read, value) for read, value in zip(reads, values) if value is not _MISSING]
    cells.update({read.name: CellType() for read, _ in found if read.cell})
    copy = FunctionType(code, names, function.__name__, function.__defaults__, (*cells.values(),))
    copy.__kwdefaults__ = function.__kwdefaults__
    for (name, cell, _), value in found:
        value = copy if value is _ITSELF else value
        if cell:
            cells[name].cell_contents = value
        elif name in _DEFAULTS:
            setattr(copy, name, value)
        else:
            names[name] = value
    return copy


def with_globals(function: Any, replacements: Mapping[int, object]) -> Any:
    """A user's function with the globals of these ids replaced. Others stay as they are."""
    if type(function) is not FunctionType or _is_constant(function, None):
        return function
    code, names = function.__code__, function.__globals__
    names = {name: replacements.get(id(value), value) for name, value in names.items()}
    copy = FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def as_dict(*keys_then_values: Any) -> dict[Any, Any]:
    count = len(keys_then_values) // 2
    return dict(zip(keys_then_values[:count], keys_then_values[count:]))


def _namespace(*names_then_values: Any) -> SimpleNamespace:
    found = as_dict(*names_then_values).items()
    return SimpleNamespace(**{name: value for name, value in found if value is not _MISSING})


def _record(kind: Any, attributes: dict[str, Any]) -> Any:
    record = kind.__new__(kind)
    vars(record).update(attributes)
    return record


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)

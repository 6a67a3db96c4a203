"""All that a function can read, as nested tuples that a launch compares from call to call.

That is its arguments, and its globals, closure and defaults, and those of the functions that it
calls. A tuple is a function and the parts from which that makes the value again, with stand-ins
for the arrays and numbers. Of any other object, only the attributes that the code names are taken.
"""

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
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

# The attributes that code reads of a value, each with its own. None says that the value is used in
# some other way.
Uses = dict[str, "Uses"] | None

LEAVES = frozenset({np.ndarray, float, int, bool, NoneType})

# What these hold does not change, and depends on nothing but its arguments.
_LIBRARIES = {"jitgen", "ml_dtypes", "numpy", "scipy"}
_LIBRARIES |= {"_functools", "_operator", "builtins", "functools", "itertools", "math", "operator"}
_IMMUTABLE = np.dtype, np.ufunc, Enum, EllipsisType, bytes, complex, frozenset, range
_READING_METHODS = frozenset({"get", "items", "keys", "values"})
_MOST_DEPTH = 32
_MISSING = object()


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
    """`opaque` is set to the first object whose changes could go unseen."""

    def __init__(self) -> None:
        self.opaque: object = None
        self._inside: list[object] = []

    def flattened(self, value: Any, uses: Uses = None) -> Any:
        kind = type(value)
        if kind in LEAVES:
            return value
        if kind is str:
            return sys.intern(value)
        if isinstance(value, np.generic):
            return value.item() if kind in (np.bool, np.str_) else (Typed, kind, value.item())
        if isinstance(value, np.ndarray) and not (is_masked(value) or kind is np.matrix):
            return np.asarray(value)
        if _is_constant(value, uses) or any(value is outer for outer in self._inside):
            return value
        self._inside.append(value)
        parts = self._parts(value, uses) if len(self._inside) < _MOST_DEPTH else None
        self._inside.pop()
        if parts is None and self.opaque is None:
            self.opaque = value
        return (_Opaque(value),) if parts is None else parts

    def _parts(self, value: Any, uses: Uses) -> Any:
        kind, each = type(value), self.flattened
        if isinstance(value, Wrapper):
            return each(value.__wrapped__)
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            owner = each(value.__self__, parameter_uses(value.__func__, 0))
            return MethodType, each(value.__func__), owner
        if kind is functools.partial:
            return _partial, each(value.func), each(value.args), each(value.keywords)
        if kind is slice:
            return slice, each(value.start), each(value.stop), each(value.step)
        if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return _tuple if kind is tuple else kind, *map(each, value)
        if kind is list and not uses:
            return _list, *map(each, value)
        if kind is dict and (not uses or uses.keys() <= _READING_METHODS):
            return _dict, *map(each, value), *map(each, value.values())
        if uses is None or kind in (list, dict):
            return None
        found = {
            name: got for name in uses if (got := getattr(value, name, _MISSING)) is not _MISSING
        }
        return _namespace, *found, *(each(got, uses[name]) for name, got in found.items())

    def _function(self, function: FunctionType) -> Any:
        if (reads := reads_of(function)) is None:
            return None
        values = []
        for name, cell, uses in reads:
            if name in ("__defaults__", "__kwdefaults__"):
                value = getattr(function, name)
            else:
                value = function.__globals__.get(name, _MISSING) if cell is None else _content(cell)
            values.append(value if value is _MISSING else self.flattened(value, uses))
        return (_rebuilt_function, function, *values) if values else function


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


def parameter_uses(function: Any, parameter: int | str) -> Uses:
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if isinstance(parameter, int):
        parameter = names[parameter] if parameter < code.co_argcount else ""
    return _uses(code).get(("local", parameter), {}) if parameter in names else None


def _find_reads(function: FunctionType) -> tuple[_Read, ...] | None:
    code = function.__code__
    cells, reads = dict(zip(code.co_freevars, function.__closure__ or ())), []
    for (scope, name), uses in _uses(code).items():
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


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> dict[tuple[str, str], Uses]:
    found: dict[Any, Any] = {}
    for path in _paths(code):
        level = found
        for name in path[:-1]:
            if (level := level.setdefault(name, {})) is None:
                break
        else:
            level[path[-1]] = None
    return found


def _paths(code: CodeType) -> Iterator[list[Any]]:
    """Each name that the code loads or assigns to, then the attributes that it takes in turn."""
    path: list[Any] = []
    for instruction in dis.get_instructions(code):
        opname, argument = instruction.opname, instruction.argval
        if opname == "EXTENDED_ARG":
            continue
        if path and opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(argument)
            continue
        yield from [path] if path else ()
        path = []
        if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            path = [("global", argument)]
        elif opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield [("assigned global" if opname == "STORE_GLOBAL" else "assigned cell", argument)]
        elif "LOAD_FAST" in opname or opname == "LOAD_DEREF":
            *others, last = argument if isinstance(argument, tuple) else (argument,)
            yield from ([("local", name)] for name in others)
            path = [("local", last)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)


def _is_constant(value: Any, uses: Uses) -> bool:
    if isinstance(value, _IMMUTABLE):
        return True
    if isinstance(value, ModuleType):
        return _is_library(value.__name__) and "random" not in (uses or ())
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return False
    if isinstance(value, type) and issubclass(value, tuple | Enum):
        return True
    is_function = isinstance(value, type | FunctionType | BuiltinFunctionType | type(np.sum))
    return is_function and _is_library(value.__module__ or "")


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
    for (name, cell, _), value in zip(reads_of(function) or (), values):
        if value is not _MISSING:
            (names if cell is None else cells)[name] = value if cell is None else CellType(value)
    defaults = names.pop("__defaults__", function.__defaults__)
    copy = FunctionType(code, names, function.__name__, defaults, tuple(cells.values()))
    copy.__kwdefaults__ = names.pop("__kwdefaults__", function.__kwdefaults__)
    return copy


def with_global(function: Any, old: object, new: object) -> Any:
    """A user's function that sees `new` where its globals have `old`. Others stay as they are."""
    if type(function) is not FunctionType or _is_constant(function, None):
        return function
    code, names = function.__code__, function.__globals__
    names = {name: new if value is old else value for name, value in names.items()}
    copy = FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def _dict(*keys_then_values: Any) -> dict[Any, Any]:
    count = len(keys_then_values) // 2
    return dict(zip(keys_then_values[:count], keys_then_values[count:]))


def _namespace(*names_then_values: Any) -> SimpleNamespace:
    return SimpleNamespace(**_dict(*names_then_values))


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)

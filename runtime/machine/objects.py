"""How a launch's commands read Python's objects, make new ones and call Python functions.

They use only what compiled extensions do: Python's stable ABI, NumPy's C API, and the fields of
arrays and tuples.
"""

import ctypes
import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.kernels.system.launcher_commands import Operation
from jitgen.runtime.machine.commands import Place, Script
from jitgen.runtime.machine.native import python_function
from jitgen.runtime.machine.steps import Held, View, view_of_float
from jitgen.runtime.machine.symbols import UNBOUNDED, Bounds, Symbol, Trace, example

HEADER = object.__basicsize__
_TYPE, _LENGTH, _ITEMS = HEADER - FIELD_BYTES, HEADER, tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(HEADER, HEADER + 56, FIELD_BYTES)
_KIND_ORDER_AND_NUMBER = HEADER + FIELD_BYTES  # of a dtype, which an unpickled array has its own of
_C_INT, _WRITEABLE = 2**32 - 1, 0x400
_LARGEST = 2**63 - 1
_PYARRAY_SCALAR, _PYARRAY_EMPTY = 60, 184  # places in NumPy's table of functions


class Reader:
    """Gives a planner symbols for the parts of an object, and guards all that is not one."""

    def __init__(self, trace: Trace, keep: Callable[[object], object]) -> None:
        self._trace, self._keep = trace, keep

    def read(self, pointer: int, value: Any) -> Any:
        if type(value) is tuple:
            self.guard_type(pointer, value)
            self._guard(self._field(pointer, _LENGTH))
            return tuple([self.read(self.item(pointer, n), item) for n, item in enumerate(value)])
        if isinstance(value, np.ndarray):
            self.guard_type(pointer, value)
            return self._view(pointer, value)
        if type(value) is float:
            self.guard_type(pointer, value)
            return view_of_float(pointer, value)
        if type(value) is int and abs(value) < _LARGEST:
            self.guard_type(pointer, value)
            saturating = python_function("PyNumber_AsSsize_t"), pointer, 0
            number = self._trace.symbol(Operation.CALL, saturating, value)
            _ = -_LARGEST < number < _LARGEST
            return number
        self.guard_identity(pointer, value)
        return value

    def guard_identity(self, pointer: int, value: object) -> None:
        self._keep(value)  # or another object could take its address
        self._guard(pointer)

    def guard_type(self, pointer: int, value: object) -> None:
        self.guard_identity(self._field(pointer, _TYPE), type(value))

    def item(self, pointer: int, index: int) -> int:
        return self._field(pointer, _ITEMS + index * FIELD_BYTES)

    def data(self, array: Held) -> int:
        return self._field(array.pointer, _DATA)

    def is_writable(self, array: Held) -> bool:
        return self._field(array.pointer, _FLAGS, mask=_WRITEABLE) != 0

    def _view(self, pointer: int, array: np.ndarray[Any, Any]) -> View:
        self._guard(self._field(pointer, _NDIM, mask=_C_INT))
        self._guard(self._field(self._field(pointer, _DTYPE), _KIND_ORDER_AND_NUMBER))
        offsets = range(0, array.ndim * FIELD_BYTES, FIELD_BYTES)
        shape = [self._field(self._field(pointer, _SHAPE), at, (0, math.inf)) for at in offsets]
        strides = [self._field(self._field(pointer, _STRIDES), at) for at in offsets]
        held = Held(array, pointer)
        return View(self.data(held), tuple(shape), tuple(strides), array.dtype, held)

    def _field(self, pointer: int, offset: int, bounds: Bounds = UNBOUNDED, mask: int = -1) -> int:
        word = ctypes.c_int64.from_address(example(pointer) + offset).value & mask
        return self._trace.load(pointer + offset, word, bounds, mask)

    def _guard(self, value: int) -> None:
        # Not by `int`, which would put one call's pointer into the commands that read through it.
        self._trace.guard(Operation.EQUAL, value, example(value))


class Builder:
    """Adds commands that make objects. Each is released however the call ends."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._missed = script.on_failure
        self._owned: list[tuple[int, Place]] = []  # with where to go to release it and the older

    def api(self, name: str, *arguments: int) -> int:
        return self._script.call(python_function(name), *arguments)

    def pointer(self, value: Any) -> int:
        """To the object that a planner's value stands for."""
        if isinstance(value, View | Held):
            held = value.array if isinstance(value, View) else value
            assert held is not None
            return held.pointer
        if type(value) is Symbol:
            return self._own(self.api("PyLong_FromSsize_t", value))  # type: ignore[arg-type]
        if not _varies(value):
            self._script.kept.append(value)
            return id(value)
        items = [self.pointer(item) for item in value]
        made = self._own(self.api("PyTuple_New", len(items)))
        for index, item in enumerate(items):
            self.api("Py_IncRef", item)
            self.api("PyTuple_SetItem", made, index, item)
        return made

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
        table = self._script.table([self.pointer(argument) for argument in arguments])
        callee = self.pointer(function)
        return self._own(self.api("PyObject_Vectorcall", callee, table, len(arguments), 0))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> int:
        script, allocate = self._script, _numpy_function(_PYARRAY_EMPTY)
        lengths = script.table(shape)
        self.api("Py_IncRef", descriptor := self.pointer(dtype))  # the array takes it
        return self._own(script.call(allocate, len(shape), lengths, descriptor, int(order == "F")))

    def scalar(self, address: int, dtype: np.dtype[Any]) -> int:
        make = _numpy_function(_PYARRAY_SCALAR)
        return self._own(self._script.call(make, address, self.pointer(dtype), 0))

    def finish(self, result: int) -> None:
        if not any(pointer is result for pointer, _ in self._owned):
            self.api("Py_IncRef", result)
        self._return(result, self._owned)

    def owned(self) -> list[tuple[int, Place]]:
        return list(self._owned)

    def hand_over(
        self, function: Callable[..., Any], arguments: int, owned: list[tuple[int, Place]]
    ) -> None:
        """Finish with whatever the function returns or raises for this tuple of arguments."""
        self._return(self.api("PyObject_CallObject", self.pointer(function), arguments), owned)

    def add_failures(self) -> None:
        """A failed guard gives None, and a failed call its exception."""
        script = self._script
        for pointer, place in reversed(self._owned):
            script.place(place)
            self.api("Py_DecRef", pointer)
        script.place(self._missed)
        script.on_failure = raised = Place()
        script.add(Operation.EQUAL, self.api("PyErr_Occurred"), 0)
        self.api("Py_IncRef", id(None))
        script.add(Operation.RETURN, id(None))
        script.place(raised)
        script.add(Operation.RETURN, 0)

    def _own(self, pointer: int) -> int:
        self._script.add(Operation.UNEQUAL, pointer, 0)
        self._script.on_failure = Place()
        self._owned.append((pointer, self._script.on_failure))
        return pointer

    def _return(self, result: int, owned: list[tuple[int, Place]]) -> None:
        for pointer, _ in owned:
            if pointer is not result:
                self.api("Py_DecRef", pointer)
        self._script.add(Operation.RETURN, result)


@cache
def _numpy_function(index: int) -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return int(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[index])


def _varies(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_varies, value))
    return isinstance(value, View | Held | Symbol)

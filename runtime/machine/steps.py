"""What a planner can ask for: arrays, scratch and tables, then kernel runs, then a result.

These steps are taken at once. A `Recording` takes them too, and notes them for the launcher.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.runtime.machine import arrays, threads
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.symbols import example
from jitgen.runtime.machine.tracing import describing

Task = Sequence[Any]  # a kernel's arguments, and then any integers that it reads after them

_FLOAT64 = np.dtype(np.float64)
_UNALIGNED_BYTES = 2**14  # aligning fewer takes longer than it saves


class Words(list[int]):
    """A task whose float fields are given as their bits."""


class Held:
    """A Python object of the call at hand. A plan may pass it on, but must not depend on it."""

    __slots__ = ("pointer", "value")

    def __init__(self, value: Any, pointer: int = 0) -> None:
        self.value, self.pointer = value, pointer


class View(NamedTuple):
    """An array as a planner sees it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    array: Held | None = None  # None for a part of an array, or of scratch

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it is C-contiguous."""
        dense = c_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense)
        return all(stride == wanted or n == 1 for n, stride, wanted in axes) or self.size == 0

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple([axes[n] for n in order]) for axes in (self.shape, self.strides))
        return View(self.address, shape, strides, self.dtype)


def view_of(array: arrays.Array) -> View:
    return View(arrays.address(array), array.shape, array.strides, array.dtype, Held(array))


def view_of_float(pointer: int, value: float) -> View:
    """A Python float, as an array without axes."""
    return View(pointer + object.__basicsize__, (), (), _FLOAT64, Held(value, pointer))


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize = itemsize * length
    return tuple(reversed(strides))


class Steps:
    """Use it as a context manager: tables and scratch last until the end of the block."""

    def __init__(self) -> None:
        self._kept: list[object] = []
        self._scratch: list[arrays.Array] = []
        self._retry: Callable[..., Any] | None = None

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, *_: object) -> None:
        while self._scratch:
            arrays.return_scratch(self._scratch.pop())

    def take(self, plan: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """What `plan` returns, with arrays in place of views."""
        with self, describing(arguments):
            result = self._finish(plan(self, *self._wrap(arguments)))
        return self._retry(*arguments) if self._retry else result

    def before(self, function: Callable[..., Any], *arguments: Any) -> Held:
        """Call a function that changes nothing. A replay calls it before any kernel."""
        value = function(*unwrapped(arguments))
        self._kept.append(result := Held(value, id(value)))
        return result

    def after(self, function: Callable[..., Any], *arguments: Any) -> Held:
        """Call a function, once every kernel has been run."""
        return Held(None if self._retry else function(*unwrapped(arguments)))

    def dense(self, array: Held, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        """The view of a C-contiguous array that `before` has made."""
        return View(self._data(array), shape, c_strides(shape, dtype.itemsize), dtype, array)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        return self.dense(self._allocate(shape, dtype), shape, dtype)

    def fortran_empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        array = self._allocate(shape, dtype, "F")
        strides = c_strides(shape[::-1], dtype.itemsize)[::-1]
        return View(self._data(array), shape, strides, dtype, array)

    def aligned_empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        """Like `empty`, but a large array starts on a cache line."""
        if math.prod(shape) * dtype.itemsize <= _UNALIGNED_BYTES:
            return self.empty(shape, dtype)
        return self.dense(self.before(arrays.aligned_empty, shape, dtype), shape, dtype)

    def scalar(self, address: int, dtype: np.dtype[Any]) -> Held:
        """The NumPy scalar that is at this address once every kernel has been run."""
        return Held(np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0])

    def converted(self, view: View, dtype: np.dtype[Any]) -> View:
        """A C-contiguous copy."""
        return self.dense(self.before(_converted, view, dtype), view.shape, dtype)

    def is_writable(self, view: View) -> bool:
        return bool(view.array and view.array.value.flags.writeable)

    def scratch(self, nbytes: int) -> int:
        """The address of uninitialised bytes, which start on a cache line."""
        self._scratch.append(buffer := arrays.take_scratch(nbytes))
        return arrays.address(buffer)

    def table(self, words: Sequence[int]) -> int:
        """The address of these 64-bit words. Kernels may change them."""
        self._kept.append(table := np.array(words, np.int64))
        return arrays.address(table)

    def word(self, view: View) -> int:
        """The first 8 bytes of an array that no kernel writes."""
        return ctypes.c_int64.from_address(view.address).value

    def float32_bits(self, view: View) -> int:
        """Of the first element of a float64 array, rounded."""
        single = ctypes.c_float(ctypes.c_double.from_address(view.address).value)
        return ctypes.c_uint32.from_buffer(single).value

    def keep(self, owner: Any) -> Any:
        """Keep alive something whose address the steps use, and which is no argument."""
        self._kept.append(owner)
        return owner

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def run(self, function: Function, tasks: Sequence[Task], cost: int) -> None:
        """Run the kernel on each task, in any order or at once.

        `cost` is one thread's, and at most about `tuning.SLICE_COST`: cut longer work into runs.
        """
        threads.run(function, [packed(function, task) for task in tasks])

    def retry_if(self, flag: int, retry: Callable[..., Any]) -> None:
        """After the last run: if the word at `flag` is set, the result is `retry(*arguments)`."""
        if ctypes.c_int64.from_address(flag).value:
            self._retry = retry

    def _wrap(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._wrap, value))
        if type(value) is float:
            return view_of_float(id(value), value)
        return view_of(value) if isinstance(value, np.ndarray) else value

    def _finish(self, result: Any) -> Any:
        return unwrapped(result)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str = "C") -> Held:
        return Steps.before(self, arrays.empty, shape, dtype, order)

    def _data(self, array: Held) -> int:
        return arrays.address(array.value)


def packed(function: Function, task: Task) -> bytes:
    if type(task) is Words:
        return struct.pack(f"<{len(task)}q", *task)
    fields = function.argument_bytes // FIELD_BYTES
    if len(task) == fields:
        return function.pack(*task)
    return function.pack(*task[:fields]) + struct.pack(f"<{len(task) - fields}q", *task[fields:])


def unwrapped(value: Any) -> Any:
    """The Python object that a planner's value stands for in the call at hand."""
    kind = type(value)
    if kind is tuple:
        return tuple(map(unwrapped, value))
    if kind is View:
        return value.array.value
    return value.value if kind is Held else example(value)


def _converted(array: arrays.Array, dtype: np.dtype[Any]) -> arrays.Array:
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")

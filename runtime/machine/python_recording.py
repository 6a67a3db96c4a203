"""The recording of a call from Python, whose arguments and results are Python's objects."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgen.isa import CACHE_LINE
from jitgen.kernels.system.launcher_commands import Operation
from jitgen.runtime.machine import arrays, threads
from jitgen.runtime.machine.commands import (
    Place,
    Script,
)
from jitgen.runtime.machine.objects import Builder, Reader
from jitgen.runtime.machine.recording import Recording
from jitgen.runtime.machine.steps import Held, View
from jitgen.runtime.machine.symbols import example

FRAME_WORDS = 4096

_BYTE = np.dtype(np.uint8)
_FRESH_SCRATCH_BYTES = 2**16  # allocating this much is quicker than finding a kept buffer

_Making = tuple[Held, Callable[..., int], tuple[Any, ...]]  # by a method of `Builder`


class PythonRecording(Recording):
    """For a call of the launcher with this tuple: the plan's arguments, and then its context.

    A replay releases the GIL once, for all its kernels. `eagerly` takes a plan that is too long.
    """

    def __init__(self, call: tuple[Any, ...], eagerly: Callable[..., Any]) -> None:
        super().__init__()
        trace, self._eagerly = self._trace, eagerly
        self._reader = reader = Reader(trace, self._lasting.append)
        trace.input.example = id(call)
        given = trace.input.symbol()
        self._arguments, *context = (reader.item(given, index) for index in range(len(call)))
        for pointer, value in zip(context, call[1:]):
            if isinstance(value, threads.Hosts):
                reader.guard_type(pointer, value)
                fields = [reader.read(reader.item(pointer, n), v) for n, v in enumerate(value)]
                self._hosts = threads.Hosts(int(fields[0]), *fields[1:])
            else:
                reader.guard_identity(pointer, value)

        self._before: list[_Making] = []
        self._flag: tuple[int, Callable[..., Any]] | None = None
        self._after: list[_Making] = []
        self._result: Any = None

    def before(self, function: Callable[..., Any], *arguments: Any) -> Held:
        result = super().before(function, *arguments)
        return self._note(self._before, result, Builder.call, function, arguments)

    def after(self, function: Callable[..., Any], *arguments: Any) -> Held:
        result = super().after(function, *arguments)
        return self._note(self._after, result, Builder.call, function, arguments)

    def scalar(self, address: int, dtype: np.dtype[Any]) -> Held:
        result = super().scalar(example(address), dtype)
        return self._note(self._after, result, Builder.scalar, address, dtype)

    def is_writable(self, view: View) -> bool:
        return view.array is not None and self._reader.is_writable(view.array)

    def scratch(self, nbytes: int) -> int:
        if nbytes <= _FRESH_SCRATCH_BYTES:
            start = self.empty((nbytes + CACHE_LINE,), _BYTE).address
            return (start + CACHE_LINE - 1) & -CACHE_LINE
        buffer = self.before(arrays.take_scratch, nbytes)
        self._scratch.append(buffer.value)
        self._note(self._after, Held(None), Builder.call, arrays.return_scratch, (buffer,))
        return self._data(buffer)

    def retry_if(self, flag: int, retry: Callable[..., Any]) -> None:
        super().retry_if(example(flag), retry)
        self._flag = flag, retry

    def _script(self, with_steps: bool) -> Script:
        builder = Builder(script := Script(self._trace, FRAME_WORDS))
        if with_steps:
            self._write(script, builder)
        else:
            builder.hand_over(self._eagerly, self._arguments, [])
        builder.add_failures()
        return script

    def _write(self, script: Script, builder: Builder) -> None:
        for held, make, arguments in self._before:
            script.supply(held.pointer, make(builder, *arguments))
        work = self._settled_work(script)

        thread = builder.api("PyEval_SaveThread")
        for call in work:
            if call:
                script.call(*call)
            else:
                builder.api("PyEval_RestoreThread", thread)
                script.add(Operation.EQUAL, builder.api("PyErr_CheckSignals"), 0)
                thread = builder.api("PyEval_SaveThread")
        builder.api("PyEval_RestoreThread", thread)

        owned, flagged = builder.owned(), Place()
        if self._flag:
            script.add(Operation.EQUAL, self._trace.load(self._flag[0], 0), 0, link=flagged)
        for held, make, arguments in self._after:
            script.supply(held.pointer, make(builder, *arguments))
        builder.finish(builder.pointer(self._result))
        if self._flag:
            script.place(flagged)
            builder.hand_over(self._flag[1], self._arguments, owned)

    def _note(
        self, phase: list[_Making], result: Held, make: Callable[..., int], *arguments: Any
    ) -> Held:
        result.pointer = self._trace.symbol(None, (), id(result.value))
        phase.append((result, make, arguments))
        return result

    def _wrap(self, value: Any) -> Any:
        return self._reader.read(self._arguments, value)

    def _finish(self, result: Any) -> Any:
        self._result = result
        return super()._finish(result)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str = "C") -> Held:
        array = super()._allocate(shape, dtype, order)
        return self._note(self._before, array, Builder.empty, shape, dtype, order)

    def _data(self, array: Held) -> int:
        return self._reader.data(array)

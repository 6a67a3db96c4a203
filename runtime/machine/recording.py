"""Steps that are noted as they are taken, so that the launcher can take them in later calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgen.kernels.system import workers
from jitgen.kernels.system.launcher import Operation
from jitgen.runtime.machine import arrays, threads, tuning
from jitgen.runtime.machine.commands import (
    MEMMOVE,
    MEMSET,
    Branch,
    Place,
    Script,
    UnrecordableError,
)
from jitgen.runtime.machine.native import Function, NativeCall
from jitgen.runtime.machine.objects import Builder, Reader
from jitgen.runtime.machine.steps import Held, Steps, Task, View, packed
from jitgen.runtime.machine.symbols import Symbol, Trace, example

FRAME_WORDS = 4096

_BYTE = np.dtype(np.uint8)
_FRESH_SCRATCH_BYTES = 2**16  # allocating this much is quicker than finding a kept buffer
_HANDLE_SIGNALS: NativeCall = ()

_Making = tuple[Held, Callable[..., int], tuple[Any, ...]]  # by a method of `Builder`


class Recording(Steps):
    """For a call of the launcher with this tuple: the plan's arguments, and then its context.

    A replay checks every guard, then allocates, then runs every kernel with the GIL released once,
    and then makes the result. So a call that the trace does not fit has changed nothing.
    """

    def __init__(self, call: tuple[Any, ...]) -> None:
        super().__init__()
        self._trace = trace = Trace()
        self._lasting: list[object] = []
        self._reader = reader = Reader(trace, self._lasting.append)
        trace.input.example = id(call)
        given = trace.input.symbol()
        self._arguments, *context = (reader.item(given, index) for index in range(len(call)))
        self._hosts = None
        for pointer, value in zip(context, call[1:]):
            if isinstance(value, threads.Hosts):
                reader.guard_type(pointer, value)
                fields = [reader.read(reader.item(pointer, n), v) for n, v in enumerate(value)]
                self._hosts = threads.Hosts(int(fields[0]), *fields[1:])
            else:
                reader.guard_identity(pointer, value)

        self._before: list[_Making] = []
        self._tables: list[tuple[int, Sequence[int]]] = []
        self._work: list[NativeCall] = []
        self._flag: tuple[int, Callable[..., Any]] | None = None
        self._after: list[_Making] = []
        self._result: Any = None
        self._cost: int | None = None  # of the runs since signals were last handled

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
            start = self.empty((nbytes + tuning.CACHE_LINE,), _BYTE).address
            return (start + tuning.CACHE_LINE - 1) & -tuning.CACHE_LINE
        buffer = self.before(arrays.take_scratch, nbytes)
        self._scratch.append(buffer.value)
        self._note(self._after, Held(None), Builder.call, arrays.return_scratch, (buffer,))
        return self._data(buffer)

    def table(self, words: Sequence[int]) -> int:
        return self._table(words, super().table([example(word) for word in words]))

    def word(self, view: View) -> int:
        value = super().word(view._replace(address=example(view.address)))
        return self._trace.load(view.address, value)

    def float32_bits(self, view: View) -> int:
        bits = super().float32_bits(view._replace(address=example(view.address)))
        return self._trace.symbol(Operation.TO_FLOAT32, (self.word(view), 0), bits)

    def keep(self, owner: Any) -> Any:
        self._lasting.append(owner)
        return owner

    def clear(self, address: int, nbytes: int) -> None:
        super().clear(example(address), example(nbytes))
        self._work.append((MEMSET, address, 0, nbytes))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        super().copy(example(target), example(source), example(nbytes))
        self._work.append((MEMMOVE, target, source, nbytes))

    def run(self, function: Function, tasks: Sequence[Task], cost: int) -> None:
        examples = [packed(function, task) for task in tasks]
        threads.run(function, examples)
        if not self._trace.is_open:
            return
        self.keep(function)
        if self._cost is None:
            self._cost = cost
        elif self._cost + cost <= tuning.SLICE_COST:
            self._cost += cost
        else:
            self._work.append(_HANDLE_SIGNALS)
            self._cost = cost
        words = [_words(task, encoded) for task, encoded in zip(tasks, examples)]
        count = min(len(tasks), threads.usable())
        if count <= 1:
            self._work += [(function.address, self._table(task)) for task in words]
        else:
            header = workers.Job(
                function.address, len(tasks), workers.CLAIM_BYTES + len(examples[0]), count
            )
            job = self._table([*header, *(word for task in words for word in (0, *task))])
            self._work.append(threads.sharing(job, count, self._hosts))

    def retry_if(self, flag: int, retry: Callable[..., Any]) -> None:
        super().retry_if(example(flag), retry)
        self._flag = flag, retry

    def branch(self, eagerly: Callable[..., Any]) -> Branch | None:
        """The commands. If the steps do not fit, they hand such calls to `eagerly` instead."""
        for steps_fit in (True, False) if self._trace.is_open else (False,):
            try:
                script = Script(self._trace, FRAME_WORDS)
                script.kept += self._lasting
                builder = Builder(script)
                if steps_fit:
                    self._write(script, builder)
                else:
                    builder.hand_over(eagerly, self._arguments, [])
                builder.add_failures()
                return script.assembled()
            except UnrecordableError:
                continue
        return None

    def close(self) -> None:
        self._trace.close()

    def _write(self, script: Script, builder: Builder) -> None:
        for held, make, arguments in self._before:
            script.supply(held.pointer, make(builder, *arguments))
        for table, words in self._tables:
            script.supply(table, script.table(words))
        # Nothing may fail while the GIL is released.
        work = [tuple(map(script.settled, call)) for call in self._work]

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

    def _table(self, words: Sequence[int], address: int = 0) -> int:
        table = self._trace.symbol(None, (), address)
        self._tables.append((table, words))
        return table

    def _wrap(self, value: Any) -> Any:
        return self._reader.read(self._arguments, value)

    def _finish(self, result: Any) -> Any:
        self._result = result
        return super()._finish(result)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Held:
        return self._note(
            self._before, super()._allocate(shape, dtype), Builder.empty, shape, dtype
        )

    def _data(self, array: Held) -> int:
        return self._reader.data(array)


def _words(task: Task, encoded: bytes) -> list[int]:
    """A task's 64-bit words, with its symbols in place of their examples."""
    bits = memoryview(encoded).cast("q")
    return [field if type(field) is Symbol else word for field, word in zip(task, bits)]  # type: ignore[misc]

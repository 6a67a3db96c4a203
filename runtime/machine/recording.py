"""Steps that are noted as they are taken, so that the launcher can take them in later calls."""

from collections.abc import Sequence
from typing import Any

from jitgen.kernels.system import jobs
from jitgen.kernels.system.launcher_commands import Operation
from jitgen.runtime.machine import threads, tuning
from jitgen.runtime.machine.commands import (
    MEMMOVE,
    MEMSET,
    Branch,
    Script,
    UnrecordableError,
)
from jitgen.runtime.machine.native import Function, NativeCall
from jitgen.runtime.machine.steps import Steps, Task, View, Words, packed
from jitgen.runtime.machine.symbols import Symbol, Trace, example

HANDLE_SIGNALS: NativeCall = ()


class Recording(Steps):
    """The tables and kernel runs. A subclass knows where arrays come from, and writes the commands.

    A replay checks every guard, then allocates, and only then runs a kernel. So a call that the
    trace does not fit has changed nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._trace = Trace()
        self._hosts: threads.Hosts | None = None
        self._lasting: list[object] = []
        self._tables: list[tuple[int, Sequence[int]]] = []
        self._work: list[NativeCall] = []
        self._cost: int | None = None  # of the runs since signals were last handled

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
        examples = [packed(function, _examples(task)) for task in tasks]
        threads.run(function, examples)
        if not self._trace.is_open:
            return
        self.keep(function)
        if self._cost is None:
            self._cost = cost
        elif self._cost + cost <= tuning.SLICE_COST:
            self._cost += cost
        else:
            self._work.append(HANDLE_SIGNALS)
            self._cost = cost
        words = [_words(task, encoded) for task, encoded in zip(tasks, examples)]
        count = min(len(tasks), threads.usable())
        if count <= 1:
            self._work += [(function.address, self._table(task)) for task in words]
        else:
            header = jobs.Job(
                function.address, len(tasks), jobs.CLAIM_BYTES + len(examples[0]), count
            )
            job = self._table([*header, *(word for task in words for word in (0, *task))])
            self._work.append(threads.sharing(job, count, self._hosts))

    def branch(self) -> Branch | None:
        """The commands. If the steps cannot be written as such, they hand the call to Python."""
        for with_steps in (True, False) if self._trace.is_open else (False,):
            try:
                script = self._script(with_steps)
                script.kept += self._lasting
                return script.assembled()
            except UnrecordableError:
                continue
        return None

    def close(self) -> None:
        self._trace.close()

    def _script(self, with_steps: bool) -> Script:
        raise NotImplementedError

    def _settled_work(self, script: Script) -> list[NativeCall]:
        """Fill the tables, and give the calls in a form that cannot fail."""
        for table, words in self._tables:
            script.supply(table, script.table(words))
        return [tuple(map(script.settled, call)) for call in self._work]

    def _table(self, words: Sequence[int], address: int = 0) -> int:
        table = self._trace.symbol(None, (), address)
        self._tables.append((table, words))
        return table


def _examples(task: Task) -> Task:
    return (Words if type(task) is Words else list)(map(example, task))


def _words(task: Task, encoded: bytes) -> list[int]:
    """A task's 64-bit words, with its symbols in place of their examples."""
    bits = memoryview(encoded).cast("q")
    return [field if type(field) is Symbol else word for field, word in zip(task, bits)]  # type: ignore[misc]

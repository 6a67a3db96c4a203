"""A launch: an operator's prepared call.

A *planner* is a function of `Steps` and a call's arguments, in which a `View` stands for each
array. It checks them, asks for kernel runs, and returns the result. A launch traces its planner on
symbolic integers. Later calls that pass a trace's guards are planned and run by generated code,
whatever their sizes, and any other call adds a trace.
"""

import ctypes
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jitgen import _setup_lock
from jitgen.deferred import DeferredModule
from jitgen.kernels.system.launcher_commands import LauncherConfig
from jitgen.runtime.machine import threads
from jitgen.runtime.machine.cache import forget_plans, plan_caches
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.dispatch import chosen_target, target
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.machine.threads import hosts
from jitgen.runtime.machine.tracing import observers

if TYPE_CHECKING:
    from jitgen.kernels.system import launcher
else:
    launcher = DeferredModule("jitgen.kernels.system.launcher")

Planner = Callable[..., Any]

MOST_COMMANDS = 2**16  # of one launch, which take 4.5 MB; it then starts afresh
_MISSES_PER_TRACE = 8  # among calls whose sizes are all new
_MOST_SEEN = 256
_OUT_OF_MEMORY = MemoryError, OSError, ImportError  # a trace only saves time
_METH_VARARGS = 1


class _Tree(NamedTuple):
    replay: Callable[..., Any]  # gives None if no trace fits
    root: Any = None
    commands: int = 0


_NO_TRACES = _Tree(lambda *_: None)


class Misses:
    """The calls that no trace has fitted."""

    def __init__(self) -> None:
        self._count, self._seen = 0, set[int]()

    def worth_tracing(self, sizes: Hashable) -> bool:
        """Tracing takes ten times as long as planning, and may never serve another call."""
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._count += 1
        is_repeated = hash(sizes) in self._seen
        self._seen.add(hash(sizes))
        return is_repeated or self._count % _MISSES_PER_TRACE == 0


class Launch:
    """`run` takes the planner's arguments, after `steps`.

    Arrays, `int`s and `float`s, in tuples too, may differ from call to call. Any other argument is
    told apart by its identity, so pass only objects that last. The planner may read nothing else
    that changes, but for the ISA level and the thread count, and may not return None.
    """

    __slots__ = ("__weakref__", "_misses", "_plan", "_tree")

    def __init__(self, plan: Planner) -> None:
        self._plan, self._tree = plan, _NO_TRACES
        self._misses = Misses()
        with _setup_lock:
            plan_caches.add(self)

    def run(self, *arguments: Any) -> Any:
        if observers:
            return run_once(self._plan, *arguments)
        tree = self._tree  # held, since it may be replaced while its commands run
        result = tree.replay(arguments, chosen_target(), hosts.get(), threads._requested)
        return self._record(arguments) if result is None else result

    def replay(self, arguments: tuple[Any, ...]) -> Any:
        """The result, or None unless a trace fits. Its guards check the arguments' types too."""
        if observers:
            return None
        tree = self._tree
        return tree.replay(arguments, chosen_target(), hosts.get(), threads._requested)

    def cache_clear(self) -> None:
        self._tree = _NO_TRACES

    def _record(self, arguments: tuple[Any, ...]) -> Any:
        recording = None
        call = arguments, chosen_target(), hosts.get(), threads._requested
        if target().is_native and self._misses.worth_tracing(_sizes(arguments)):
            with suppress(*_OUT_OF_MEMORY), _setup_lock:
                from jitgen.runtime.machine.python_recording import PythonRecording

                recording = PythonRecording(call, partial(run_once, self._plan))
        if recording is None:
            return run_once(self._plan, *arguments)
        try:
            result = recording.take(self._plan, arguments)
            # A replay would never try again to start the missing workers.
            if call[-1] == threads._requested and not threads.is_short_handed():
                with suppress(*_OUT_OF_MEMORY):
                    self._add(recording.branch())
        finally:
            recording.close()
        return result

    def _add(self, branch: Any) -> None:
        if branch is None:
            return
        with _setup_lock:
            replay, root, commands = self._tree
            if not (root and commands < MOST_COMMANDS and root.graft(branch)):
                replay, root, commands = _builtin(branch.commands), branch, 0
            self._tree = _Tree(replay, root, commands + len(branch.commands))


def run_once(plan: Planner, *arguments: Any) -> Any:
    """Plan and run a call in Python, for one that is not worth a launch."""
    return Steps().take(plan, arguments)


def _sizes(value: Any) -> Hashable:
    return tuple(map(_sizes, value)) if type(value) is tuple else getattr(value, "shape", None)


def _builtin(commands: object) -> Callable[..., Any]:
    """The launcher as a built-in function, which starts at this array's first command.

    A call through cffi would cost as much again, and would give up the GIL, which allocating needs.
    """
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(_method_definition(), commands, None)  # type: ignore[no-any-return]


@cache
def _method_definition() -> int:
    from jitgen.runtime.machine.objects import HEADER
    from jitgen.runtime.machine.python_recording import FRAME_WORDS

    function = system_function(launcher.generate, LauncherConfig(FRAME_WORDS, HEADER))
    name = ctypes.create_string_buffer(b"launch")
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(name), function.address, _METH_VARARGS, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((function, name, definition)))  # never freed
    return ctypes.addressof(definition)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_plans)  # traces name the parent's workers

"""The traces of a launch that generated code enters."""

import contextvars
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from jitgen.kernels.system import launcher
from jitgen.runtime.machine import dispatch, tracing
from jitgen.runtime.machine.arrays import address
from jitgen.runtime.machine.commands import Branch
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.launch import MOST_COMMANDS
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.recording import Recording
from jitgen.runtime.ops.ort.session_steps import LAUNCHER


def allowed() -> bool:
    """Generated code sees neither `use_isa` nor `trace`, so calls under those go through Python."""
    return dispatch.target() == _usual_target() and not tracing.observers


@cache
def launcher_function() -> Function:
    """`status launch(traces.address, input)`"""
    return system_function(launcher.generate, LAUNCHER)


@cache
def _usual_target() -> dispatch.Target:
    return contextvars.Context().run(dispatch.target)


class Traces:
    def __init__(self, first: Branch) -> None:
        """`first` hands every call to Python."""
        self.count = 0
        self._lock, self._commands = threading.Lock(), 0
        self._roots = [first]  # none is ever dropped, as nothing shows whether a run is still in it
        self._holder = np.array([address(first.commands)], np.int64)
        self.address = address(self._holder)

    @property
    def may_grow(self) -> bool:
        return self._commands < MOST_COMMANDS and allowed()

    def record(self, recording: Recording, plan: Callable[[], None]) -> None:
        """Run the plan, which takes its steps on the recording."""
        try:
            with recording:
                plan()
            branch = recording.branch()
        finally:
            recording.close()
        if not branch:
            return
        with self._lock:
            self.count += 1
            self._commands += len(branch.commands)
            if len(self._roots) == 1 or not self._roots[-1].graft(branch):
                self._roots.append(branch)
                self._holder[0] = address(branch.commands)

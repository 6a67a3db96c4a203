"""A node's launch. ONNX Runtime calls the launcher itself, so a traced run never enters Python.

Entering Python with cold caches costs several times as much as a frame of a small LSTM.
"""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from jitgen.runtime.machine import dispatch, tracing
from jitgen.runtime.machine.arrays import address
from jitgen.runtime.machine.commands import Branch
from jitgen.runtime.machine.launch import MOST_COMMANDS, Misses
from jitgen.runtime.machine.steps import Steps, View, view_of
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.c_api import OrtApi
from jitgen.runtime.ops.ort.node_recording import Entry, NodeRecording, first_commands
from jitgen.runtime.ops.ort.tensors import NodePorts, NodeTensors

NewOutput = Callable[[int, Shape], View | None]  # by position; None if the node leaves it out


_pauses = np.zeros(1, np.int64)
_pauses_lock = threading.Lock()


def allowed() -> bool:
    """Generated code sees neither `use_isa` nor `trace`, so calls under those go through Python."""
    return dispatch.target() == _usual_target() and not tracing.observers


@contextmanager
def paused() -> Iterator[None]:
    with _pauses_lock:
        _pauses[0] += 1
    try:
        yield
    finally:
        with _pauses_lock:
            _pauses[0] -= 1


@cache
def _usual_target() -> dispatch.Target:
    return contextvars.Context().run(dispatch.target)


class NodeLaunch:
    def __init__(self, api: OrtApi, ports: NodePorts, handler: int, key: int) -> None:
        self._entry = Entry(api, ports, handler, key, address(_pauses))
        self._misses, self._lock, self._commands = Misses(), threading.Lock(), 0
        # None is ever dropped, as nothing shows whether a run is still in it.
        self._roots: list[Branch] = [first_commands(self._entry)]
        self._holder = np.array([address(self._roots[0].commands)], np.int64)
        self.address = address(self._holder)

    def run(
        self, tensors: NodeTensors, plan: Callable[..., None], positions: Sequence[int]
    ) -> None:
        arrays = [tensors.input(position) for position in positions]
        sizes = tuple([None if array is None else array.shape for array in arrays])
        may_trace = tensors.missed and allowed() and self._commands < MOST_COMMANDS
        if may_trace and self._misses.worth_tracing(sizes):
            recording = NodeRecording(self._entry, tensors)
            try:
                with recording:
                    views = [recording.input(*each) for each in zip(positions, arrays)]
                    plan(recording, recording.output, *views)
                branch = recording.branch()
            finally:
                recording.close()
            if branch:
                self._add(branch)
            return

        def output(position: int, shape: Shape) -> View | None:
            return None if (array := tensors.output(position, shape)) is None else view_of(array)

        with Steps() as steps:
            plan(steps, output, *[a if a is None else view_of(a) for a in arrays])

    def _add(self, branch: Branch) -> None:
        with self._lock:
            self._commands += len(branch.commands)
            if len(self._roots) == 1 or not self._roots[-1].graft(branch):
                self._roots.append(branch)
                self._holder[0] = address(branch.commands)

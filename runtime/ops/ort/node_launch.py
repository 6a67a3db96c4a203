"""A node's launch. ONNX Runtime calls the launcher itself, so a traced run never enters Python.

Entering Python with cold caches costs several times as much as a frame of a small LSTM.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jitgen.runtime.machine.arrays import address
from jitgen.runtime.machine.launch import Misses
from jitgen.runtime.machine.steps import View, view_of
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.c_api import OrtApi
from jitgen.runtime.ops.ort.node_recording import Entry, NodeRecording, first_commands
from jitgen.runtime.ops.ort.session_steps import SessionSteps
from jitgen.runtime.ops.ort.tensors import NodeTensors
from jitgen.runtime.ops.ort.traces import Traces

NewOutput = Callable[[int, Shape], View | None]  # by position; None if the node leaves it out

_EAGER_TRACES = 2

_pauses = np.zeros(1, np.int64)
_pauses_lock = threading.Lock()


@contextmanager
def paused() -> Iterator[None]:
    with _pauses_lock:
        _pauses[0] += 1
    try:
        yield
    finally:
        with _pauses_lock:
            _pauses[0] -= 1


class NodeLaunch:
    def __init__(self, api: OrtApi, key: int) -> None:
        self._entry = Entry(api, key, address(_pauses))
        self._misses, self._traces, self._has_run = (
            Misses(),
            Traces(first_commands(self._entry)),
            False,
        )
        self.address = self._traces.address

    def run(
        self, tensors: NodeTensors, plan: Callable[..., None], positions: Sequence[int]
    ) -> None:
        arrays = [tensors.input(position) for position in positions]
        sizes = tuple([None if array is None else array.shape for array in arrays])
        if tensors.missed and self._traces.may_grow and self._is_worth_tracing(sizes):
            recording = NodeRecording(self._entry, tensors)
            views = [recording.input(*each) for each in zip(positions, arrays)]
            self._traces.record(recording, lambda: plan(recording, recording.output, *views))
            return

        def output(position: int, shape: Shape) -> View | None:
            return None if (array := tensors.output(position, shape)) is None else view_of(array)

        with SessionSteps().inside(self._entry.api, tensors.context) as steps:
            plan(steps, output, *[a if a is None else view_of(a) for a in arrays])

    def _is_worth_tracing(self, sizes: Hashable) -> bool:
        """A session that runs twice will run often, and its first traces serve most lengths."""
        has_run, self._has_run = self._has_run, True
        is_early = has_run and self._traces.count < _EAGER_TRACES
        return self._misses.worth_tracing(sizes) or is_early

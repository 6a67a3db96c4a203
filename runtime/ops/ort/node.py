"""A node that ONNX Runtime hands to jitgen, and the recordings of its repeated calls."""

import secrets
import threading
import weakref
from collections.abc import Callable

import numpy as np

from jitgen.kernels.system.replay import NodeState
from jitgen.runtime.machine import threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.pool import MAX_THREADS
from jitgen.runtime.ops.ort import replay
from jitgen.runtime.ops.ort.c_api import OrtApi
from jitgen.runtime.ops.ort.tensors import NodePorts, NodeTensors

_MOST_RECORDINGS, _MOST_SEEN = 32, 1024

nodes_by_key: weakref.WeakValueDictionary[int, "CustomNode"] = weakref.WeakValueDictionary()


class CustomNode:
    """Runs the graph node whose attribute holds `key`. It must outlive the session's last run."""

    def __init__(
        self, operator: Callable[[NodeTensors], None], ports: NodePorts, thread_count: int
    ) -> None:
        self.key = secrets.randbits(63)
        self._operator, self._ports, self._threads = operator, ports, min(thread_count, MAX_THREADS)
        self._resident_weights = ports.packed
        self._idle: list[NodeTensors] = []
        self._state: Array = np.zeros(len(NodeState._fields), np.int64)
        self._recordings: list[replay.Recording] = []
        self._recording_lock = threading.Lock()
        self._seen: set[tuple[replay.Shape, ...]] = set()
        nodes_by_key[self.key] = self

    def attach(self, functions: dict[str, int]) -> int:
        """The address of the `NodeState` that the generated entry works from."""
        self._state[:] = NodeState(self._state[0], self.key, address(replay.pauses), **functions)
        return address(self._state)

    def compute(self, api: OrtApi, context: int) -> None:
        try:
            tensors = self._idle.pop()
        except IndexError:  # the first call, or another thread is in one
            tensors = NodeTensors(api, self._ports, self._threads)
        tensors.context, tensors.repeatable = context, None
        token = threads.hosts.set(tensors.hosts)
        try:
            self._operator(tensors)
        finally:
            threads.hosts.reset(token)
        self._record(tensors)
        for position in self._resident_weights:
            tensors.page_out(position)
        self._resident_weights = ()
        self._idle.append(tensors)

    def _record(self, tensors: NodeTensors) -> None:
        """Shapes that come twice will probably come again."""
        if not tensors.repeatable or len(self._recordings) >= _MOST_RECORDINGS:
            return
        shortcut, sources = tensors.repeatable
        shapes = {i: tensors.input_shapes[i] for i in sources if i in tensors.input_shapes}
        if (key := tuple(shapes.values())) not in self._seen:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        elif replay.allowed():
            with self._recording_lock:
                first, outputs = int(self._state[0]), tensors.output_shapes
                recording = replay.Recording(shortcut, sources, shapes, outputs, first)
                self._recordings.append(recording)
                self._state[0] = recording.address

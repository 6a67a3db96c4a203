"""A node that ONNX Runtime hands to jitgen."""

import secrets
from collections.abc import Callable

from jitgen.runtime.machine import threads
from jitgen.runtime.machine.pool import MAX_THREADS
from jitgen.runtime.ops.ort.c_api import OrtApi
from jitgen.runtime.ops.ort.node_launch import NodeLaunch
from jitgen.runtime.ops.ort.tensors import NodePorts, NodeTensors, handlers_by_key, running


class CustomNode:
    """Runs the graph node whose attribute holds `key`. It must outlive the session's last run."""

    def __init__(
        self, operator: Callable[[NodeTensors], None], ports: NodePorts, thread_count: int
    ) -> None:
        self.key = secrets.randbits(63)
        self._operator, self._ports, self._threads = operator, ports, min(thread_count, MAX_THREADS)
        self._idle: list[NodeTensors] = []
        self._launch: NodeLaunch | None = None
        handlers_by_key[self.key] = self

    def attach(self, api: OrtApi) -> int:
        """What the launcher works from. It calls the handler for the runs that need `compute`."""
        self._launch = self._launch or NodeLaunch(api, self.key)
        return self._launch.address

    def compute(self, api: OrtApi, context: int, missed: bool) -> int:
        try:
            tensors = self._idle.pop()
        except IndexError:  # the first call, or another thread is in one
            assert self._launch
            tensors = NodeTensors(api, self._ports, self._threads, self._launch.run)
        tensors.context, tensors.missed = context, missed
        running.set(tensors)
        token = threads.hosts.set(tensors.hosts)
        try:
            self._operator(tensors)
        finally:
            threads.hosts.reset(token)
        for position in tuple(self._ports.packed):
            tensors.page_out(position)
        self._idle.append(tensors)
        return 0

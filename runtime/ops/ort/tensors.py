"""A running node's inputs and outputs, as arrays over ONNX Runtime's own memory."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from numpy import ndarray

from jitgen.runtime.machine import threads
from jitgen.runtime.machine.native import NativeCall
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort import memory
from jitgen.runtime.ops.ort.c_api import DTYPES, OrtApi, ffi

_MOST_AXES = 64  # NumPy's limit
_ORIGIN = 1  # NumPy takes a buffer at address 0 for no buffer
_MEMORY = memoryview(ffi.buffer(ffi.cast("char *", _ORIGIN), 2**62))


# This thread's call, for a packer that reads a node's weights only when it needs them.
running: ContextVar["NodeTensors"] = ContextVar("running")


# By key, each node and stage that generated code may hand a call to, through its `compute`.
handlers_by_key: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class NodePorts(NamedTuple):
    inputs: Sequence[int]  # the positions that are not left out
    outputs: Mapping[int, int]  # likewise, each with its element type
    packed: set[int]  # of the inputs, those that only packing needs, until they are paged out


class NodeTensors:
    """What an operator works on. The arrays are valid only until it returns."""

    def __init__(
        self, api: OrtApi, ports: NodePorts, thread_count: int, launch: Callable[..., None]
    ) -> None:
        self.context = 0
        self.missed = False  # whether the run came here because no trace fitted it
        self._launch = launch
        self._threads = thread_count
        self._api, self._packed = api, ports.packed
        self._inputs, self._outputs = set(ports.inputs), ports.outputs
        self._word, self._shape = ffi.new("size_t *"), ffi.new("int64_t[]", _MOST_AXES)

    @property
    def hosts(self) -> threads.Hosts:
        return session_threads(self._api, self._threads, self.context)

    def launch(self, plan: Callable[..., None], positions: Sequence[int]) -> None:
        """Run `plan(steps, output, *inputs)` on views of the inputs at these positions.

        Later runs repeat its steps without calling the operator, which must do nothing else.
        """
        self._launch(self, plan, positions)

    def input(self, position: int) -> Any:
        """None if the node leaves it out."""
        if position not in self._inputs:
            return None
        api, word = self._api, self._word
        api.check(api.KernelContext_GetInput(self.context, position, word))
        value = word[0]
        api.check(api.GetTensorTypeAndShape(value, word))
        info = word[0]
        api.GetDimensionsCount(info, word)
        rank, word[0] = word[0], 0
        api.GetDimensions(info, self._shape, _MOST_AXES)
        api.GetTensorElementType(info, word)
        api.ReleaseTensorTypeAndShapeInfo(info)
        if word[0] not in DTYPES or rank > _MOST_AXES:
            raise TypeError(
                f"input {position} must hold real numbers on at most {_MOST_AXES} axes; "
                f"got element type {word[0]} on {rank}"
            )
        shape = tuple(ffi.unpack(self._shape, rank))
        return self._array(value, shape, DTYPES[word[0]])

    def output(self, position: int, shape: Shape) -> Any:
        """None if the node leaves it out."""
        if position not in self._outputs:
            return None
        api, word = self._api, self._word
        api.check(api.KernelContext_GetOutput(self.context, position, shape, len(shape), word))
        return self._array(word[0], shape, DTYPES[self._outputs[position]])

    def page_out(self, position: int) -> None:
        """Advise the system to take back a packed input's memory. Its values can still be read."""
        if position in self._packed:
            self._packed.discard(position)
            memory.page_out(self.input(position))

    def _array(self, value: int, shape: Shape, dtype: Any) -> Any:
        self._api.check(self._api.GetTensorMutableData(value, self._word))
        if data := self._word[0]:
            return ndarray(shape, dtype, _MEMORY, data - _ORIGIN)
        return ndarray(shape, dtype)  # an empty tensor has no memory


def session_threads(api: OrtApi, count: int, context: int) -> threads.Hosts:
    return threads.Hosts(count, _on_session_threads(api), context)


@cache
def _on_session_threads(api: OrtApi) -> Callable[[int, int, int], NativeCall]:
    """So that two pools never spin against each other."""
    parallel_for, join = api.address("KernelContext_ParallelFor"), threads.join_kernel().address
    return lambda context, job, count: (parallel_for, context, join, count, 0, job)

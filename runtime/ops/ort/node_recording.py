"""The recording of a node's run, whose tensors come from ONNX Runtime's C interface."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgen.kernels.system.launcher import LauncherConfig, Operation
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.commands import Branch, Place, Script
from jitgen.runtime.machine.recording import Recording
from jitgen.runtime.machine.steps import Held, View, c_strides
from jitgen.runtime.machine.symbols import Trace, example
from jitgen.runtime.machine.tuning import CACHE_LINE
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort import callbacks
from jitgen.runtime.ops.ort.c_api import DTYPES, OrtApi
from jitgen.runtime.ops.ort.tensors import NodePorts, NodeTensors

LAUNCHER = LauncherConfig(frame_words=2**14, commands_offset=0)

_MOST_AXES = 8
_C_INT = 2**32 - 1
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """What all of a node's commands share."""

    api: OrtApi
    ports: NodePorts
    handler: int  # `status handler(key, context, missed)` runs the node in Python
    key: int
    pauses: int  # the address of a count; nothing is replayed unless that is 0


class _Tensor(NamedTuple):
    position: int
    view: View


def first_commands(entry: Entry) -> Branch:
    """For a node that has no trace yet."""
    script = Script(trace := Trace(), LAUNCHER.frame_words)
    script.place(script.on_failure)
    _hand_over(script, entry, trace.input.symbol(), missed=True)
    return script.assembled()


class NodeRecording(Recording):
    def __init__(self, entry: Entry, tensors: NodeTensors) -> None:
        super().__init__()
        self._entry, self._tensors = entry, tensors
        self._trace.input.example = tensors.context
        self._context = self._trace.input.symbol()
        self._hosts = tensors.hosts._replace(context=self._context)
        self._inputs: list[_Tensor] = []
        self._outputs: list[_Tensor] = []
        self._scratches: list[tuple[int, int]] = []  # each address, and its offset in one block
        self._scratch_bytes = 0

    def input(self, position: int, array: Array | None) -> View | None:
        if array is None:
            return None
        if array.ndim > _MOST_AXES:
            self.close()
        shape = tuple([self._trace.symbol(None, (), n, (0, math.inf)) for n in array.shape])
        self._inputs.append(_Tensor(position, view := self._view(array, shape)))
        return view

    def output(self, position: int, shape: Shape) -> View | None:
        if (array := self._tensors.output(position, tuple(map(example, shape)))) is None:
            return None
        self._outputs.append(_Tensor(position, view := self._view(array, shape)))
        return view

    def scratch(self, nbytes: int) -> int:
        start = self._trace.symbol(None, (), super().scratch(example(nbytes)))
        self._scratches.append((start, self._scratch_bytes))
        self._scratch_bytes += (nbytes + CACHE_LINE - 1) & -CACHE_LINE
        return start

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> View:
        start = self.scratch(math.prod(shape) * dtype.itemsize)
        return View(start, shape, c_strides(shape, dtype.itemsize), dtype)

    aligned_empty = empty

    def before(self, function: Callable[..., Any], *arguments: Any) -> Held:
        self.close()  # only Python can take this step
        return super().before(function, *arguments)

    def after(self, function: Callable[..., Any], *arguments: Any) -> Held:
        self.close()
        return super().after(function, *arguments)

    def _view(self, array: Array, shape: Shape) -> View:
        data = self._trace.symbol(None, (), address(array))
        return View(data, shape, c_strides(shape, array.itemsize), array.dtype, Held(array))

    def _script(self, with_steps: bool) -> Script:
        script = Script(self._trace, LAUNCHER.frame_words, self._find_inputs)
        if with_steps:
            self._write(script)
        else:
            _hand_over(script, self._entry, self._context, missed=False)
        script.place(script.on_failure)
        _hand_over(script, self._entry, self._context, missed=True)
        return script

    def _find_inputs(self, script: Script) -> None:
        api = self._entry.api
        script.add(Operation.EQUAL, script.result(Operation.LOAD, self._entry.pauses, -1), 0)
        for position, view in self._inputs:
            value = self._ask(script, "KernelContext_GetInput", self._context, position)
            script.add(Operation.UNEQUAL, value, 0)
            script.supply(view.address, self._ask(script, "GetTensorMutableData", value))
            info = self._ask(script, "GetTensorTypeAndShape", value)
            (at, (element, rank)), (lengths_at, lengths) = map(script.answers, (2, _MOST_AXES))
            script.call(api.address("GetTensorElementType"), info, at)
            script.call(api.address("GetDimensionsCount"), info, at + 8)
            script.call(api.address("GetDimensions"), info, lengths_at, _MOST_AXES)
            script.call(api.address("ReleaseTensorTypeAndShapeInfo"), info)
            script.add(Operation.EQUAL, rank, view.ndim)
            element = script.result(Operation.AND, element, _C_INT)
            script.add(Operation.EQUAL, element, _ELEMENTS[view.dtype])
            for symbol, length in zip(view.shape, lengths):
                script.supply(symbol, length)

    def _write(self, script: Script) -> None:
        failures: list[tuple[Place, int]] = []
        for position, view in self._outputs:
            at, (value,) = script.answers(1)
            wanted = position, script.table(view.shape), view.ndim, at
            get_output = self._entry.api.address("KernelContext_GetOutput")
            failures.append((Place(), script.call(get_output, self._context, *wanted)))
            script.add(Operation.EQUAL, failures[-1][1], 0, link=failures[-1][0])
            script.supply(view.address, self._ask(script, "GetTensorMutableData", value))

        libc, block = ctypes.CDLL(None), 0
        if self._scratches:
            block = script.call(callbacks.symbol(libc, "malloc"), self._scratch_bytes + CACHE_LINE)
            script.add(Operation.UNEQUAL, block, 0)
            start = script.result(Operation.AND, block + CACHE_LINE - 1, -CACHE_LINE)
            for symbol, offset in self._scratches:
                script.supply(symbol, script.result(Operation.ADD, start, offset))
        for call in filter(None, self._settled_work(script)):  # ONNX Runtime handles no signals
            script.call(*call)
        script.call(callbacks.symbol(libc, "free"), block)
        script.add(Operation.RETURN, 0)
        for place, status in failures:
            script.place(place)
            script.add(Operation.RETURN, status)

    def _ask(self, script: Script, function: str, *arguments: int) -> int:
        """Call a function that answers through its last argument. Python handles a failure."""
        at, (answer,) = script.answers(1)
        script.add(
            Operation.EQUAL, script.call(self._entry.api.address(function), *arguments, at), 0
        )
        return answer


def _hand_over(script: Script, entry: Entry, context: int, *, missed: bool) -> None:
    script.add(Operation.RETURN, script.call(entry.handler, entry.key, context, missed))

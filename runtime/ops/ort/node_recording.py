"""The recording of a node's run, whose tensors come from ONNX Runtime's C interface."""

import math
from typing import NamedTuple

from jitgen.kernels.system.launcher_commands import Operation
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.commands import Branch, Place, Script
from jitgen.runtime.machine.steps import Held, View, c_strides
from jitgen.runtime.machine.symbols import Trace, example
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.c_api import DTYPES, OrtApi
from jitgen.runtime.ops.ort.session_steps import LAUNCHER, SessionRecording
from jitgen.runtime.ops.ort.tensors import NodeTensors

_MOST_AXES = 8
_C_INT = 2**32 - 1
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """What all of a node's commands share."""

    api: OrtApi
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


class NodeRecording(SessionRecording):
    def __init__(self, entry: Entry, tensors: NodeTensors) -> None:
        super().__init__()
        self._entry, self._tensors = entry, tensors
        self._trace.input.example = tensors.context
        self.inside(entry.api, self._trace.input.symbol())
        self._inputs: list[_Tensor] = []
        self._outputs: list[_Tensor] = []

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

    def _view(self, array: Array, shape: Shape) -> View:
        data = self._trace.symbol(None, (), address(array))
        return View(data, shape, c_strides(shape, array.itemsize), array.dtype, Held(array))

    def _script(self, with_steps: bool) -> Script:
        script = Script(self._trace, LAUNCHER.frame_words, self._find_inputs)
        if with_steps:
            self._write(script)
        else:
            _hand_over(script, self._entry, self.context, missed=False)
        script.place(script.on_failure)
        _hand_over(script, self._entry, self.context, missed=True)
        return script

    def _find_inputs(self, script: Script) -> None:
        api = self._entry.api
        script.add(Operation.EQUAL, script.result(Operation.LOAD, self._entry.pauses, -1), 0)
        for position, view in self._inputs:
            value = self._ask(script, "KernelContext_GetInput", self.context, position)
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
            failures.append((Place(), script.call(get_output, self.context, *wanted)))
            script.add(Operation.EQUAL, failures[-1][1], 0, link=failures[-1][0])
            script.supply(view.address, self._ask(script, "GetTensorMutableData", value))

        self._write_work(script)
        for place, status in failures:
            script.place(place)
            script.add(Operation.RETURN, status)


def _hand_over(script: Script, entry: Entry, context: int, *, missed: bool) -> None:
    script.add(Operation.RETURN, script.call(entry.api.handler, entry.key, context, missed))

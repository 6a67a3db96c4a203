"""The launch of one stage of a region, which the region's own launch calls as a subroutine.

Guards on a length would multiply over a whole network's kernels. Kept apart, each stage needs only
a few traces, and a new length that misses one costs the planning of that stage alone.

The launcher's input is a table: the handler, the run's context, and then each view's address,
shape and strides.
"""

import ctypes
import math
import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.kernels.system.launcher_commands import Operation
from jitgen.runtime.machine import threads
from jitgen.runtime.machine.arrays import address
from jitgen.runtime.machine.commands import Script
from jitgen.runtime.machine.native import call_native
from jitgen.runtime.machine.steps import View
from jitgen.runtime.machine.symbols import UNBOUNDED, Trace, example
from jitgen.runtime.ops.ort import callbacks, traces
from jitgen.runtime.ops.ort.c_api import OrtApi
from jitgen.runtime.ops.ort.session_steps import (
    AGAIN_IN_PYTHON,
    LAUNCHER,
    SessionRecording,
    SessionSteps,
)
from jitgen.runtime.ops.ort.tensors import handlers_by_key, session_threads
from jitgen.runtime.ops.region.stages import StagePlanner

_HEADER_WORDS = 2

Signature = tuple[tuple[int, np.dtype[Any]], ...]  # each view's rank and dtype

_shared: weakref.WeakValueDictionary[Hashable, "StageLaunch"] = weakref.WeakValueDictionary()


class StageLaunches:
    """Keeps those of one region alive. Equal stages share one, in any region or session."""

    def __init__(self) -> None:
        self._own: dict[Hashable, StageLaunch] = {}

    def run(self, steps: SessionSteps, planner: StagePlanner, views: Sequence[View]) -> None:
        key = planner, tuple([(view.ndim, view.dtype) for view in views]), threads.chosen()
        if (launch := self._own.get(key)) is None:
            launch = _shared.get(key) or _shared.setdefault(key, StageLaunch(*key))
            launch = self._own.setdefault(key, launch)
        words = [steps.context]
        for view in views:
            words += view.address, *view.shape, *view.strides
        launch.run(steps.api, [*map(example, words)])
        steps.call(traces.launcher_function().address, launch.address, [steps.api.handler, *words])


class StageLaunch:
    def __init__(self, planner: StagePlanner, signature: Signature, thread_count: int) -> None:
        self._planner, self._signature, self._threads = planner, signature, thread_count
        self._words = _HEADER_WORDS + sum(1 + 2 * rank for rank, _ in signature)
        self._key, self._has_run = secrets.randbits(63), False
        script = Script(trace := Trace(), LAUNCHER.frame_words)
        _hand_over(script, self._key, trace.input.symbol())
        self._traces = traces.Traces(script.assembled())
        self.address = self._traces.address
        handlers_by_key[self._key] = self

    def run(self, api: OrtApi, words: Sequence[int]) -> None:
        """From Python, which then plans the call itself if no trace fits."""
        table = np.array([callbacks.returning(AGAIN_IN_PYTHON), *words], np.int64)
        call = traces.launcher_function().address, self.address, address(table)
        if not traces.allowed() or call_native(call):
            self._plan(api, table.tolist(), address(table))

    def compute(self, api: OrtApi, table: int, missed: bool) -> int:
        """From a region's replay. A refusal is met again in Python, where there is a fallback."""
        words = (ctypes.c_int64 * self._words).from_address(table)[:]
        token = threads.hosts.set(session_threads(api, self._threads, words[1]))
        try:
            self._plan(api, words, table)
        except (ValueError, PermissionError):
            return AGAIN_IN_PYTHON
        finally:
            threads.hosts.reset(token)
        return 0

    def _plan(self, api: OrtApi, words: list[int], table: int) -> None:
        if self._has_run and self._traces.may_grow:
            recording = _StageRecording(api, self._key, words, table)
            views = self._views(recording.argument)
            self._traces.record(recording, lambda: self._planner(recording, *views))
            return
        self._has_run = True
        with SessionSteps().inside(api, words[1]) as steps:
            self._planner(steps, *self._views(lambda index, _: words[index]))

    def _views(self, word: Callable[[int, bool], int]) -> list[View]:
        """`word` takes a place in the table, and whether a length is there."""
        places, views = iter(range(_HEADER_WORDS, self._words)), []
        for rank, dtype in self._signature:
            start = word(next(places), False)
            shape = tuple([word(index, True) for index in islice(places, rank)])
            strides = tuple([word(index, False) for index in islice(places, rank)])
            views.append(View(start, shape, strides, dtype))
        return views


class _StageRecording(SessionRecording):
    def __init__(self, api: OrtApi, key: int, words: Sequence[int], table: int) -> None:
        super().__init__()
        self._key, self._words, self._trace.input.example = key, words, table
        self._input = self._trace.input.symbol()
        self.inside(api, self.argument(1, False))

    def argument(self, index: int, is_length: bool) -> int:
        bounds = (1, math.inf) if is_length else UNBOUNDED  # no stage is empty
        return self._trace.load(self._input + index * FIELD_BYTES, self._words[index], bounds)

    def _script(self, with_steps: bool) -> Script:
        script = Script(self._trace, LAUNCHER.frame_words)
        if with_steps:
            self._write_work(script)
        _hand_over(script, self._key, self._input)
        return script


def _hand_over(script: Script, key: int, table: int) -> None:
    script.place(script.on_failure)
    handler = script.result(Operation.LOAD, table, -1)
    script.add(Operation.RETURN, script.call(handler, key, table, True))

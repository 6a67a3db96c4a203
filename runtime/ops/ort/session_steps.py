"""Steps inside a session's run. Their scratch is the session's, whose arena reuses it."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.isa import CACHE_LINE
from jitgen.kernels.system.launcher_commands import LauncherConfig, Operation
from jitgen.runtime.machine import threads
from jitgen.runtime.machine.commands import Place, Script
from jitgen.runtime.machine.recording import Recording
from jitgen.runtime.machine.steps import Held, Steps, View, c_strides
from jitgen.runtime.machine.symbols import example
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.c_api import OrtApi

LAUNCHER = LauncherConfig(frame_words=2**14, commands_offset=0)
AGAIN_IN_PYTHON = 1  # a status that is no address


class SessionSteps(Steps):
    api: OrtApi
    context: int

    def __init__(self) -> None:
        super().__init__()
        self._allocator, self._blocks = 0, list[int]()

    def inside(self, api: OrtApi, context: int) -> Self:
        self.api, self.context = api, context
        return self

    def __exit__(self, *details: object) -> None:
        while self._blocks:
            self.api.AllocatorFree(self._allocator, self._blocks.pop())
        if self._allocator:
            self.api.ReleaseAllocator(self._allocator)

    def scratch(self, nbytes: int) -> int:
        api, context = self.api, example(self.context)
        if not self._allocator:
            self._allocator = api.ask("KernelContext_GetAllocator", context, api.cpu_memory)
        self._blocks.append(api.ask("AllocatorAlloc", self._allocator, nbytes + CACHE_LINE))
        return (self._blocks[-1] + CACHE_LINE - 1) & -CACHE_LINE

    def call(self, function: int, first: int, words: list[int]) -> None:
        """Note that a replay is to call `status function(first, table of words)` at this point."""


class SessionRecording(Recording, SessionSteps):
    """A subclass finds the context and the arrays."""

    def __init__(self) -> None:
        super().__init__()
        self._scratches: list[tuple[int, int]] = []  # each address and size
        self._calls: list[tuple[int, int, list[int]]] = []

    def inside(self, api: OrtApi, context: int) -> Self:
        hosts = threads.hosts.get()
        self._hosts = hosts and hosts._replace(context=context)
        return super().inside(api, context)

    def scratch(self, nbytes: int) -> int:
        start = self._trace.symbol(None, (), super().scratch(example(nbytes)))
        self._scratches.append((start, nbytes))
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

    def call(self, function: int, first: int, words: list[int]) -> None:
        """A replay makes these calls before it runs any kernel of its own."""
        self._calls.append((function, first, words))

    def _write_work(self, script: Script) -> None:
        """Take the scratch, do the work, give the scratch back, and return the status."""
        address, hand_over, done = self.api.address, script.on_failure, Place()
        if self._scratches:
            memory = self.api.cpu_memory
            allocator = self._ask(script, "KernelContext_GetAllocator", self.context, memory)
        at, blocks = script.answers(len(self._scratches))
        for block in blocks:
            script.assign(block, 0)
        status, script.on_failure = script.result(Operation.ADD, AGAIN_IN_PYTHON, 0), done
        for index, (symbol, nbytes) in enumerate(self._scratches):
            wanted = allocator, nbytes + CACHE_LINE, at + index * FIELD_BYTES
            script.add(Operation.EQUAL, script.call(address("AllocatorAlloc"), *wanted), 0)
            start = script.result(Operation.AND, blocks[index] + CACHE_LINE - 1, -CACHE_LINE)
            script.supply(symbol, start)
        work = self._settled_work(script)
        for function, first, words in self._calls:
            script.call_with_table(function, first, words, status)
            script.add(Operation.EQUAL, status, 0)
            script.assign(status, AGAIN_IN_PYTHON)
        for call in filter(None, work):  # ONNX Runtime handles no signals
            script.call(*call)
        script.assign(status, 0)
        script.place(done)
        script.on_failure = hand_over
        for block in blocks:
            script.call(address("AllocatorFree"), allocator, block)
        if self._scratches:
            script.call(address("ReleaseAllocator"), allocator)
        script.add(Operation.UNEQUAL, status, AGAIN_IN_PYTHON)
        script.add(Operation.RETURN, status)

    def _ask(self, script: Script, function: str, *arguments: int) -> int:
        """Call a function that answers through its last argument. Python handles a failure."""
        at, (answer,) = script.answers(1)
        script.add(Operation.EQUAL, script.call(self.api.address(function), *arguments, at), 0)
        return answer

"""Recordings of short recurrent calls, which generated code repeats.

Entering Python with cold caches costs several times as much as a frame of a small LSTM.
"""

import contextvars
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES, layout, offset_of
from jitgen.kernels.rnn.forward import ForwardArguments
from jitgen.kernels.system import replay, workers
from jitgen.kernels.system.replay import Copy, Tensor
from jitgen.runtime.machine import arrays, dispatch, tracing
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.threads import join_kernel
from jitgen.runtime.ops.ort.c_api import FLOAT
from jitgen.runtime.ops.rnn.shortcut import Shortcut

Shape = tuple[int, ...]

pauses = np.zeros(1, np.int64)
_pauses_lock = threading.Lock()


def allowed() -> bool:
    """Generated code sees neither `use_isa` nor `trace`, so calls under those go through Python."""
    return dispatch.target() == _usual_target() and not tracing.observers


@contextmanager
def paused() -> Iterator[None]:
    with _pauses_lock:
        pauses[0] += 1
    try:
        yield
    finally:
        with _pauses_lock:
            pauses[0] -= 1


@cache
def _usual_target() -> dispatch.Target:
    return contextvars.Context().run(dispatch.target)


class Recording:
    """A one-layer `shortcut` on float32 tensors of these shapes, by position.

    `sources` are the positions of x, h and c among the inputs; y, h and c are the outputs in
    order. Any but x may be absent.
    """

    def __init__(
        self,
        shortcut: Shortcut,
        sources: Sequence[int],
        inputs: Mapping[int, Shape],
        outputs: Mapping[int, Shape],
        following: int,
    ) -> None:
        self._owned: list[object] = [shortcut]
        function, tasks, sizes, board = shortcut.template()
        # A cell is the address of a word that holds an address.
        tensors = [
            Tensor(0, position, FLOAT, len(shape), self._keep(np.array(shape * 2, np.int64)))
            for position, shape in (*inputs.items(), *outputs.items())
        ]
        tensor_bytes, copy_bytes = layout(Tensor).size, layout(Copy).size
        fields = ["scratch", "x", "y", "h", "c"][: len(sources) + 2]
        most_copies = 4 + len(tasks) * len(fields)  # the job, the board and two states
        table = np.zeros(len(tensors) * tensor_bytes + most_copies * copy_bytes, np.uint8)
        start = self._keep(table)
        starts = [start + index * tensor_bytes for index in range(len(tensors) + 1)]
        read, written = dict(zip(inputs, starts)), dict(zip(outputs, starts[len(inputs) :]))

        scratch = arrays.aligned_empty(sizes["scratch"], np.uint8)
        cells = {"scratch": self._cell(self._keep(scratch)), "x": read[sources[0]]}
        copies = [Copy(cells["scratch"], self._buffer(board), board)]
        for position, field in enumerate(fields[2:]):
            cells[field] = written.get(position) or self._buffer(sizes[field])
            if position:
                initial = read.get(sources[position]) or self._buffer(sizes[field])
                copies.append(Copy(cells[field], initial, sizes[field]))

        stride = workers.CLAIM_BYTES + len(tasks[0])
        header = workers.Job(function.address, len(tasks), stride, len(tasks))
        fresh = bytes(workers.CLAIM_BYTES).join([layout(workers.Job).pack(*header), *tasks])
        job = self._keep(np.zeros(len(fresh), np.uint8))
        unclaimed = self._cell(self._keep(np.frombuffer(fresh, np.uint8)))
        copies.append(Copy(self._cell(job), unclaimed, len(fresh)))
        for task in range(job + layout(workers.Job).size, job + len(fresh), stride):
            for field, cell in cells.items():
                place = task + workers.CLAIM_BYTES + offset_of(ForwardArguments, field)
                copies.append(Copy(self._cell(place), self._cell(cell), FIELD_BYTES))

        words = np.array([word for record in (*tensors, *copies) for word in record], np.int64)
        table[: words.nbytes] = words.view(np.uint8)
        bounds = start, starts[len(inputs)], starts[-1], start + words.nbytes
        whole = replay.Recording(following, 0, *bounds, join_kernel().address, job, len(tasks))
        self.address = self._keep(np.array(whole, np.int64))

    def _keep(self, array: Array) -> int:
        self._owned.append(array)
        return address(array)

    def _cell(self, target: int) -> int:
        return self._keep(np.array([target], np.int64))

    def _buffer(self, nbytes: int) -> int:
        """The cell of that many zeros."""
        zeros = arrays.aligned_empty(nbytes, np.uint8)
        zeros.fill(0)
        return self._cell(self._keep(zeros))

"""Short calls, with everything but a few addresses worked out beforehand.

A frame takes the kernel a few microseconds, so the general path's checks would double it.
"""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import F32
from jitgen.kernels.rnn.forward import ForwardArguments, ForwardConfig
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import arrays, dispatch, threads
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, address
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.machine.tracing import observers
from jitgen.runtime.ops.rnn import inputs, sweep
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.weights import Weights

_FLOAT32 = NUMPY_TYPES[F32]
_MOST_SCRATCH_BYTES = 2**20
_MOST_WIDENED = 4096  # elements; NumPy converts more of them slower than the general path checks
_MOST_SLOTS = 1024
# The fields of `ForwardArguments` up to `scratch`.
_pack_head = struct.Struct("<9q").pack
_HEAD = (0, 0, 0, 0, 0, 0, 0, 0, 0)
_HEAD_BYTES = 8 * len(_HEAD)


# The kernel, each member's remaining arguments, the offsets of h and c, and a clean board.
# A plain tuple unpacks faster than a named one.
_Layer = tuple[Function, list[bytes], int, int, bytes]


class Shortcut:
    """Runs a one-directional stack on float32 arrays of one shape and strides."""

    def __init__(
        self, weights: Weights, x: Array, plans: list[sweep.ForwardPlan], y_shape: tuple[int, ...]
    ) -> None:
        spec = weights.spec
        layout = inputs.layout_of(spec, x)
        self._weights, self._order = weights, RowOrder(layout.steps, layout.rows, None)
        self._y_shape, self._joins_states = y_shape, spec.cell.states > 2
        self._state_shapes = [layout.state_shape(spec, width) for width in spec.state_widths]
        self._x_strides = layout.time_major(x).strides[:2]
        y = np.empty(layout.shape(spec.outputs), _FLOAT32)
        self._y_strides = layout.time_major(y).strides[:2]
        self._scratch_bytes = max(plan.scratch_bytes for plan in plans)
        self._spare: list[tuple[Array, int, memoryview]] = []
        self._layers: list[_Layer] = []
        tables = weights.tables(dispatch.target(), weights.worth_packing(self._order.slots))
        for index, (plan, table) in enumerate(zip(plans, tables)):
            function, schedule, _, team = plan
            shared = ForwardArguments(
                *_HEAD,
                weights=table.address,
                row_table=self._order.entry(0),
                rows=layout.rows,
                steps=layout.steps,
                first_step=0,
                stop_step=layout.steps,
                reverse=spec.reverse,
                chunk_slots=schedule.chunk_slots,
                members=schedule.members,
                yield_function=YIELD_FUNCTION,
            )
            tails = [function.pack(*shared[:-1], m)[_HEAD_BYTES:] for m in range(schedule.members)]
            h, c = (4 * index * layout.rows * spec.state_widths[part] for part in (0, -1))
            board = bytes(team * schedule.members * BOARD_BYTES_PER_MEMBER)
            self._layers.append((function, tails, h, c, board))

    @classmethod
    def prepare(cls, weights: Weights, x: Array, as_frame: bool) -> "Shortcut | None":
        """None unless the call is one short piece of work for each layer."""
        spec = weights.spec
        y_shape = *x.shape[:-1], spec.outputs
        if as_frame:
            x = np.expand_dims(np.atleast_2d(x), int(spec.batch_first))
        layout = inputs.layout_of(spec, x)
        plain = not (spec.bidirectional or spec.cell.attention or spec.quantized_output)
        short = 0 < layout.steps * layout.rows <= _MOST_SLOTS
        if not (plain and short and inputs.dense_rows(x, F32) is x):
            return None
        shape = dispatch.target(), layout.steps, layout.rows, 1, threads.usable()
        packed = weights.worth_packing(layout.steps * layout.rows)
        config = ForwardConfig(spec.cell, activations=spec.activations, packed=packed)
        plans = [
            sweep.plan(config._replace(cell=spec.cell_of(layer)), *shape)
            for layer in range(spec.layers)
        ]
        for _, schedule, scratch_bytes, _ in plans:
            whole = schedule.groups == 1 and schedule.slice_steps >= layout.steps
            if not whole or scratch_bytes > _MOST_SCRATCH_BYTES:
                return None
        return cls(weights, x, plans, y_shape)

    def call(self, x: Array, hx: Any) -> tuple[Array, Any] | None:
        """The layer's results, or None if `hx` needs the general path."""
        shapes = self._state_shapes
        if len(shapes) == 1:
            h = _own_copy(hx, shapes[0])
            return None if h is None else (self.advance(x, address(h), 0), h)
        if self._joins_states:
            return None
        if hx is None:
            hx = None, None
        elif type(hx) is not tuple or len(hx) != 2:
            return None
        h, c = _own_copy(hx[0], shapes[0]), _own_copy(hx[1], shapes[1])
        if h is None or c is None:
            return None
        return self.advance(x, address(h), address(c)), (h, c)

    def template(self) -> tuple[Function, list[bytes], dict[str, int], int]:
        """For a native caller of one layer: the kernel, and its tasks without their addresses.

        Also the bytes of each array that it writes, and how many of `scratch` must start as zeros.
        """
        ((function, tails, _, _, board),) = self._layers
        head = _pack_head(0, *self._x_strides, 0, *self._y_strides, 0, 0, 0)
        shapes = zip("yhc", [self._y_shape, *self._state_shapes])
        sizes = {name: math.prod(shape) * _FLOAT32.itemsize for name, shape in shapes}
        sizes["scratch"] = self._scratch_bytes
        return function, [head + tail for tail in tails], sizes, len(board)

    def bound(
        self, frame: Array, states: list[Array], dtype: np.dtype[Any]
    ) -> Callable[[Array], Array]:
        """`advance` for one stream. It copies frames in and out, so that no argument changes.

        This shortcut must be the one for `frame`, which becomes the stream's own.
        """
        scratch = arrays.aligned_empty(self._scratch_bytes, np.uint8)
        sequences = [frame, *(arrays.empty(self._y_shape, _FLOAT32) for _ in self._layers)]
        runs = []
        for index, (function, tails, h_offset, c_offset, board) in enumerate(self._layers):
            head = _pack_head(
                address(sequences[index]), *(self._y_strides if index else self._x_strides),
                address(sequences[index + 1]), *self._y_strides,
                address(states[0]) + h_offset, address(states[-1]) + c_offset, address(scratch),
            )  # fmt: skip
            run = threads.repeatable(function, [head + tail for tail in tails])
            runs.append((run, board, scratch.data[: len(board)]))
        y = sequences[-1]
        result: Callable[[], Array] = y.copy if dtype == _FLOAT32 else partial(y.astype, dtype)

        def advance(x: Array, _owners: object = (self, states, sequences)) -> Array:
            frame[...] = x
            for run, clean_board, board in runs:
                if clean_board:
                    board[:] = clean_board
                run()
            return result()

        return advance

    def advance(self, x: Array, h: int, c: int) -> Array:
        """Update the states at these addresses, and return y."""
        try:
            spare = self._spare.pop()
        except IndexError:  # the first call, or another thread is in one
            buffer = arrays.aligned_empty(self._scratch_bytes, np.uint8)
            spare = buffer, address(buffer), buffer.data
        x_step, x_row = self._x_strides
        y_step, y_row = self._y_strides
        for function, tails, h_offset, c_offset, board in self._layers:
            y = arrays.empty(self._y_shape, _FLOAT32)
            head = _pack_head(
                address(x), x_step, x_row, address(y), y_step, y_row,
                h + h_offset, c + c_offset, spare[1],
            )  # fmt: skip
            if board or observers:
                spare[2][: len(board)] = board
                threads.run(function, [head + tail for tail in tails])
            else:
                function.run_unobserved(head + tails[0])
            x, x_step, x_row = y, y_step, y_row
        self._spare.append(spare)
        return x


def _own_copy(state: Any, shape: tuple[int, ...]) -> Array | None:
    if state is None:
        return np.zeros(shape, _FLOAT32)
    if type(state) is np.ndarray and state.shape == shape and state.dtype is _FLOAT32:
        return state.copy()
    return None


class Shortcuts:
    """The shortcuts of one set of weights, for the few kinds of call seen last."""

    _KEPT = 8

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._known: dict[tuple[object, ...], Shortcut | None] = {}
        self._latest: tuple[object, Shortcut | None] = None, None

    def find(self, x: Any, as_frame: bool = False) -> Shortcut | None:
        if type(x) is not np.ndarray or x.dtype is not _FLOAT32:
            return None
        key = x.shape, x.strides, as_frame, dispatch.target(), threads.chosen()
        latest, shortcut = self._latest
        if key == latest:  # comparing is quicker than hashing
            return shortcut
        try:
            shortcut = self._known[key]
        except KeyError:
            if len(self._known) >= self._KEPT:
                self._known.clear()
            shortcut = self._known[key] = Shortcut.prepare(self.weights, x, as_frame)
        self._latest = key, shortcut
        return shortcut

    def call_in_half(self, x: Any, hx: Any) -> tuple[Array, Any] | None:
        """A small call in the layer's own half type, by way of float32, which holds it exactly."""
        dtype = self.weights.spec.cell.weights
        small = dtype.size == 2 and type(x) is np.ndarray and x.size <= _MOST_WIDENED
        if not (small and x.dtype == NUMPY_TYPES[dtype]):
            return None

        def widened(value: Any) -> Any:
            is_half = type(value) is np.ndarray and value.dtype == x.dtype
            return value.astype(_FLOAT32, order="C") if is_half else value

        shortcut = self.find(wide := widened(x))
        states = tuple(map(widened, hx)) if type(hx) is tuple else widened(hx)
        if not (shortcut and (result := shortcut.call(wide, states))):
            return None
        y, h_n = result
        if type(h_n) is tuple:
            return y.astype(x.dtype), (h_n[0].astype(x.dtype), h_n[1].astype(x.dtype))
        return y.astype(x.dtype), h_n.astype(x.dtype)

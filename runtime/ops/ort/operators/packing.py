"""Packing a node's weights so that memory holds them in one form only."""

from collections.abc import Callable

from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.launch import run_once
from jitgen.runtime.ops.conv.layers import PackedParameters
from jitgen.runtime.ops.conv.planning import ConvPlanner
from jitgen.runtime.ops.conv.weights import Parameters
from jitgen.runtime.ops.ort import memory
from jitgen.runtime.ops.ort.operators.calls import Constant, Input

_WORTH_A_FILE = 2**18  # bytes


class PackedInput(PackedParameters):
    """`arrange` gives an input's weights as PyTorch has them.

    A Toom-Cook layer needs its direct weights too, but only for tiny images and for sums that are
    not finite. The form that the first run does not use goes to a file, as the original has.
    """

    def __init__(
        self, weights: Input, arrange: Callable[[Array], Array], bias: Array | None
    ) -> None:
        super().__init__(lambda: Parameters(arrange(weights.read()), bias))
        self._weights = weights

    def _pack(self, planner: ConvPlanner, transformed: bool) -> Array:
        layout, places = planner.weights, planner.weights.addresses(0)
        direct = range(places.packed, places.transformed)
        unused = direct if transformed else range(direct.stop, layout.nbytes())
        if len(unused) >= _WORTH_A_FILE and isinstance(self._weights, Constant):
            buffer = memory.movable_bytes(layout.nbytes())
            run_once(layout.pack, address(buffer), *self._read())
            memory.move_to_file(buffer[unused.start : unused.stop])
        else:
            buffer = super()._pack(planner, transformed)
        self._weights.page_out()  # one by one, so that the peak holds few originals
        return buffer

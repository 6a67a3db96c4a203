"""Float32 calls without gradients, which go straight to a stack's launch.

A frame's kernel takes a few microseconds, and so does each Python function on the way to it.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.stack import Stack
from jitgen.interop.torch.tensors import float32_array, objection
from jitgen.interop.torch.workers import torch_hosts
from jitgen.runtime.ops.hosting import hosts
from jitgen.runtime.ops.rnn.launches import Launches

_MOST_LIVE = 64
_layout = attrgetter("shape", "dtype", "is_cpu")

# These read the parameters where they are. Each is found by their addresses and layouts, so it is
# used only while they are there, and needs neither to hold them nor to be told of a change.
_live: dict[Hashable, Launches | None] = {}


class KeptWeights(Launches):
    """Weights that stay packed."""

    def __init__(self, stack: Stack, parameters: Sequence[Tensor]) -> None:
        super().__init__(passes.weights_of(stack, parameters, reused=True))


class Shapes(NamedTuple):
    """What follows from the input's shape."""

    states: list[tuple[int, ...]]
    packs: bool


def run(
    stack: Stack,
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    kept: KeptWeights | None,
    batch_first: bool | None,
) -> list[Tensor] | None:
    """For plain inference: the output and final states, or None if it needs the general path.

    With `batch_first=None` the call is a cell's: there is no axis of time, and no output.
    """
    is_cell = batch_first is None
    if (source := float32_array(x)) is None:
        return None
    shapes = shapes_of(stack, source.shape, batch_first)
    # Packed copies of live parameters would go stale.
    if shapes is None or (shapes.packs and not kept):
        return None
    hx = []
    for state, shape in zip(states, shapes.states):
        if (array := float32_array(state)) is None or array.shape != shape:
            return None
        hx.append(array[None] if is_cell else array)
    if len(states) not in (0, len(shapes.states)):
        return None
    if (launches := kept or _in_place(stack, parameters)) is None:
        return None

    source = source[None] if is_cell else source.swapaxes(0, -2) if batch_first else source
    token = hosts.set(torch_hosts(torch.get_num_threads()))
    try:
        y, h_n = launches.call.run(source, tuple(hx) if hx[1:] else hx[0] if hx else None, None)
    finally:
        hosts.reset(token)
    if not is_cell:
        finals = h_n if type(h_n) is tuple else (h_n,)
        return [*map(torch.from_numpy, (y.swapaxes(0, -2) if batch_first else y, *finals))]
    if type(h_n) is tuple:
        return [torch.from_numpy(h_n[0][0]), torch.from_numpy(h_n[1][0])]
    return [torch.from_numpy(h_n[0])]


@lru_cache(maxsize=1024)
def shapes_of(stack: Stack, shape: tuple[int, ...], batch_first: bool | None) -> Shapes | None:
    """None if the input does not fit the stack."""
    is_cell = batch_first is None
    if len(shape) + is_cell not in (2, 3) or shape[-1] != stack.input_size:
        return None
    rows = shape[:-1] if is_cell else (stack.sweeps, *(shape[:-2] if batch_first else shape[1:-1]))
    packs = passes.packs_weights(stack, torch.float32, torch.Size(shape[:-1]).numel())
    return Shapes([(*rows, width) for width in stack.state_widths()], packs)


def _in_place(stack: Stack, parameters: Sequence[Tensor]) -> Launches | None:
    try:
        key = (
            stack,
            *map(Tensor.data_ptr, parameters),
            *map(Tensor.is_contiguous, parameters),
            *map(Tensor.is_neg, parameters),
            *map(_layout, parameters),
        )
    except RuntimeError:  # a tensor that is not dense
        return None
    try:
        return _live[key]
    except KeyError:
        if len(_live) >= _MOST_LIVE:
            _live.clear()
    usable = all(
        not objection(p) and p.dtype is torch.float32 and p.is_contiguous() and not p.is_neg()
        for p in parameters
    )
    launches = _live[key] = Launches(passes.weights_of(stack, parameters)) if usable else None
    return launches

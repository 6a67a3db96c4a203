"""Short float32 calls without gradients, which cost less than the general path's checks."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.stack import Stack
from jitgen.interop.torch.tensors import as_array, objection
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import address, target
from jitgen.runtime.ops.rnn.shortcut import Shortcut
from jitgen.runtime.ops.rnn.weights import Weights

_KEPT_SHORTCUTS = 64

# A shortcut reads the parameters where they are. It is found by their addresses and layouts, so it
# is used only while they are there, and needs neither to hold them nor to be told of a change.
_Known = dict[Hashable, Shortcut | None]
_live: _Known = {}


class KeptWeights:
    """Weights that stay packed, and the shortcuts that read them."""

    def __init__(self, stack: Stack, parameters: Sequence[Tensor]) -> None:
        self.weights = passes.weights_of(stack, parameters, reused=True)
        self.shortcuts: _Known = {}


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
    # Kept weights have been checked, and are read from their own memory.
    read_in_place = parameters if kept is None else ()
    tensors = x, *states, *read_in_place
    try:
        key = (
            stack,
            batch_first,
            target(),
            torch.get_num_threads(),
            *[(t.shape, t.dtype, t.is_cpu, t.is_contiguous(), t.is_neg()) for t in tensors],
            *map(Tensor.data_ptr, read_in_place),
        )
    except RuntimeError:  # a tensor that is not dense
        return None
    weights, known = (None, _live) if kept is None else (kept.weights, kept.shortcuts)
    try:
        shortcut = known[key]
    except KeyError:
        if len(known) >= _KEPT_SHORTCUTS:
            known.clear()
        shortcut = known[key] = _prepare(stack, x, states, parameters, weights, batch_first)
    if shortcut is None:
        return None
    return _advance(shortcut, stack, x, states, batch_first)


def _state_shapes(stack: Stack, x: Tensor, batch_first: bool | None) -> list[tuple[int, ...]]:
    if batch_first is None:
        return [(*x.shape[:-1], width) for width in stack.state_widths()]
    rows = x.shape[:-2] if batch_first else x.shape[1:-1]
    return [(stack.num_layers, *rows, width) for width in stack.state_widths()]


@on_torch_threads
def _prepare(
    stack: Stack,
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    weights: Weights | None,
    batch_first: bool | None,
) -> Shortcut | None:
    is_cell = batch_first is None
    if any(objection(t) or t.dtype != torch.float32 for t in (x, *states, *parameters)):
        return None
    if x.ndim + is_cell not in (2, 3) or x.shape[-1] != stack.input_size:
        return None
    if states and [state.shape for state in states] != _state_shapes(stack, x, batch_first):
        return None
    if weights is None:
        weights = passes.weights_of(stack, parameters)
        in_place = all(p.is_contiguous() and not p.is_neg() for p in parameters)
        if not in_place or weights.worth_packing(x.shape[:-1].numel()):
            return None
    x = x.contiguous()
    source = as_array(x)
    return Shortcut.prepare(weights, source.swapaxes(0, -2) if batch_first else source, is_cell)


@on_torch_threads
def _advance(
    shortcut: Shortcut, stack: Stack, x: Tensor, states: Sequence[Tensor], batch_first: bool | None
) -> list[Tensor]:
    if states:
        finals = [as_array(state).copy() for state in states]
    else:
        finals = [np.zeros(shape, np.float32) for shape in _state_shapes(stack, x, batch_first)]
    x = x.contiguous()
    y = shortcut.advance(as_array(x), address(finals[0]), address(finals[-1]))
    if batch_first is not None:
        finals.insert(0, y.swapaxes(0, -2) if batch_first else y)
    return [*map(torch.from_numpy, finals)]

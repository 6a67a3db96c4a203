"""Float32 calls without gradients, which go straight to a stack's launch."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.stack import Stack
from jitgen.interop.torch.tensors import as_array, objection
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.rnn.launches import Launches

_MOST_LIVE = 64

# These read the parameters where they are. Each is found by their addresses and layouts, so it is
# used only while they are there, and needs neither to hold them nor to be told of a change.
_live: dict[Hashable, Launches | None] = {}


class KeptWeights(Launches):
    """Weights that stay packed."""

    def __init__(self, stack: Stack, parameters: Sequence[Tensor]) -> None:
        super().__init__(passes.weights_of(stack, parameters, reused=True))


@on_torch_threads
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
    if not _is_plain(x):
        return None
    is_cell, shape = batch_first is None, x.shape
    if len(shape) + is_cell not in (2, 3) or shape[-1] != stack.input_size:
        return None
    launches = kept or _in_place(stack, parameters)
    # Packed copies of live parameters would go stale.
    if not launches or (not kept and launches.weights.worth_packing(x.numel() // shape[-1])):
        return None
    rows = shape[:-1] if is_cell else (stack.sweeps, *(shape[:-2] if batch_first else shape[1:-1]))
    for state, width in zip(states, stack.state_widths()):
        if not _is_plain(state) or state.shape != (*rows, width):
            return None

    source, hx = as_array(x), [as_array(state) for state in states]
    if is_cell:
        source, hx = source[None], [state[None] for state in hx]
    elif batch_first:
        source = source.swapaxes(0, -2)
    y, h_n = launches.call.run(source, tuple(hx) if len(hx) > 1 else hx[0] if hx else None, None)
    finals = h_n if type(h_n) is tuple else (h_n,)
    if is_cell:
        return [torch.from_numpy(final[0]) for final in finals]
    return [*map(torch.from_numpy, (y.swapaxes(0, -2) if batch_first else y, *finals))]


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.dtype is torch.float32 and tensor.is_cpu


def _in_place(stack: Stack, parameters: Sequence[Tensor]) -> Launches | None:
    try:
        layouts = [(p.shape, p.dtype, p.is_cpu, p.is_contiguous(), p.is_neg()) for p in parameters]
        key = stack, *layouts, *map(Tensor.data_ptr, parameters)
    except RuntimeError:  # a tensor that is not dense
        return None
    try:
        return _live[key]
    except KeyError:
        if len(_live) >= _MOST_LIVE:
            _live.clear()
    usable = all(
        _is_plain(p) and not objection(p) and p.is_contiguous() and not p.is_neg()
        for p in parameters
    )
    launches = _live[key] = Launches(passes.weights_of(stack, parameters)) if usable else None
    return launches

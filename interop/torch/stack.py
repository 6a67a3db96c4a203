"""A stack of recurrent layers on CPU tensors: both passes, below autograd and the dispatcher."""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitgen.interop.torch.tensors import NUMPY_TYPES, as_array, as_tensor
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import Array, arrays
from jitgen.runtime.ops.rnn import core, inputs
from jitgen.runtime.ops.rnn.spec import Spec, make_spec
from jitgen.runtime.ops.rnn.weights import Weights

_SPARE_WORKSPACES = 4
_SPARE_SIZES = range(2**17, 2**26)  # in bytes; malloc reuses smaller blocks by itself


class Stack(NamedTuple):
    """Plain values, so that they can be an operator's arguments. Sequences are time-major."""

    kind: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    bidirectional: bool = False
    proj_size: int = 0
    nonlinearity: str = "tanh"
    linear_before_reset: bool = True
    convention: str = "onednn"

    def state_widths(self) -> list[int]:
        if self.kind == "lstm":
            return [self.proj_size or self.hidden_size, self.hidden_size]
        return [self.hidden_size]


class Call(NamedTuple):
    """With `batch_sizes`, the input, the attention and the output are a `PackedSequence`'s data."""

    input: Tensor
    states: Sequence[Tensor]  # none, for zeros
    parameters: Sequence[Tensor]
    attention: Tensor | None = None
    batch_sizes: Tensor | None = None

    def differentiable(self) -> list[Tensor]:
        scores = [] if self.attention is None else [self.attention]
        return [self.input, *self.states, *self.parameters, *scores]


@lru_cache(maxsize=256)
def spec_of(stack: Stack, dtype: torch.dtype) -> Spec:
    return make_spec(**stack._asdict(), dtype=NUMPY_TYPES[dtype])


@lru_cache(maxsize=256)
def slot_bytes(stack: Stack, dtype: torch.dtype) -> int:
    """The workspace of one step of one row."""
    return core.workspace_bytes(spec_of(stack, dtype), 1)


def weights_of(stack: Stack, parameters: Sequence[Tensor], *, reused: bool = False) -> Weights:
    """Views of the parameters, which the caller keeps alive."""
    spec = spec_of(stack, parameters[0].dtype)
    shapes = spec.parameter_shapes().items()
    views = {
        name: inputs.shaped(name, as_array(parameter), shape)
        for (name, shape), parameter in zip(shapes, parameters, strict=True)
    }
    return Weights(spec, views, reused=reused)


# Fresh pages cost about as much as the forward pass that fills them, so training reuses its own.
_spare: deque[Array] = deque(maxlen=_SPARE_WORKSPACES)


def new_workspace(stack: Stack, call: Call) -> Tensor:
    """Uninitialised bytes for `forward`. They are used again once autograd lets go of them."""
    slots = call.input.shape[:-1].numel()
    size = slots * slot_bytes(stack, call.parameters[0].dtype)
    if size not in _SPARE_SIZES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    buffer = _spare_buffer(size)
    workspace = buffer[:size]
    weakref.finalize(workspace, _spare.append, buffer).atexit = False
    return torch.from_numpy(workspace)


def _spare_buffer(size: int) -> Array:
    for _ in range(len(_spare)):
        try:
            buffer = _spare.pop()
        except IndexError:  # another thread took it
            break
        if size <= buffer.size <= 2 * size:
            return buffer
        _spare.appendleft(buffer)
    return arrays.aligned_empty(size, np.uint8)


class _Padding:
    """Converts between the caller's sequences and the core's, which differ if those are packed."""

    def __init__(self, shape: Sequence[int], batch_sizes: Tensor | None) -> None:
        self._present: Array | None = None
        self.lengths: Array | None = None
        if batch_sizes is None:
            self.layout = inputs.Layout(shape[0], shape[1], True, False)
            return
        sizes = np.array(batch_sizes.tolist(), np.int64)
        ordered = sizes.ndim == 1 and sizes.size and sizes[-1] >= 0 and (np.diff(sizes) <= 0).all()
        if not ordered or sizes.sum() != shape[0]:
            raise ValueError(
                f"batch_sizes must not increase, and must add up to the {shape[0]} packed rows; "
                f"got {sizes}"
            )
        self.layout = inputs.Layout(len(sizes), int(sizes[0]), True, False)
        self._present = np.arange(sizes[0]) < sizes[:, None]
        self.lengths = self._present.sum(axis=0)

    def pad(self, tensor: Tensor) -> Array:
        data = as_array(tensor)
        if self._present is None:
            return data
        padded = arrays.empty(self.layout.shape(*data.shape[1:]), data.dtype)
        padded[self._present] = data  # the kernels never read the rest
        return padded

    def unpad(self, array: Array) -> Tensor:
        return as_tensor(array if self._present is None else array[self._present])


@on_torch_threads
def forward(weights: Weights, call: Call, workspace: Tensor | None = None) -> list[Tensor]:
    """The output, and then each final state."""
    padding = _Padding(call.input.shape, call.batch_sizes)
    y, finals = core.forward(
        weights,
        padding.pad(call.input),
        core_states(call.states),
        padding.lengths,
        None if call.attention is None else padding.pad(call.attention),
        workspace=None if workspace is None else as_array(workspace),
    )
    return [padding.unpad(y), *_state_tensors(finals)]


@on_torch_threads
def backward(
    stack: Stack,
    workspace: Tensor,
    parameters: Sequence[Tensor],
    batch_sizes: Tensor | None,
    d_output: Tensor,
    d_finals: Sequence[Tensor | None],
    input_gradient: bool,
) -> list[Tensor]:
    """Float32 gradients of the input (empty if unwanted), states, parameters and attention."""
    core.check_trainable(spec_of(stack, parameters[0].dtype))
    if d_output.numel() and not workspace.numel():
        raise RuntimeError(
            "this recurrent layer was exported or traced without gradients, so it kept nothing for "
            "a backward pass; record it again with gradients enabled and parameters that need them"
        )
    padding = _Padding(d_output.shape, batch_sizes)
    gradients = core.backward(
        weights_of(stack, parameters),
        as_array(workspace),
        padding.layout,
        padding.lengths,
        padding.pad(d_output),
        core_states(d_finals),
        input_gradient=input_gradient,
    )
    return [
        padding.unpad(gradients.input) if input_gradient else torch.empty(0, dtype=torch.float32),
        *_state_tensors(gradients.hx),
        *map(torch.from_numpy, gradients.params.values()),
        *([] if gradients.attention is None else [padding.unpad(gradients.attention)]),
    ]


def core_states(states: Sequence[Tensor | None]) -> Any:
    """None, `h`, or `(h, c)`."""
    views = [None if state is None else as_array(state) for state in states]
    return views[0] if len(views) == 1 else tuple(views) or None


def _state_tensors(states: Any) -> list[Tensor]:
    return [as_tensor(state) for state in (states if isinstance(states, tuple) else [states])]

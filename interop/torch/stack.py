"""A stack of recurrent layers on CPU tensors: both passes, below autograd and the dispatcher."""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitgen.interop.torch import kinds
from jitgen.interop.torch.errors import InconsistentTensorsError
from jitgen.interop.torch.tensors import NUMPY_TYPES, as_array, as_tensor
from jitgen.interop.torch.workers import on_torch_threads
from jitgen.runtime.ops.hosting import Array, arrays
from jitgen.runtime.ops.rnn import core, inputs, launches
from jitgen.runtime.ops.rnn.spec import Spec, make_spec
from jitgen.runtime.ops.rnn.weights import Weights

_SPARE_WORKSPACES = 4
_SPARE_SIZES = range(2**17, 2**26)  # in bytes; malloc reuses smaller blocks by itself


class Stack(NamedTuple):
    """Plain values, so that they can be an operator's arguments. Sequences are time-major."""

    kind: str  # see `kinds`
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    bidirectional: bool = False
    proj_size: int = 0
    nonlinearity: str = "tanh"
    linear_before_reset: bool = True
    convention: str = "onednn"
    precision: str = "highest"

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def sweeps(self) -> int:
        """Layers times directions: the length of a state's first axis."""
        return self.num_layers * self.directions

    def state_widths(self) -> list[int]:
        others = kinds.state_count(self.kind) - 1
        return [self.proj_size or self.hidden_size, *[self.hidden_size] * others]


class Operands(NamedTuple):
    """With `batch_sizes`, the input, the attention and the output are a `PackedSequence`'s data."""

    input: Tensor
    states: Sequence[Tensor]  # none, for zeros
    parameters: Sequence[Tensor]
    attention: Tensor | None = None
    batch_sizes: Tensor | None = None

    def differentiable(self) -> list[Tensor]:
        scores = [] if self.attention is None else [self.attention]
        return [self.input, *self.states, *self.parameters, *scores]

    def with_differentiable(self, tensors: Sequence[Tensor]) -> "Operands":
        """The same operands, with others in place of `differentiable()`."""
        x, *rest = tensors
        attention, count = None if self.attention is None else rest.pop(), len(self.states)
        return Operands(x, rest[:count], rest[count:], attention, self.batch_sizes)


@lru_cache(maxsize=256)
def spec_of(stack: Stack, dtype: torch.dtype) -> Spec:
    options = stack._asdict()
    if kinds.is_custom(stack.kind):
        options |= {"kind": kinds.cell_of(stack.kind)._graph, "clip": kinds.clip_of(stack.kind)}
    return make_spec(**options, dtype=NUMPY_TYPES[dtype])


@lru_cache(maxsize=256)
def slot_bytes(stack: Stack, dtype: torch.dtype) -> int:
    """The workspace of one step of one row."""
    return core.workspace_bytes(spec_of(stack, dtype), 1)


@lru_cache(maxsize=1024)
def packs_weights(stack: Stack, dtype: torch.dtype, slots: int) -> bool:
    """Whether a call on so many steps times rows is too large to read the parameters in place."""
    return dtype in NUMPY_TYPES and Weights(spec_of(stack, dtype), {}, reused=False).worth_packing(
        slots
    )


def weights_of(stack: Stack, parameters: Sequence[Tensor], *, reused: bool = False) -> Weights:
    """Views of the parameters, which the caller keeps alive."""
    spec = spec_of(stack, parameters[0].dtype)
    views = {}
    for (name, shape), parameter in zip(spec.parameter_shapes().items(), parameters, strict=True):
        if parameter.shape != shape:
            raise InconsistentTensorsError(
                f"{name} must have shape {shape}; got {tuple(parameter.shape)}"
            )
        views[name] = as_array(parameter)
    return Weights(spec, views, reused=reused)


# Fresh pages cost about as much as the forward pass that fills them, so training reuses its own.
_spare: deque[Array] = deque(maxlen=_SPARE_WORKSPACES)


def new_workspace(stack: Stack, operands: Operands) -> Tensor:
    """Uninitialised bytes for `forward`. They are used again once autograd lets go of them."""
    slots = operands.input.shape[:-1].numel()
    size = slots * slot_bytes(stack, operands.parameters[0].dtype)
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


def layout_of(sequence: Tensor, batch_sizes: Tensor | None) -> inputs.Layout:
    if batch_sizes is None:
        return inputs.Layout(sequence.shape[0], sequence.shape[1], True, False)
    try:
        return inputs.unpadded_layout(batch_sizes.tolist(), len(sequence))
    except ValueError as error:
        raise InconsistentTensorsError(*error.args) from None


@on_torch_threads
def forward(weights: Weights, operands: Operands, workspace: Tensor | None = None) -> list[Tensor]:
    """The output, and then each final state."""
    x, hx = as_array(operands.input), core_states(operands.states)
    scores = None if operands.attention is None else as_array(operands.attention)
    records = None if workspace is None else as_array(workspace)
    if records is not None and operands.batch_sizes is None:
        y, finals = launches.record(weights, x, hx, scores, records)
    else:
        layout = layout_of(operands.input, operands.batch_sizes)
        y, finals = core.forward(weights, x, hx, None, scores, workspace=records, layout=layout)
    return [as_tensor(y), *_state_tensors(finals)]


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
    gradients = core.backward(
        weights_of(stack, parameters),
        as_array(workspace),
        layout_of(d_output, batch_sizes),
        None,
        as_array(d_output),
        core_states(d_finals) if any(d is not None for d in d_finals) else None,
        input_gradient=input_gradient,
    )
    return [
        as_tensor(gradients.input) if input_gradient else torch.empty(0, dtype=torch.float32),
        *_state_tensors(gradients.hx),
        *map(torch.from_numpy, gradients.params.values()),
        *([] if gradients.attention is None else [as_tensor(gradients.attention)]),
    ]


def core_states(states: Sequence[Tensor | None]) -> Any:
    """None, `h`, or a tuple of the states."""
    views = [None if state is None else as_array(state) for state in states]
    return views[0] if len(views) == 1 else tuple(views) or None


def _state_tensors(states: Any) -> list[Tensor]:
    return [as_tensor(state) for state in (states if isinstance(states, tuple) else [states])]

"""What the recurrent layers and cells share: their checks, autocast, dropout and kept weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgen.interop.torch import frames, operators, tensors
from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.packed import PackedWeights
from jitgen.interop.torch.stack import Call, Stack


def given_states(stack: Stack, hx: Any) -> Sequence[Tensor]:
    if hx is None:
        return ()
    if stack.kind != "lstm":
        return (hx,)
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError(f"hx of an LSTM must be a pair (h, c); got {type(hx).__name__}")
    return hx


def check_input(x: Tensor, width: int, layouts: dict[int, str]) -> None:
    """`layouts` names the axes before the last, for each number of axes."""
    tensors.check(["input"], [x])
    if x.ndim not in layouts or x.shape[-1] != width:
        shapes = " or ".join(f"({axes}{width})" for axes in layouts.values())
        raise ValueError(f"input must have shape {shapes}; got {tuple(x.shape)}")


def check_states(stack: Stack, states: Sequence[Tensor], leading: Sequence[int]) -> None:
    names = ["hx[0]", "hx[1]"] if stack.kind == "lstm" else ["hx"]
    tensors.check(names, states)
    for name, state, width in zip(names, states, stack.state_widths()):
        if state.shape != (*leading, width):
            raise ValueError(
                f"{name} must have shape {(*leading, width)}; got {tuple(state.shape)}"
            )


def run(
    stack: Stack,
    call: Call,
    names: Sequence[str],
    packed: PackedWeights | None,
    dropout: float = 0.0,
) -> list[Tensor]:
    """The output, and then each final state. `names` are the parameters'."""
    tensors.check(names, call.parameters)
    if torch.is_autocast_enabled("cpu"):
        call, packed = _autocast(call), None
    tensors.check_same_dtype([*names, "input"], [*call.parameters, call.input])
    if dropout and stack.num_layers > 1:
        return _with_dropout(stack, call, dropout)
    if packed is not None:
        operands = call.differentiable()
        if tensors.are_plain(operands) and not tensors.need_gradients(operands):
            return passes.forward(frames.kept_weights(packed, stack, call.parameters)[0], call)
    return operators.run(stack, call)


def _autocast(call: Call) -> Call:
    """States and attention are read as they are. Float16 has no gradients, so float32 stands in."""
    dtype = torch.bfloat16 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else torch.float32
    parameters = [parameter.to(dtype) for parameter in call.parameters]
    return Call(call.input.to(dtype), call.states, parameters, call.attention, call.batch_sizes)


def _with_dropout(stack: Stack, call: Call, dropout: float) -> list[Tensor]:
    """A layer at a time, drawing the same masks as torch.nn does."""
    x, finals = call.input, []
    count, directions = len(call.parameters) // stack.num_layers, 2 if stack.bidirectional else 1
    for layer in range(stack.num_layers):
        width = directions * stack.state_widths()[0] if layer else stack.input_size
        x, *states = operators.run(
            Stack(stack.kind, width, stack.hidden_size, 1, *stack[4:]),
            Call(
                torch.nn.functional.dropout(x, dropout) if layer else x,
                [state[layer * directions : (layer + 1) * directions] for state in call.states],
                call.parameters[layer * count : (layer + 1) * count],
                call.attention,
                call.batch_sizes,
            ),
        )
        finals.append(states)
    return [x, *[torch.cat(parts) for parts in zip(*finals)]]

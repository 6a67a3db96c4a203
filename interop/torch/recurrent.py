"""What the recurrent layers and cells share: their checks, autocast, dropout and kept weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jitgen.interop.torch import costs, frames, kinds, operators, tensors
from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.fallback import SLOWER, Reason
from jitgen.interop.torch.frames import KeptWeights
from jitgen.interop.torch.packed import KeepsWeights
from jitgen.interop.torch.stack import Operands, Stack

# Gives the output, and then each final state.
Runner = Callable[[Stack, Operands], list[Tensor]]


class RecurrentModule(KeepsWeights):
    input_size: int
    _precision = "highest"  # `accelerate` sets it

    def _stack(self) -> Stack:
        raise NotImplementedError

    def _run_in_place(
        self, x: Tensor, states: Sequence[Tensor], parameters: list[Any], batch_first: bool | None
    ) -> list[Tensor] | None:
        """`frames.run`, if the weights need no comparing."""
        stack, kept = self._stack(), None
        if self._packed is not None and self._trusts_versions(parameters) and not x.is_nested:
            kept = self._kept_weights(stack, parameters, x)
        return frames.run(stack, x, states, parameters, kept, batch_first)

    def _decline_steps(
        self, x: Tensor, steps: int, training: bool, kind: costs.Steps
    ) -> Reason | None:
        slots, half = x.numel() // (self.input_size or 1), x.dtype != torch.float32
        # Under autocast, the results' dtype would come to depend on the size of the call.
        slower = costs.recurrence_is_slower(self._stack(), steps, slots, kind, half, training)
        return SLOWER if slower and not torch.is_autocast_enabled("cpu") else None

    def _kept_weights(
        self, stack: Stack, parameters: Sequence[Tensor], x: Tensor
    ) -> KeptWeights | None:
        """For plain inference. None if this call should read the parameters themselves."""
        slots = x.numel() // (stack.input_size or 1)
        if not (self._trusts_versions(parameters) or passes.packs_weights(stack, x.dtype, slots)):
            return None
        if any(map(tensors.objection, parameters)):
            return None
        return self._kept(stack, parameters, lambda weights: KeptWeights(stack, weights))


def as_states(finals: Sequence[Tensor]) -> Any:
    return finals[0] if len(finals) == 1 else tuple(finals)


def given_states(stack: Stack, hx: Any) -> Sequence[Tensor]:
    if hx is None:
        return ()
    count = kinds.state_count(stack.kind)
    if count == 1:
        return (hx,)
    if isinstance(hx, (tuple, list)) and len(hx) == count:
        return hx
    got = type(hx).__name__ + (f" of {len(hx)}" if isinstance(hx, (tuple, list)) else "")
    if stack.kind == "lstm":
        raise TypeError(f"hx of an LSTM must be a pair (h, c); got {got}")
    name = kinds.name_of(stack.kind)
    raise TypeError(f"hx of {name} must be a tuple of {count} states; got {got}")


def check_input(x: Tensor, width: int, layouts: dict[int, str]) -> None:
    """`layouts` names the axes before the last, for each number of axes."""
    tensors.check_is_tensor("input", x)
    if x.ndim not in layouts or x.shape[-1] != width:
        shapes = " or ".join(f"({axes}{width})" for axes in layouts.values())
        raise ValueError(f"input must have shape {shapes}; got {tuple(x.shape)}")


def check_states(stack: Stack, states: Sequence[Tensor], leading: Sequence[int]) -> None:
    names = _state_names(stack)
    for name, state in zip(names, states):
        tensors.check_is_tensor(name, state)
    for name, state, width in zip(names, states, stack.state_widths()):
        if state.shape != (*leading, width):
            raise ValueError(
                f"{name} must have shape {(*leading, width)}; got {tuple(state.shape)}"
            )


def _state_names(stack: Stack) -> list[str]:
    count = kinds.state_count(stack.kind)
    return [f"hx[{index}]" for index in range(count)] if count > 1 else ["hx"]


def run(
    stack: Stack,
    operands: Operands,
    names: Sequence[str],
    kept: KeptWeights | None,
    dropout: float = 0.0,
) -> list[Tensor]:
    """The output, and then each final state. `names` are the parameters'."""
    states = _state_names(stack)[: len(operands.states)]
    tensors.check(["input", *states, *names, "attention"], operands.differentiable())
    if torch.is_autocast_enabled("cpu"):
        operands = _autocast(operands)
    tensors.check_same_dtype([*names, "input"], [*operands.parameters, operands.input])
    if kept is not None:
        return passes.forward(kept.weights, operands)
    return with_dropout(operators.run, stack, operands, dropout)


def _autocast(operands: Operands) -> Operands:
    """States and attention are read as they are. Float16 has no gradients, so float32 stands in."""
    dtype = torch.bfloat16 if torch.get_autocast_dtype("cpu") == torch.bfloat16 else torch.float32
    x, states, parameters, attention, batch_sizes = operands
    return Operands(x.to(dtype), states, [p.to(dtype) for p in parameters], attention, batch_sizes)


def with_dropout(runner: Runner, stack: Stack, operands: Operands, dropout: float) -> list[Tensor]:
    """Dropout takes a layer at a time, and draws the same masks as torch.nn does."""
    if not dropout or stack.num_layers == 1:
        return runner(stack, operands)
    x, initial, parameters, attention, batch_sizes = operands
    count, directions, finals = len(parameters) // stack.num_layers, stack.directions, []
    for layer in range(stack.num_layers):
        width = directions * stack.state_widths()[0] if layer else stack.input_size
        x, *states = runner(
            Stack(stack.kind, width, stack.hidden_size, 1, *stack[4:]),
            Operands(
                torch.nn.functional.dropout(x, dropout) if layer else x,
                [state[layer * directions : (layer + 1) * directions] for state in initial],
                parameters[layer * count : (layer + 1) * count],
                attention,
                batch_sizes,
            ),
        )
        finals.append(states)
    return [x, *[torch.cat(parts) for parts in zip(*finals)]]

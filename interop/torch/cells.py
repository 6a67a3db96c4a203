"""`RNNCell`, `GRUCell` and `LSTMCell`: a layer's single step."""

from typing import Any

import torch
from torch import Tensor, nn

from jitgen.interop.torch import frames, recurrent
from jitgen.interop.torch.packed import Accelerated
from jitgen.interop.torch.stack import Call, Stack

_WEIGHTS = "weight_ih", "weight_hh"
_WEIGHTS_AND_BIASES = *_WEIGHTS, "bias_ih", "bias_hh"


class _Cell(Accelerated, nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        stack, names = self._stack(), _WEIGHTS_AND_BIASES if self.bias else _WEIGHTS
        parameters, states = self._tensors(names), recurrent.given_states(stack, hx)
        finals = frames.run(stack, input, states, parameters, self._packed, None)
        if finals is None:
            recurrent.check_input(input, stack.input_size, {2: "batch, ", 1: ""})
            rows = input.shape[:-1]
            recurrent.check_states(stack, states, rows)
            x, *initial = [t[None] if rows else t[None, None] for t in (input, *states)]
            results = recurrent.run(stack, Call(x, initial, parameters), names, self._packed)
            # Autograd must not see a view, which would refuse `detach_()`.
            shape = (-1, stack.hidden_size) if rows else (stack.hidden_size,)
            finals = [torch.ops.aten._unsafe_view(final, shape) for final in results[1:]]
        return (finals[0], finals[1]) if stack.kind == "lstm" else finals[0]

    def _stack(self) -> Stack:
        raise NotImplementedError

    def _sizes(self) -> tuple[int, int, int, bool]:
        return self.input_size, self.hidden_size, 1, bool(self.bias)


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("rnn", *self._sizes(), False, 0, self.nonlinearity)


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("gru", *self._sizes())


class LSTMCell(_Cell, nn.LSTMCell):
    """`torch.nn.LSTMCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("lstm", *self._sizes())

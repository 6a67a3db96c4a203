"""`RNNCell`, `GRUCell` and `LSTMCell`: a layer's single step."""

from typing import Any

import torch
from torch import Tensor, nn

from jitgen.interop.torch import frames, recurrent, tensors
from jitgen.interop.torch.costs import Steps
from jitgen.interop.torch.fallback import FLOAT16_TRAINING, SLOWER, Reason
from jitgen.interop.torch.stack import Operands, Stack

_WEIGHTS = "weight_ih", "weight_hh"
_WEIGHTS_AND_BIASES = *_WEIGHTS, "bias_ih", "bias_hh"


class _Cell(recurrent.RecurrentModule, nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return self._dispatch(input, hx)

    def _run_frame(self, input: Any, others: Any) -> Any:
        own = self._parameters
        parameters = [own.get(name) for name in self._names()]
        finals = self._run_in_place(input, others[0], parameters, None)
        return finals and _states(finals)

    def _decline(self, eager: bool, input: Any, others: Any) -> Reason | None:
        training = self._trains(input, others)
        # A compiler fuses the stock cell's gates, and autocast casts its weights only once.
        if training and (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")):
            return SLOWER
        if not isinstance(input, Tensor):
            return None
        if training and input.dtype == torch.float16:
            return FLOAT16_TRAINING
        return self._decline_steps(input, 1, training, Steps.CELL) if eager else None

    def _run_jitgen(self, *arguments: Any) -> Any:
        input, hx = arguments
        stack, names = self._stack(), self._names()
        parameters, states = self._tensors(names), recurrent.given_states(stack, hx)
        kept = finals = None
        if tensors.is_plain_inference((input, *states, *parameters)):
            kept = self._kept_weights(stack, parameters, input)
            finals = frames.run(stack, input, states, parameters, kept, None)
        if finals is None:
            recurrent.check_input(input, stack.input_size, {2: "batch, ", 1: ""})
            rows = input.shape[:-1]
            recurrent.check_states(stack, states, rows)
            x, *initial = [t[None] if rows else t[None, None] for t in (input, *states)]
            results = recurrent.run(stack, Operands(x, initial, parameters), names, kept)
            # Autograd must not see a view, which would refuse `detach_()`.
            shape = (-1, stack.hidden_size) if rows else (stack.hidden_size,)
            finals = [torch.ops.aten._unsafe_view(final, shape) for final in results[1:]]
        return _states(finals)

    def _names(self) -> tuple[str, ...]:
        """The stock `forward` goes by the biases themselves, and ignores `self.bias`."""
        own = self._parameters
        absent = own.get("bias_ih", self) is None and own.get("bias_hh", self) is None
        return _WEIGHTS if absent else _WEIGHTS_AND_BIASES

    def _sizes(self) -> tuple[int, int, int, bool]:
        return self.input_size, self.hidden_size, 1, len(self._names()) > len(_WEIGHTS)


def _states(finals: list[Tensor]) -> Any:
    return finals[0] if len(finals) == 1 else (finals[0], finals[1])


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("rnn", *self._sizes(), False, 0, self.nonlinearity, precision=self._precision)


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("gru", *self._sizes(), precision=self._precision)


class LSTMCell(_Cell, nn.LSTMCell):
    """`torch.nn.LSTMCell`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("lstm", *self._sizes(), precision=self._precision)

"""`RNNCell`, `GRUCell` and `LSTMCell`: a layer's single step."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jitgen.interop.torch import costs, frames, recurrent, tensors
from jitgen.interop.torch.costs import Steps
from jitgen.interop.torch.fallback import FLOAT16_TRAINING, SLOWER, Reason
from jitgen.interop.torch.stack import Operands, Stack

_WEIGHTS = "weight_ih", "weight_hh"
_WEIGHTS_AND_BIASES = *_WEIGHTS, "bias_ih", "bias_hh"
_STOCK_OPERATORS: dict[str, Callable[..., Any]] = {
    "tanh": torch.rnn_tanh_cell,
    "relu": torch.rnn_relu_cell,
    "gru": torch.gru_cell,
    "lstm": torch.lstm_cell,
}


class _Cell(recurrent.RecurrentModule, nn.RNNCellBase):
    _KIND: ClassVar[str]
    nonlinearity: str

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return self._dispatch(input, hx)

    def _shortcut(self, input: Any, others: Any) -> Any:
        if type(input) is not Tensor or input.dtype is not torch.float32 or not input.is_cpu:
            return None
        hx, parameters = others[0], [*map(self._parameters.get, self._names())]
        states = () if hx is None else hx if type(hx) is tuple else (hx,)
        if not tensors.is_plain_call(operands := (*parameters, input, *states)):
            return None
        if not tensors.need_gradients(operands):
            if type(hx) is tuple and len(hx) != 2:
                return None
            finals = self._run_in_place(input, states, parameters, None)
            return finals and recurrent.as_states(finals)
        if not (costs.CELLS_TRAIN_SLOWER and input.dim() == 2):
            return None
        if hx is None:
            zeros = input.new_zeros(input.size(0), self.hidden_size)
            hx = (zeros, zeros) if self._KIND == "lstm" else zeros
        elif not (states and states[0].dim() == 2 == states[-1].dim()):
            return None
        operator = _STOCK_OPERATORS.get(self.nonlinearity if self._KIND == "rnn" else self._KIND)
        return operator and self._hand_over(operator, input, hx, *parameters)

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
        return recurrent.as_states(finals)

    def _names(self) -> tuple[str, ...]:
        """The stock `forward` goes by the biases themselves, and ignores `self.bias`."""
        own = self._parameters
        absent = own.get("bias_ih", self) is None and own.get("bias_hh", self) is None
        return _WEIGHTS if absent else _WEIGHTS_AND_BIASES

    def _stack(self) -> Stack:
        sizes = self.input_size, self.hidden_size, 1, len(self._names()) > len(_WEIGHTS)
        nonlinearity = self.nonlinearity if self._KIND == "rnn" else "tanh"
        return Stack(self._KIND, *sizes, False, 0, nonlinearity, precision=self._precision)


class RNNCell(_Cell, nn.RNNCell):
    """`torch.nn.RNNCell`, run by jitgen."""

    _KIND = "rnn"


class GRUCell(_Cell, nn.GRUCell):
    """`torch.nn.GRUCell`, run by jitgen."""

    _KIND = "gru"


class LSTMCell(_Cell, nn.LSTMCell):
    """`torch.nn.LSTMCell`, run by jitgen."""

    _KIND = "lstm"

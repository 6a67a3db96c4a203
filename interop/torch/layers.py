"""`RNN`, `GRU`, `LSTM` and `AUGRU`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from jitgen.interop.torch import dynamo, frames, recurrent, tensors
from jitgen.interop.torch.packed import Accelerated
from jitgen.interop.torch.stack import Call, Stack, spec_of


class _Layer(Accelerated, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        return self._run(input, hx, None)

    def _stack(self) -> Stack:
        raise NotImplementedError

    def _sizes(self) -> tuple[int, int, int, bool, bool]:
        return self.input_size, self.hidden_size, self.num_layers, self.bias, self.bidirectional

    def _run(self, input: Any, hx: Any, attention: Any) -> tuple[Any, Any]:
        stack, parameters = self._stack(), self._tensors(self._flat_weights_names)
        states = recurrent.given_states(stack, hx)
        if isinstance(input, PackedSequence):
            results = self._run_packed(stack, input, states, parameters, attention)
        else:
            short = None
            if not (self.dropout and self.training):
                short = frames.run(stack, input, states, parameters, self._packed, self.batch_first)
            results = short or self._run_padded(stack, input, states, parameters, attention)
        return results[0], (results[1], results[2]) if stack.kind == "lstm" else results[1]

    def _run_padded(
        self, stack: Stack, x: Tensor, states: Any, parameters: list[Tensor], attention: Any
    ) -> list[Any]:
        axes = "batch, steps, " if self.batch_first else "steps, batch, "
        recurrent.check_input(x, stack.input_size, {3: axes, 2: "steps, "})
        scores = _scores(attention, x)
        rows = x.shape[:-2] if self.batch_first else x.shape[1:-1]
        recurrent.check_states(stack, states, (self._sweeps(), *rows))
        if x.ndim == 2:
            scores = None if scores is None else scores.unsqueeze(1)
            call = Call(x.unsqueeze(1), [s.unsqueeze(1) for s in states], parameters, scores)
            return [result.squeeze(1) for result in self._run_call(stack, call)]
        if self.batch_first:
            scores = None if scores is None else scores.t()
            y, *finals = self._run_call(stack, Call(x.transpose(0, 1), states, parameters, scores))
            return [y.transpose(0, 1), *finals]
        return self._run_call(stack, Call(x, states, parameters, scores))

    def _run_packed(
        self, stack: Stack, x: PackedSequence, states: Any, parameters: list[Tensor], attention: Any
    ) -> list[Any]:
        data, batch_sizes, order, inverse = x
        recurrent.check_input(data, stack.input_size, {2: "rows, "})
        scores = None if attention is None else _scores(_packed_like(x, attention), data)
        if states:
            tensors.check(["hx"], states)
            # Compiled code cannot look into batch_sizes; the operator checks the rows then.
            compiling = torch.compiler.is_compiling()
            rows = states[0].shape[1] if compiling else int(batch_sizes[0])
            recurrent.check_states(stack, states, (self._sweeps(), rows))
        if order is not None:
            states = [state.index_select(1, order) for state in states]
        y, *finals = self._run_call(stack, Call(data, states, parameters, scores, batch_sizes))
        if inverse is not None:
            finals = [final.index_select(1, inverse) for final in finals]
        return [PackedSequence(y, batch_sizes, order, inverse), *finals]

    def _run_call(self, stack: Stack, call: Call) -> list[Tensor]:
        dropout = self.dropout if self.training else 0.0
        return recurrent.run(stack, call, self._flat_weights_names, self._packed, dropout)

    def _sweeps(self) -> int:
        return self.num_layers * (2 if self.bidirectional else 1)


dynamo.admit(_Layer)


def _scores(attention: Tensor | None, x: Tensor) -> Tensor | None:
    if attention is None:
        return None
    tensors.check(["attention"], [attention])
    scores = attention.squeeze(-1) if attention.ndim == x.ndim else attention
    if scores.shape != x.shape[:-1]:
        raise ValueError(
            f"attention must have shape {tuple(x.shape[:-1])}, a score for each input; "
            f"got {tuple(attention.shape)}"
        )
    return scores


def _packed_like(x: PackedSequence, attention: object) -> Tensor:
    if not isinstance(attention, PackedSequence):
        raise TypeError(
            f"attention must be a PackedSequence, as input is; got {type(attention).__name__}"
        )
    if not torch.compiler.is_compiling() and _arrangement(attention) != _arrangement(x):
        raise ValueError("attention must be packed with the same lengths and order as input")
    return attention.data


def _arrangement(sequence: PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = sequence.batch_sizes.tolist(), sequence.sorted_indices
    return sizes, list(range(sizes[0])) if order is None else order.tolist()


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("rnn", *self._sizes(), 0, "relu" if self.mode == "RNN_RELU" else "tanh")


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("gru", *self._sizes())


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("lstm", *self._sizes(), self.proj_size)


class AUGRU(_Layer):
    """A GRU whose update gate is scaled by attention, with `torch.nn.GRU`'s parameters."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        linear_before_reset: bool = True,
        convention: str = "onednn",
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)
        self.linear_before_reset, self.convention = bool(linear_before_reset), convention
        spec_of(self._stack(), torch.float32)  # checks the options

    def forward(self, input: Any, hx: Any = None, attention: Any = None) -> tuple[Any, Any]:
        """`attention` has a score for each of the input's steps and rows, and feeds every layer."""
        if attention is None:
            raise TypeError("an AUGRU needs attention: call it as layer(input, hx, attention)")
        return self._run(input, hx, attention)

    def extra_repr(self) -> str:
        form = "" if self.linear_before_reset else ", linear_before_reset=False"
        return f"{super().extra_repr()}{form}, convention={self.convention!r}"

    def _stack(self) -> Stack:
        return Stack("augru", *self._sizes(), 0, "tanh", self.linear_before_reset, self.convention)

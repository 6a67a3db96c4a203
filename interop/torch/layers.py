"""`RNN`, `GRU`, `LSTM`, `AUGRU` and `Recurrent`."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from jitgen.interop.torch import costs, dynamo, frames, kinds, recurrent, reference, tensors
from jitgen.interop.torch.costs import Steps
from jitgen.interop.torch.fallback import FLOAT16_TRAINING, Reason
from jitgen.interop.torch.recurrent import Runner
from jitgen.interop.torch.stack import Operands, Stack, layout_of, spec_of
from jitgen.runtime.ops.rnn.cell_function import CellFunction, checked_cell
from jitgen.runtime.ops.rnn.spec import checked_clip


class _Layer(recurrent.RecurrentModule, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        return self._dispatch(input, hx)  # type: ignore[no-any-return]

    def _shortcut(self, input: Any, others: Any) -> Any:
        if type(input) is not Tensor or input.dtype is not torch.float32 or not input.is_cpu:
            return None
        hx, weights = others[0], self._flat_weights
        states = () if hx is None else hx if type(hx) is tuple and len(hx) > 1 else (hx,)
        if len(others) > 1 or not tensors.is_plain_call(operands := (*weights, input, *states)):
            return None
        own = map(self._parameters.get, self._flat_weights_names)
        if self._active_dropout() or not all(map(operator.is_, weights, own)):
            return None
        if tensors.need_gradients(operands):
            results = self._train_if_small(input, states, weights)
        else:
            results = self._run_in_place(input, states, weights, bool(self.batch_first))
        return results and _output_and_states(results)

    def _train_if_small(self, x: Tensor, states: Sequence[Tensor], weights: list[Any]) -> Any:
        """PyTorch's results, if jitgen would be slower and the arguments are right."""
        if x.is_nested or x.dim() != 3 or weights[0].dtype is not x.dtype:
            return None
        stack, shape, batch_first = self._stack(), x.shape, bool(self.batch_first)
        steps, slots = shape[batch_first], shape[0] * shape[1]
        if not costs.recurrence_is_slower(stack, steps, slots, Steps.EQUAL, False, True):
            return None
        if (shapes := frames.shapes_of(stack, shape, batch_first)) is None:
            return None
        states = states or [*map(x.new_zeros, shapes.states)]
        if [state.shape for state in states] != shapes.states:
            return None
        return self._hand_over(reference.fused, stack, x, states, weights, None, batch_first)

    def _decline(self, eager: bool, input: Any, others: Any) -> Reason | None:
        x = _data(input)
        training = self._trains(x, others)
        if training and x.dtype == torch.float16 and not torch.is_autocast_enabled("cpu"):
            return FLOAT16_TRAINING
        if not (eager and x.ndim in (2, 3)):
            return None
        if x is input:
            steps = x.shape[1 if self.batch_first and x.ndim == 3 else 0]
            return self._decline_steps(x, steps, training, Steps.EQUAL)
        sizes = input.batch_sizes
        kind = Steps.EQUAL if len(sizes) and sizes[0] == sizes[-1] else Steps.RAGGED
        if reason := self._decline_steps(x, len(sizes), training, kind):
            layout_of(x, sizes)  # checks the sizes, which PyTorch's kernels would trust
        return reason

    def _run_stock(self, *arguments: Any) -> Any:
        return dynamo.as_for_stock_layers(super()._run_stock)(*arguments)

    def _run_jitgen(self, *arguments: Any) -> Any:
        input, hx, *scores = arguments
        stack, parameters, dropout = self._stack(), self._current_weights(), self._active_dropout()
        states, kept = recurrent.given_states(stack, hx), None
        x = _data(input)
        if not dropout and tensors.is_plain_inference((x, *states, *parameters)):
            if not scores or tensors.is_plain_inference([_data(scores[0])]):
                kept = self._kept_weights(stack, parameters, x)
            if x is input and not scores:
                short = frames.run(stack, x, states, parameters, kept, self.batch_first)
                if short is not None:
                    return _output_and_states(short)
        runner = partial(recurrent.run, names=self._flat_weights_names, kept=kept, dropout=dropout)
        return self._run_with(runner, stack, input, states, parameters, *scores)

    def _current_weights(self) -> list[Any]:
        """The tensors that the stock `forward` would use: `_flat_weights`, unless it is stale."""
        if not torch.compiler.is_compiling():
            self._update_flat_weights()
            return self._flat_weights
        # Compiled code must not assign to the module.
        named = self._tensors(self._flat_weights_names)
        fresh = all(r is None or r() is w for r, w in zip(self._flat_weight_refs, named))
        return self._flat_weights if fresh else named

    def _active_dropout(self) -> float:
        return self.dropout if self.training and self.num_layers > 1 else 0.0

    def _sizes(self) -> tuple[int, int, int, bool, bool]:
        return self.input_size, self.hidden_size, self.num_layers, self.bias, self.bidirectional

    def _run_with(
        self,
        runner: Runner,
        stack: Stack,
        input: Any,
        states: Sequence[Tensor],
        parameters: list[Tensor],
        attention: Any = None,
    ) -> tuple[Any, Any]:
        """Check the shapes, and bring the sequences to the form that `runner` takes and back."""
        operands = Operands(input, states, parameters, attention)
        if isinstance(input, PackedSequence):
            return _output_and_states(_run_packed(runner, stack, operands))
        return _output_and_states(_run_padded(runner, stack, operands, self.batch_first))


dynamo.admit(_Layer)


def _data(sequence: Any) -> Any:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _output_and_states(results: Sequence[Any]) -> tuple[Any, Any]:
    return results[0], recurrent.as_states(results[1:])


def _run_padded(runner: Runner, stack: Stack, given: Operands, batch_first: bool) -> list[Tensor]:
    x, states, parameters, attention, _ = given
    axes = "batch, steps, " if batch_first else "steps, batch, "
    recurrent.check_input(x, stack.input_size, {3: axes, 2: "steps, "})
    scores = _scores(attention, x)
    rows = x.shape[:-2] if batch_first else x.shape[1:-1]
    recurrent.check_states(stack, states, (stack.sweeps, *rows))
    if x.ndim == 2:
        scores = None if scores is None else scores.unsqueeze(1)
        operands = Operands(x.unsqueeze(1), [s.unsqueeze(1) for s in states], parameters, scores)
        return [result.squeeze(1) for result in runner(stack, operands)]
    if batch_first:
        scores = None if scores is None else scores.t()
        y, *finals = runner(stack, Operands(x.transpose(0, 1), states, parameters, scores))
        return [y.transpose(0, 1), *finals]
    return runner(stack, Operands(x, states, parameters, scores))


def _run_packed(runner: Runner, stack: Stack, given: Any) -> list[Any]:
    x, states, parameters, attention, _ = given
    data, batch_sizes, order, inverse = x
    recurrent.check_input(data, stack.input_size, {2: "rows, "})
    scores = None if attention is None else _scores(_packed_like(x, attention), data)
    if states:
        tensors.check_is_tensor("hx", states[0])
        # Compiled code cannot look into batch_sizes; the operator checks the rows then.
        rows = states[0].shape[1] if torch.compiler.is_compiling() else int(batch_sizes[0])
        recurrent.check_states(stack, states, (stack.sweeps, rows))
    if order is not None:
        states = [state.index_select(1, order) for state in states]
    y, *finals = runner(stack, Operands(data, states, parameters, scores, batch_sizes))
    if inverse is not None:
        finals = [final.index_select(1, inverse) for final in finals]
    return [PackedSequence(y, batch_sizes, order, inverse), *finals]


def _scores(attention: Tensor | None, x: Tensor) -> Tensor | None:
    if attention is None:
        return None
    tensors.check_is_tensor("attention", attention)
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
        return Stack(
            "rnn",
            *self._sizes(),
            0,
            "relu" if self.mode == "RNN_RELU" else "tanh",
            precision=self._precision,
        )


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("gru", *self._sizes(), precision=self._precision)


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM`, run by jitgen."""

    def _stack(self) -> Stack:
        return Stack("lstm", *self._sizes(), self.proj_size, precision=self._precision)


class _WithoutStock(_Layer):
    """PyTorch has no such module, so its operators stand in for a stock `forward`."""

    def _run_stock(self, *arguments: Any) -> Any:
        input, hx, *scores = arguments
        stack, dropout = self._stack(), self._active_dropout()
        runner = partial(recurrent.with_dropout, reference.forward, dropout=dropout)
        states = recurrent.given_states(stack, hx)
        return self._run_with(runner, stack, input, states, self._current_weights(), *scores)


class AUGRU(_WithoutStock):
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
        return self._dispatch(input, hx, attention)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        form = "" if self.linear_before_reset else ", linear_before_reset=False"
        return f"{super().extra_repr()}{form}, convention={self.convention!r}"

    def _stack(self) -> Stack:
        return Stack(
            "augru",
            *self._sizes(),
            0,
            "tanh",
            self.linear_before_reset,
            self.convention,
            precision=self._precision,
        )


class Recurrent(_WithoutStock):
    """A stack of a `jitgen.cell`, with `torch.nn.GRU`'s other arguments and parameter names.

    With several states, `hx` and `h_n` are tuples. `jitgen.Recurrent` loads its state dict, and has
    the same `clip`.
    """

    def __init__(
        self,
        cell: CellFunction,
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
        clip: float | None = None,
    ) -> None:
        # The base class checks the options, but can make only its own cells' parameters.
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device="meta")
        self._kind = kinds.kind_of(checked_cell(cell), checked_clip(clip))
        self._cell, self.mode = cell, cell.__name__
        shapes = spec_of(self._stack(), torch.float32).parameter_shapes()
        self._parameters.clear()
        for name, shape in shapes.items():
            empty = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        names, count = [*shapes], len(shapes) // self._stack().sweeps
        self._flat_weights_names = names
        self._all_weights = [names[start : start + count] for start in range(0, len(names), count)]
        self._init_flat_weights()
        self.reset_parameters()

    @property
    def cell(self) -> CellFunction:
        return self._cell

    @property
    def clip(self) -> float | None:
        return kinds.clip_of(self._kind)

    def flatten_parameters(self) -> None:
        """Does nothing: that layout is cuDNN's, which has no such cell."""

    def extra_repr(self) -> str:
        clip = "" if self.clip is None else f", clip={self.clip}"
        return f"{self.cell!r}, {super().extra_repr()}{clip}"

    def _stack(self) -> Stack:
        return Stack(self._kind, *self._sizes(), precision=self._precision)

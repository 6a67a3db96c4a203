"""A stack of recurrent layers in PyTorch's own operators, which autograd can take any further."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from jitgen.interop.torch.stack import Operands, Stack


def forward(stack: Stack, operands: Operands) -> list[Tensor]:
    """The output, and then each final state."""
    x, states, parameters, _, batch_sizes = operands
    if not states:
        rows = x.shape[1] if batch_sizes is None else int(batch_sizes[0])
        states = [x.new_zeros(stack.sweeps, rows, width) for width in stack.state_widths()]
    if stack.kind == "augru":
        return _augru(stack, operands._replace(states=states))
    name = f"rnn_{stack.nonlinearity}" if stack.kind == "rnn" else stack.kind
    hx = states if stack.kind == "lstm" else states[0]
    dropout, train, batch_first = 0.0, True, False
    options = parameters, stack.bias, stack.num_layers, dropout, train, stack.bidirectional
    if batch_sizes is None:
        return list(getattr(torch, name)(x, hx, *options, batch_first))
    return list(getattr(torch, name)(x, batch_sizes, hx, *options))


def gradients(
    stack: Stack, operands: Operands, d_results: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Of `operands.differentiable()`, in float32, from a second forward pass."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep each operand's gradient apart from those of any that it was computed from.
        sources = [tensor.view_as(tensor).float() for tensor in operands.differentiable()]
        results = forward(stack, operands.with_differentiable(sources))
    seeded: Any = [
        (y, dy) for y, dy in zip(results, d_results) if dy is not None and y.requires_grad
    ]
    if not seeded:
        return [None] * len(sources)
    wanted = [source for source in sources if source.requires_grad]
    outputs, seeds = zip(*seeded)
    found = iter(
        torch.autograd.grad(outputs, wanted, seeds, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if source.requires_grad else None for source in sources]


def _augru(stack: Stack, operands: Operands) -> list[Tensor]:
    x, (initial,), parameters, attention, batch_sizes = operands
    assert attention is not None
    sizes = [x.shape[1]] * len(x) if batch_sizes is None else batch_sizes.tolist()
    places, count = x.shape[:-1], len(parameters) // stack.sweeps
    x, scores = x.flatten(0, -2), torch.split(attention.reshape(-1, 1).to(x.dtype), sizes)
    finals: list[Tensor] = []
    for _ in range(stack.num_layers):
        outputs = []
        for direction in range(stack.directions):
            sweep = len(finals)
            w_ih, w_hh, *biases = parameters[sweep * count : (sweep + 1) * count]
            b_ih, b_hh = biases or [w_ih.new_zeros(len(w_ih))] * 2
            steps = list(zip(torch.split(linear(x, w_ih, b_ih), sizes), scores))
            h, ys = initial[sweep].to(x.dtype), []
            for from_input, score in reversed(steps) if direction else steps:
                running = from_input.shape[0]
                ys.append(_augru_step(stack, from_input, h[:running], score, w_hh, b_hh))
                h = torch.cat([ys[-1], h[running:]])
            outputs.append(torch.cat(ys[::-1] if direction else ys) if ys else h[:0])
            finals.append(h)
        x = torch.cat(outputs, -1)
    return [torch.unflatten(x, 0, places), torch.stack(finals)]


def _augru_step(
    stack: Stack, from_input: Tensor, h: Tensor, score: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    x_reset, x_update, x_candidate = from_input.chunk(3, -1)
    for_reset, for_update, for_candidate = zip(weight.chunk(3), bias.chunk(3))
    reset = torch.sigmoid(x_reset + linear(h, *for_reset))
    update = torch.sigmoid(x_update + linear(h, *for_update))
    if stack.linear_before_reset:
        candidate = torch.tanh(x_candidate + reset * linear(h, *for_candidate))
    else:
        candidate = torch.tanh(x_candidate + linear(reset * h, *for_candidate))
    kept = 1 - score * update if stack.convention == "dien" else (1 - score) * update
    return kept * h + (1 - kept) * candidate

"""A stack of recurrent layers in PyTorch's own operators, which autograd can take any further."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from jitgen.interop.torch import equations, kinds
from jitgen.interop.torch.stack import Operands, Stack
from jitgen.runtime.ops.rnn.program import Program


def forward(stack: Stack, operands: Operands) -> list[Tensor]:
    """The output, and then each final state."""
    x, states, parameters, _, batch_sizes = operands
    if not states:
        rows = x.shape[1] if batch_sizes is None else int(batch_sizes[0])
        states = [x.new_zeros(stack.sweeps, rows, width) for width in stack.state_widths()]
    if stack.kind == "augru" or kinds.is_custom(stack.kind):
        return _from_equations(stack, operands._replace(states=states))
    return fused(stack, x, states, parameters, batch_sizes)


def fused(
    stack: Stack,
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    batch_sizes: Tensor | None,
    batch_first: bool = False,
) -> list[Tensor]:
    """By the one operator that a stock layer calls, which trusts the states' shapes."""
    name = f"rnn_{stack.nonlinearity}" if stack.kind == "rnn" else stack.kind
    hx = states if stack.kind == "lstm" else states[0]
    dropout, train = 0.0, True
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


def _from_equations(stack: Stack, operands: Operands) -> list[Tensor]:
    """For the cells that PyTorch has no operator for."""
    x, initial, parameters, attention, batch_sizes = operands
    program = equations.program_of(stack.kind, stack.linear_before_reset, stack.convention)
    sizes = [x.shape[1]] * len(x) if batch_sizes is None else batch_sizes.tolist()
    places, count, x = x.shape[:-1], len(parameters) // stack.sweeps, x.flatten(0, -2)
    scores = None if attention is None else attention.reshape(-1, 1).to(x.dtype)
    finals: list[list[Tensor]] = []
    for _ in range(stack.num_layers):
        outputs = []
        for direction in range(stack.directions):
            sweep = len(finals)
            own = parameters[sweep * count : (sweep + 1) * count]
            states = [state[sweep].to(x.dtype) for state in initial]
            y, *states = _sweep(stack, program, Operands(x, states, own, scores), sizes, direction)
            outputs.append(y)
            finals.append(states)
        x = torch.cat(outputs, -1)
    if kinds.is_custom(stack.kind):  # what the cell does not read has zero gradients, not none
        x = x + torch.cat([tensor[:0].flatten() for tensor in (*initial, *parameters)]).sum()
    return [torch.unflatten(x, 0, places), *[torch.stack(parts) for parts in zip(*finals)]]


def _sweep(
    stack: Stack, program: Program, operands: Operands, sizes: list[int], direction: int
) -> list[Tensor]:
    """One layer in one direction, on sequences that hold `sizes[step]` rows of each step."""
    x, states, parameters, scores, _ = operands
    w_ih, w_hh, *others = parameters
    b_ih, b_hh = others[:2] if stack.bias else (None, None)
    diagonals = others[2:] if stack.bias else others
    units = stack.hidden_size
    gates = [slice(start, start + units) for start in range(0, len(w_hh), units)]
    recurrent = [(w_hh[rows], None if b_hh is None else b_hh[rows]) for rows in gates]
    vectors = [vector for whole in diagonals for vector in torch.split(whole, units)]
    fixed = {f"diagonal[{index}]": vector for index, vector in enumerate(vectors)}
    from_input = torch.split(linear(x, w_ih, b_ih), sizes)
    attention = [None] * len(sizes) if scores is None else torch.split(scores, sizes)
    steps, ys = list(zip(from_input, attention)), []
    for wx, score in reversed(steps) if direction else steps:
        running = wx.shape[0]
        named = {f"state[{n}]" if n else "h": state[:running] for n, state in enumerate(states)}
        new = equations.step(program, {**fixed, **named, "attention": score}, wx, recurrent)
        states = [torch.cat([part, old[running:]]) for part, old in zip(new, states)]
        ys.append(new[0])
    return [torch.cat(ys[::-1] if direction else ys) if ys else states[0][:0], *states]

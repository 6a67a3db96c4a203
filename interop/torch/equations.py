"""One step of a cell's graph in PyTorch's operators."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitgen.interop.torch import dynamo
from jitgen.interop.torch.stack import Stack, spec_of
from jitgen.runtime.ops.rnn.program import Program, as_program

# Any other operation has the same name in `torch`.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "absolute": torch.abs,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "clip": torch.clamp,
    "divide": operator.truediv,
    "equal": torch.eq,
    "gate_sigmoid": torch.sigmoid,
    "gate_tanh": torch.tanh,
    "invert": operator.invert,
    "less": torch.lt,
    "less_equal": torch.le,
    "multiply": operator.mul,
    "multiply_add": lambda a, b, c: c + a * b,
    "multiply_subtract": lambda a, b, c: c - a * b,
    "negative": operator.neg,
    "not_equal": torch.ne,
    "power": torch.pow,
    "relu": functional.leaky_relu,
    "rint": torch.round,
    "subtract": operator.sub,
    "view": lambda x: torch.ones_like(x).copysign(x),  # `signbit` wants only the sign of the bits
}


@dynamo.constant
def program_of(kind: str, linear_before_reset: bool, convention: str) -> Program:
    stack = Stack(kind, 1, 1, linear_before_reset=linear_before_reset, convention=convention)
    return as_program(spec_of(stack, torch.float32).cell.graph)


def step(
    program: Program,
    variables: Mapping[str, Any],
    from_input: Tensor,
    recurrent: list[tuple[Tensor, Tensor | None]],
) -> list[Tensor]:
    """The next states. `recurrent` holds each gate's rows of `weight_hh` and `bias_hh`."""
    instructions, roots = program
    h, wx = variables["h"], from_input.chunk(len(recurrent), -1)
    values: list[Any] = []
    for op, is_truth, positions, attributes in instructions:
        args, dtype = [values[n] for n in positions], torch.bool if is_truth else h.dtype
        if op == "variable":
            value = variables.get(attributes[0])  # only a product reads x, and that is done
        elif op == "constant":
            value = h.new_full((), attributes[0], dtype=dtype)
        elif op == "astype":
            value = args[0].to(dtype)
        elif op == "input product":
            value = wx[attributes[0]]
        elif op in ("hidden product", "candidate product"):
            value = functional.linear(args[0], *recurrent[attributes[0]])
        else:
            value = (_OPERATIONS[op] if op in _OPERATIONS else getattr(torch, op))(
                *args, *attributes
            )
        values.append(value)
    return [values[root].to(h.dtype).expand_as(h) for root in roots]

"""`jitgen::rnn` and `jitgen::rnn_backward`, and the same pair without the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.stack import Call, Stack
from jitgen.interop.torch.tensors import are_plain, need_gradients

_STACK_SCHEMA = ", ".join(f"{kind.__name__} {name}" for name, kind in Stack.__annotations__.items())


def run(stack: Stack, call: Call) -> list[Tensor]:
    """The output, and then each final state, recorded by autograd if it wants them."""
    tensors = call.differentiable()
    training = need_gradients(tensors)
    if not are_plain(tensors):
        states, parameters = list(call.states), list(call.parameters)
        if not torch.compiler.is_compiling() and torch._C._get_tracing_state():
            # A trace serves every grad mode, and is checked against a second made under no_grad.
            training |= any(p.requires_grad or not isinstance(p, Parameter) for p in parameters)
        results: list[Tensor] = rnn(
            call.input, states, parameters, call.attention, call.batch_sizes, training, *stack
        )
        return results[:-1]
    if training:
        return list(_EagerRnn.apply(stack, call, *tensors))  # type: ignore[no-untyped-call]
    return passes.forward(passes.weights_of(stack, call.parameters), call)


def _keeps_workspace(call: Call, training: bool) -> bool:
    """A float16 layer runs with gradients enabled, and refuses only the backward pass."""
    return training and call.parameters[0].dtype != torch.float16


def _forward(stack: Stack, call: Call, training: bool, *, repeatable: bool) -> list[Tensor]:
    """The output, each final state, and the workspace."""
    weights = passes.weights_of(stack, call.parameters)
    if not _keeps_workspace(call, training):
        return [*passes.forward(weights, call), torch.empty(0, dtype=torch.uint8)]
    workspace = passes.new_workspace(stack, call)
    if repeatable:  # the kernels leave gaps, and an operator's results must not vary
        workspace.zero_()
    return [*passes.forward(weights, call, workspace), workspace]


def _remember(ctx: Any, stack: Stack, call: Call, results: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(results[-1], call.batch_sizes, *call.parameters)
    ctx.stack, ctx.output_shape = stack, results[0].shape
    ctx.input_gradient, ctx.given_states = call.input.requires_grad, len(call.states)


def _gradients(
    ctx: Any, d_output: Tensor | None, d_finals: Sequence[Tensor | None]
) -> tuple[Tensor | None, list[Tensor], list[Tensor], Tensor | None]:
    """Of the input, the given states, the parameters and the attention."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "jitgen's recurrent layers have no double backward, which create_graph=True asks for; "
            "use torch.nn's own layer for gradients of gradients"
        )
    workspace, batch_sizes, *parameters = ctx.saved_tensors
    if d_output is None:
        d_output = parameters[0].new_zeros(ctx.output_shape[-1]).expand(ctx.output_shape)
    arguments = workspace, parameters, batch_sizes, d_output, list(d_finals), ctx.input_gradient
    if are_plain([workspace, d_output, *d_finals]) and _has_storage([d_output, *d_finals]):
        d_input, *rest = passes.backward(ctx.stack, *arguments)
    else:
        d_input, *rest = rnn_backward(*arguments, *ctx.stack)
    d_attention = rest.pop() if ctx.stack.kind == "augru" else None
    d_states, d_parameters = rest[: ctx.given_states], rest[len(d_finals) :]
    return d_input if ctx.input_gradient else None, d_states, d_parameters, d_attention


def _has_storage(gradients: Sequence[Tensor | None]) -> bool:
    """Those of `is_grads_batched=True` look like ordinary tensors, but have none."""
    return all(gradient is None or torch._C._has_storage(gradient) for gradient in gradients)


class _EagerRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, call: Call, *_tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(stack, call, training=True, repeatable=False)
        _remember(ctx, stack, call, results)
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_input, d_states, d_parameters, d_attention = _gradients(ctx, gradients[0], gradients[1:])
        return None, None, d_input, *d_states, *d_parameters, d_attention


def _operator(name: str, tensors: str) -> Callable[[Callable[..., Any]], Any]:
    schema = f"({tensors}, {_STACK_SCHEMA}) -> Tensor[]"
    return torch.library.custom_op(name, mutates_args=(), device_types="cpu", schema=schema)


def _parsed(arguments: Sequence[Any]) -> tuple[Stack, Call, bool]:
    count = len(Call._fields)
    return Stack(*arguments[count + 1 :]), Call(*arguments[:count]), arguments[count]


@_operator(
    "jitgen::rnn",
    "Tensor input, Tensor[] states, Tensor[] parameters, Tensor? attention, Tensor? batch_sizes, "
    "bool training",
)
def rnn(*arguments: Any) -> list[Tensor]:
    return _forward(*_parsed(arguments), repeatable=True)


@_operator(
    "jitgen::rnn_backward",
    "Tensor workspace, Tensor[] parameters, Tensor? batch_sizes, Tensor d_output, "
    "Tensor?[] d_finals, bool input_gradient",
)
def rnn_backward(*arguments: Any) -> list[Tensor]:
    count = len(Stack._fields)
    return passes.backward(Stack(*arguments[-count:]), *arguments[:-count])


def _fake_states(
    stack: Stack, sequence: Tensor, packed: bool, known: Sequence[Tensor | None]
) -> list[Tensor]:
    shaped = [t for t in known if t is not None] if packed else [sequence]
    rows = shaped[0].shape[1] if shaped else torch.library.get_ctx().new_dynamic_size()
    sweeps = stack.num_layers * (1 + stack.bidirectional)
    return [sequence.new_empty(sweeps, rows, width) for width in stack.state_widths()]


def _fake_rnn(*arguments: Any) -> list[Tensor]:
    stack, call, training = _parsed(arguments)
    x, dtype = call.input, call.parameters[0].dtype
    slots = x.numel() // stack.input_size if _keeps_workspace(call, training) else 0
    return [
        x.new_empty(*x.shape[:-1], passes.spec_of(stack, dtype).outputs),
        *_fake_states(stack, x, call.batch_sizes is not None, call.states),
        x.new_empty(slots * passes.slot_bytes(stack, dtype), dtype=torch.uint8),
    ]


def _fake_rnn_backward(*arguments: Any) -> list[Tensor]:
    _, parameters, batch_sizes, d_output, d_finals, input_gradient, *options = arguments
    stack, like, places = Stack(*options), d_output.float(), d_output.shape[:-1]
    return [
        like.new_empty((*places, stack.input_size) if input_gradient else 0),
        *_fake_states(stack, like, batch_sizes is not None, d_finals),
        *[like.new_empty(parameter.shape) for parameter in parameters],
        *([like.new_empty(places)] if stack.kind == "augru" else []),
    ]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    stack, call, _ = _parsed(inputs)
    _remember(ctx, stack, call, output)
    ctx.set_materialize_grads(True)  # a packed batch's size is known only from the states


def _backward(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return *_gradients(ctx, gradients[0], gradients[1:-1]), None, None, *[None] * len(ctx.stack)


rnn.register_fake(_fake_rnn)
rnn_backward.register_fake(_fake_rnn_backward)
rnn.register_autograd(_backward, setup_context=_setup_context)

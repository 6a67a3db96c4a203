"""`jitgen::rnn` and `jitgen::rnn_backward`, and the same pair without the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jitgen.interop.torch import fallback, kinds, reference
from jitgen.interop.torch import stack as passes
from jitgen.interop.torch.fallback import Reason
from jitgen.interop.torch.stack import Operands, Stack
from jitgen.interop.torch.tensors import are_plain, need_gradients

# Saved programs name these schemas, so they must never change.
_RNN_SCHEMA = (
    "(Tensor input, Tensor[] states, Tensor[] parameters, Tensor? attention, Tensor? batch_sizes, "
    "bool training, str kind, int input_size, int hidden_size, int num_layers, bool bias, "
    "bool bidirectional, int proj_size, str nonlinearity, bool linear_before_reset, "
    "str convention) -> Tensor[]"
)
_RNN_BACKWARD_SCHEMA = (
    "(Tensor workspace, Tensor[] parameters, Tensor? batch_sizes, Tensor d_output, "
    "Tensor?[] d_finals, bool input_gradient, str kind, int input_size, int hidden_size, "
    "int num_layers, bool bias, bool bidirectional, int proj_size, str nonlinearity, "
    "bool linear_before_reset, str convention) -> Tensor[]"
)
# The last arguments of both.
_OPTIONS = (
    "kind", "input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size",
    "nonlinearity", "linear_before_reset", "convention",
)  # fmt: skip
_HIGH = "high:"  # before the kind, since the schemas have no argument for the precision

_DOUBLE_BACKWARD = Reason("jitgen has no double backward, which create_graph=True asks for")
_BATCHED = Reason("jitgen has no batched gradients")
_NO_WORKSPACE = Reason("it is float16, or was exported without gradients, so it kept no gates")


def run(stack: Stack, operands: Operands) -> list[Tensor]:
    """The output, and then each final state, recorded by autograd if it wants them."""
    tensors = operands.differentiable()
    training = need_gradients(tensors)
    if not are_plain(tensors):
        x, states, parameters, attention, batch_sizes = operands
        if not torch.compiler.is_compiling() and torch._C._get_tracing_state():
            # A trace serves every grad mode, and is checked against a second made under no_grad.
            training |= any(p.requires_grad or not isinstance(p, Parameter) for p in parameters)
        results: list[Tensor] = rnn(
            x, list(states), list(parameters), attention, batch_sizes, training, *_options(stack)
        )
        return results[:-1]
    if training:
        return list(_EagerRnn.apply(stack, operands, *tensors))  # type: ignore[no-untyped-call]
    return passes.forward(passes.weights_of(stack, operands.parameters), operands)


def _options(stack: Stack) -> list[Any]:
    kind = _HIGH + stack.kind if stack.precision == "high" else stack.kind
    return [kind, *[getattr(stack, name) for name in _OPTIONS[1:]]]


def _stack_of(options: Sequence[Any]) -> Stack:
    stack = Stack(**dict(zip(_OPTIONS, options, strict=True)))
    if stack.kind.startswith(_HIGH):
        return stack._replace(kind=stack.kind.removeprefix(_HIGH), precision="high")
    return stack


def _keeps_workspace(operands: Operands, training: bool) -> bool:
    return training and operands.parameters[0].dtype != torch.float16


def _forward(stack: Stack, operands: Operands, training: bool, *, repeatable: bool) -> list[Tensor]:
    """The output, each final state, and the workspace."""
    weights = passes.weights_of(stack, operands.parameters)
    if not _keeps_workspace(operands, training):
        return [*passes.forward(weights, operands), torch.empty(0, dtype=torch.uint8)]
    workspace = passes.new_workspace(stack, operands)
    if repeatable:  # the kernels leave gaps, and an operator's results must not vary
        workspace.zero_()
    return [*passes.forward(weights, operands, workspace), workspace]


def _remember(ctx: Any, stack: Stack, operands: Operands, results: Sequence[Tensor]) -> None:
    """The kernels need the workspace, `batch_sizes` and the parameters; the reference, the rest."""
    x, states, parameters, attention, batch_sizes = operands
    rest = [t.clone() if t is not None and t.is_inference() else t for t in (x, attention, *states)]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(results[-1], batch_sizes, *parameters, *rest)
    ctx.stack, ctx.output_shape, ctx.kernel_tensors = stack, results[0].shape, 2 + len(parameters)
    ctx.input_gradient, ctx.given_states = x.requires_grad, len(states)


def _saved_for_kernels(ctx: Any) -> tuple[list[Any], list[Any] | RuntimeError]:
    """Also the other saved tensors, or the error that says that one was written to since."""
    count = ctx.kernel_tensors
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        if "inplace" not in str(error) or not hasattr(ctx._raw_saved_tensors[0], "unpack"):
            raise
        return [tensor.unpack() for tensor in ctx._raw_saved_tensors[:count]], error
    return list(saved[:count]), list(saved[count:])


def _gradients(ctx: Any, d_results: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Of `Operands.differentiable`."""
    (workspace, batch_sizes, *parameters), others = _saved_for_kernels(ctx)
    plain = are_plain([workspace, *d_results])
    if reason := _reason_for_reference(workspace, d_results, plain):
        if isinstance(others, RuntimeError):
            raise others
        x, attention, *states = others
        operands = Operands(x, states, parameters, attention, batch_sizes)
        fallback.report_backward(kinds.name_of(ctx.stack.kind), reason)
        return reference.gradients(ctx.stack, operands, d_results)
    d_output, *d_finals = d_results
    if d_output is None:
        d_output = parameters[0].new_zeros(ctx.output_shape[-1]).expand(ctx.output_shape)
    arguments = workspace, parameters, batch_sizes, d_output, d_finals, ctx.input_gradient
    if plain:
        d_input, *rest = passes.backward(ctx.stack, *arguments)
    else:
        d_input, *rest = rnn_backward(*arguments, *_options(ctx.stack))
    d_states, d_parameters_and_attention = rest[: ctx.given_states], rest[len(d_finals) :]
    return [d_input if ctx.input_gradient else None, *d_states, *d_parameters_and_attention]


def _reason_for_reference(
    workspace: Tensor, d_results: Sequence[Tensor | None], plain: bool
) -> Reason | None:
    if torch.is_grad_enabled():
        return _DOUBLE_BACKWARD
    if not plain:
        return fallback.context_reason()
    # Those of `is_grads_batched=True` look like ordinary tensors, but have no storage.
    if not all(d is None or torch._C._has_storage(d) for d in d_results):
        return _BATCHED
    if not workspace.numel() and any(d is not None and d.numel() for d in d_results[:1]):
        return _NO_WORKSPACE
    return None


class _EagerRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, operands: Operands, *_: Tensor) -> tuple[Tensor, ...]:
        results = _forward(stack, operands, training=True, repeatable=False)
        _remember(ctx, stack, operands, results)
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, d_results)


def _parsed(arguments: Sequence[Any]) -> tuple[Stack, Operands, bool]:
    x, states, parameters, attention, batch_sizes, training, *options = arguments
    return _stack_of(options), Operands(x, states, parameters, attention, batch_sizes), training


@torch.library.custom_op("jitgen::rnn", mutates_args=(), device_types="cpu", schema=_RNN_SCHEMA)
def rnn(*arguments: Any) -> list[Tensor]:
    return _forward(*_parsed(arguments), repeatable=True)


@torch.library.custom_op(
    "jitgen::rnn_backward", mutates_args=(), device_types="cpu", schema=_RNN_BACKWARD_SCHEMA
)
def rnn_backward(*arguments: Any) -> list[Tensor]:
    return passes.backward(_stack_of(arguments[-len(_OPTIONS) :]), *arguments[: -len(_OPTIONS)])


def _fake_states(
    stack: Stack, sequence: Tensor, packed: bool, known: Sequence[Tensor | None]
) -> list[Tensor]:
    shaped = [t for t in known if t is not None] if packed else [sequence]
    rows = shaped[0].shape[1] if shaped else torch.library.get_ctx().new_dynamic_size()
    return [sequence.new_empty(stack.sweeps, rows, width) for width in stack.state_widths()]


def _fake_rnn(*arguments: Any) -> list[Tensor]:
    stack, operands, training = _parsed(arguments)
    x, dtype = operands.input, operands.parameters[0].dtype
    slots = x.numel() // stack.input_size if _keeps_workspace(operands, training) else 0
    return [
        x.new_empty(*x.shape[:-1], passes.spec_of(stack, dtype).outputs),
        *_fake_states(stack, x, operands.batch_sizes is not None, operands.states),
        x.new_empty(slots * passes.slot_bytes(stack, dtype), dtype=torch.uint8),
    ]


def _fake_rnn_backward(*arguments: Any) -> list[Tensor]:
    _, parameters, batch_sizes, d_output, d_finals, input_gradient, *options = arguments
    stack, like, places = _stack_of(options), d_output.float(), d_output.shape[:-1]
    return [
        like.new_empty((*places, stack.input_size) if input_gradient else 0),
        *_fake_states(stack, like, batch_sizes is not None, d_finals),
        *[like.new_empty(parameter.shape) for parameter in parameters],
        *([like.new_empty(places)] if stack.kind == "augru" else []),
    ]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    stack, operands, _ = _parsed(inputs)
    _remember(ctx, stack, operands, output)
    ctx.set_materialize_grads(True)  # a packed batch's size is known only from the states


def _backward(ctx: Any, d_outputs: Sequence[Tensor | None]) -> tuple[Any, ...]:
    d_input, *rest = _gradients(ctx, d_outputs[:-1])
    d_attention = rest.pop() if ctx.stack.kind == "augru" else None
    d_states, d_parameters = rest[: ctx.given_states], rest[ctx.given_states :]
    return d_input, d_states, d_parameters, d_attention, None, None, *[None] * len(_OPTIONS)


rnn.register_fake(_fake_rnn)
rnn_backward.register_fake(_fake_rnn_backward)
rnn.register_autograd(_backward, setup_context=_setup_context)

"""The stateless core: weights and arrays in; outputs and a workspace out.

Layers, PyTorch's operators and ONNX nodes all wrap `forward` and `backward`.
"""

from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen import _setup_lock
from jitgen.dtypes import BF16, F32, DType
from jitgen.runtime.machine import arrays, dispatch
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, address
from jitgen.runtime.machine.launch import run_once
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.machine.tracing import describing
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.rnn import inputs, sweep
from jitgen.runtime.ops.rnn.inputs import Layout, States
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.sweep import Operands, SequenceAt
from jitgen.runtime.ops.rnn.weights import Weights


class Gradients(NamedTuple):
    """Float32 arrays, each shaped like what it is the gradient of."""

    input: Any
    hx: Any
    attention: Array | None
    params: dict[str, Array]


def workspace_bytes(spec: Spec, slots: int) -> int:
    """What training keeps of `slots` (steps times rows) inputs. It does not depend on the ISA."""
    return slots * sweep.record_offsets(spec)[-1]


def forward(
    weights: Weights,
    x: ArrayLike,
    hx: States = None,
    lengths: ArrayLike | None = None,
    attention: ArrayLike | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    layout: Layout | None = None,
) -> tuple[Array, Any]:
    """Return `y` and `h_n`. A `workspace` of `workspace_bytes` is filled for `backward`.

    `h_n` has y's float type, but for a `quantized_state`.
    An `unpadded_layout` takes the place of `lengths`, for x, y and attention without padding.
    """
    spec, x = weights.spec, real_array("x", x)
    if layout is None:
        layout = inputs.layout_of(spec, x)
    else:
        inputs.shaped("x", x, layout.shape(spec.cell.inputs))
    source, target = inputs.sequence_types(spec, x.dtype)
    order = inputs.row_order(layout, lengths)
    states = [*map(order.sort, inputs.fresh_states("hx", spec, layout, hx, weights.parameters))]
    scores = inputs.checked_attention(spec, layout, attention)
    shape = layout.shape(spec.outputs)
    plain_out = None if out is None else inputs.checked_out(out, shape, target)
    if workspace is not None:
        _check_workspace(spec, workspace, order)

    written = F32 if spec.sums_after(spec.layers - 1) else target  # a sum is rounded once
    y = plain_out if written == target and _can_write(plain_out, x, scores) else None
    y = arrays.aligned_empty(shape, NUMPY_TYPES[written]) if y is None else y
    if order.has_padding:
        y[...] = 0 if written.is_float else _converted(weights, np.zeros(1, np.float32), target)
    if order.slots:
        x = inputs.dense_rows(x, source)
        operands = Operands(
            SequenceAt.of(layout, x),
            source,
            sweep.outputs_in(spec, SequenceAt.of(layout, y), written, spec.layers - 1),
            written,
            [*map(address, states)],
            SequenceAt.of(layout, scores),
            () if workspace is None else sweep.records_in(spec, address(workspace), order.slots),
        )
        with Steps() as steps, describing((x, *states)):
            sweep.run_stack(steps, weights, order, operands)
    if written != target:
        y = _converted(weights, y, target)
    if plain_out is not None and y is not plain_out:
        plain_out[...] = y
    state_type = NUMPY_TYPES[target if target.is_float else F32]
    h_n = layout.caller_states(spec, [order.unsort(state) for state in states], state_type)
    if spec.quantized_state:
        h_n = (
            (quantized_h(weights, h_n[0]), *h_n[1:])
            if len(states) > 1
            else quantized_h(weights, h_n)
        )
    return y if out is None else out, h_n


def backward(
    weights: Weights,
    workspace: Array,
    layout: Layout,
    lengths: ArrayLike | None,
    dy: ArrayLike | None,
    d_h_n: States = None,
    *,
    input_gradient: bool = True,
) -> Gradients:
    """The gradients of a `forward` call with this workspace, which is left as it is."""
    spec, backprop = weights.spec, _backprop()
    check_trainable(spec)
    d_finals = None if d_h_n is None else tuple(inputs.fresh_states("d_h_n", spec, layout, d_h_n))
    tables = weights.transposed(dispatch.target(), input_gradient)
    rest = workspace, tables.addresses, input_gradient
    is_plain = lengths is None and layout.batch_sizes is None and type(dy) is np.ndarray
    if is_plain and (results := backprop.launch(spec).run(layout[:4], dy, d_finals, *rest)):
        return Gradients(*results)

    order = inputs.row_order(layout, lengths)
    _check_workspace(spec, workspace, order)
    shape = layout.shape(spec.outputs)
    if dy is None:
        dy = np.broadcast_to(np.zeros(spec.outputs, np.float32), shape)
    dy = inputs.dense_rows(inputs.shaped("dy", dy, shape), F32)
    d_finals = d_finals and tuple(map(order.sort, d_finals))
    plan = partial(backprop.plan, spec, layout, order)
    dx, d_states, d_attention, params = run_once(plan, dy, d_finals, *rest)
    d_hx = layout.caller_states(spec, [*map(order.unsort, d_states)], NUMPY_TYPES[F32])
    return Gradients(dx, d_hx, d_attention, params)


@cache
def _backprop() -> ModuleType:
    """Inference need not wait for its imports."""
    with _setup_lock:
        from jitgen.runtime.ops.rnn import backprop
    return backprop


def check_trainable(spec: Spec) -> None:
    if spec.cell.weights not in (F32, BF16):
        raise TypeError(
            f"a {spec.cell.weights.numpy_name} layer is for inference; "
            "gradients need dtype 'float32' or 'bfloat16'"
        )


def _check_workspace(spec: Spec, workspace: Array, order: RowOrder) -> None:
    check_trainable(spec)
    needed = workspace_bytes(spec, order.slots)
    if workspace.nbytes < needed or not workspace.flags.c_contiguous:
        raise ValueError(f"workspace must be {needed} contiguous bytes; got {workspace.nbytes}")


def _can_write(out: Array | None, *read: Array | None) -> bool:
    """Whether the kernels can write straight into `out`."""
    if out is None or not (out.flags.c_contiguous and out.flags.aligned):
        return False
    return not any(array is not None and np.may_share_memory(out, array) for array in read)


def _converted(weights: Weights, y: Array, dtype: DType) -> Array:
    if dtype.is_float:
        return y.astype(NUMPY_TYPES[dtype])
    return _quantized(weights, y, weights.spec.layers - 1)


def quantized_h(weights: Weights, h: Array) -> Array:
    """An int8 layer's final `h`, with each layer's part on that layer's state scale."""
    parts = enumerate(np.split(h, weights.spec.layers))
    return np.concatenate([_quantized(weights, part, layer) for layer, part in parts])


def _quantized(weights: Weights, values: Array, layer: int) -> Array:
    dtype = weights.spec.activations
    assert dtype is not None
    scale, shift = weights.parameters[f"hidden_quantization_l{layer}"]
    codes: Array = np.clip(np.rint(np.nan_to_num(values * scale + shift)), *dtype.limits)
    return codes.astype(NUMPY_TYPES[dtype])

"""oneDNN's ways to run each case. Weights are packed, and outputs allocated, once."""

import contextlib
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from jitgen.benchmarks.cases import (
    PARAMETERS,
    Array,
    Arrays,
    Case,
    Convolution,
    Recurrent,
    Reduction,
    aligned_copy,
    aligned_zeros,
)
from jitgen.benchmarks.libraries import Job
from jitgen.benchmarks.libraries import onednn_api as dnnl
from jitgen.benchmarks.libraries.onednn_api import DIFF, Arg, Handle, Memory, Primitive

version = dnnl.version

# For each cell: the primitive, and oneDNN's gates as positions among PyTorch's. Each of these
# orders is its own inverse.
_CELLS = {
    "LSTM": ("lstm", [0, 1, 2, 3]),
    "GRU": ("lbr_gru", [1, 0, 2]),
    "AUGRU": ("lbr_augru", [1, 0, 2]),
}
# The order in which each cell's constructors take their descriptors.
_WEIGHTS = (Arg.WEIGHTS, Arg.WEIGHTS_ITER)
_SIGNATURES = {
    "LSTM": (
        *(Arg.SRC, Arg.SRC_ITER, Arg.SRC_ITER_C),
        *(*_WEIGHTS, Arg.PEEPHOLE, Arg.PROJECTION, Arg.BIAS),
        *(Arg.DST, Arg.DST_ITER, Arg.DST_ITER_C),
    ),
    "GRU": (Arg.SRC, Arg.SRC_ITER, *_WEIGHTS, Arg.BIAS, Arg.DST, Arg.DST_ITER),
    "AUGRU": (Arg.SRC, Arg.SRC_ITER, Arg.ATTENTION, *_WEIGHTS, Arg.BIAS, Arg.DST, Arg.DST_ITER),
}
_ACTIVATION_TYPES = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "int8": np.uint8,
}
# Inputs and states lie within [-1, 1].
_SCALE, _SHIFT = 127.0, 128.0


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    match case:
        case Reduction():
            yield _reduction(case, data["x"])
        case Recurrent(task="inference"):
            with contextlib.suppress(dnnl.UnimplementedError):
                yield _inference(case, data)
        case Recurrent(cell="GRU" | "LSTM" | "AUGRU", task="gradients", dtype="float32"):
            yield _gradients(case, data)
        case Convolution(weight_gradient=False):
            for backward_data in (False, True) if case.transposed else (False,):
                for reordered in (False,) if case.channels_last else (False, True):
                    with contextlib.suppress(dnnl.UnimplementedError):
                        yield _convolution(case, data, backward_data, reordered)


def _in_turn(*steps: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            step()

    return run


def _reduction(case: Reduction, x: Array) -> Job:
    source, target = Memory.of(x), Memory.of(aligned_zeros(case.kept_shape))
    primitive = dnnl.reduction(case.operation, source, target)
    call = primitive.bind({Arg.SRC: source, Arg.DST: target})
    return Job("reduction", call, lambda _: {"y": target.buffer.squeeze(case.axes)})


def _convolution(case: Convolution, data: Arrays, backward_data: bool, reordered: bool) -> Job:
    """A convolution or a deconvolution, which can also be run as a convolution's input gradient.

    If `reordered`, each call converts the data to and from the layout that oneDNN prefers.
    """
    axis = -1 if case.channels_last else 1
    x, y = (
        Memory.of(np.moveaxis(aligned_copy(np.moveaxis(array, 1, axis)), axis, 1))
        for array in (data["x"], np.zeros((case.batch, case.out_channels, *case.out_size), "f4"))
    )
    weight = data["weight"].reshape(case.groups, -1, *case.weight_shape[1:])
    if case.transposed and not backward_data:
        weight = aligned_copy(weight.swapaxes(1, 2))
    weight = weight if case.groups > 1 else weight[0]
    x_layout, y_layout = (
        dnnl.any_layout(memory.buffer.shape, np.float32) if reordered else memory.layout
        for memory in (x, y)
    )
    w_layout = dnnl.any_layout(weight.shape, np.float32)
    # Strides, dilations (0 is dense), and the padding on both sides.
    numbers = case.stride, case.dilation - 1, case.padding, case.padding
    geometry = [dnnl.dims([n] * len(case.size)) for n in numbers]

    def forward(name: str, kind: int, algorithm: int, source: Handle, target: Handle) -> Primitive:
        return Primitive(name, kind, algorithm, source, w_layout, None, target, *geometry, None)

    x_arg: int
    y_arg: int
    if backward_data:
        name, direct = "convolution_backward_data", dnnl.CONVOLUTION_DIRECT
        hint = forward("convolution_forward", dnnl.FORWARD_TRAINING, direct, y_layout, x_layout)
        layouts = (y_layout, w_layout, x_layout)
        primitive = Primitive(name, direct, *layouts, *geometry, hint.descriptor, None)
        x_arg, y_arg = DIFF + Arg.DST, DIFF + Arg.SRC
    else:
        name = "deconvolution_forward" if case.transposed else "convolution_forward"
        direct = dnnl.DECONVOLUTION_DIRECT if case.transposed else dnnl.CONVOLUTION_DIRECT
        primitive = forward(name, dnnl.FORWARD_INFERENCE, direct, x_layout, y_layout)
        x_arg, y_arg = Arg.SRC, Arg.DST

    source, target = (primitive.allocate(x_arg), primitive.allocate(y_arg)) if reordered else (x, y)
    packed = primitive.pack(Arg.WEIGHTS, weight)
    call = primitive.bind({x_arg: source, Arg.WEIGHTS: packed, y_arg: target})
    if reordered:
        call = _in_turn(dnnl.reorder(x, source), call, dnnl.reorder(target, y))
    return Job(name + " between reorders" * reordered, call, lambda _: {"y": y.buffer})


def _recurrent_arrays(case: Recurrent, data: Arrays) -> dict[int, Array]:
    """The forward pass's arguments, in oneDNN's shapes, gate order and types."""
    order = _CELLS[case.cell][1]
    w_ih, w_hh, b_ih, b_hh = (
        data[name].reshape(case.gates, case.units, -1)[order] for name in PARAMETERS
    )
    bias = b_ih + b_hh
    if case.cell != "LSTM":  # The candidate's two biases stay apart, around the reset gate.
        bias = np.concatenate([bias[:2], b_ih[2:], b_hh[2:]])

    def activations(array: Array) -> Array:
        if case.dtype == "int8":
            array = np.rint(array * _SCALE + _SHIFT)
        return aligned_copy(array, _ACTIVATION_TYPES[case.dtype])

    arrays: dict[int, Array] = {
        Arg.SRC: activations(data["x"]),
        Arg.SRC_ITER: activations(data["h"][None]),
        Arg.WEIGHTS: aligned_copy(w_ih.transpose(2, 0, 1)[None, None]),
        Arg.WEIGHTS_ITER: aligned_copy(w_hh.transpose(2, 0, 1)[None, None]),
        Arg.BIAS: aligned_copy(bias.reshape(1, 1, -1, case.units)),
        Arg.DST: activations(np.zeros((case.steps, case.batch, case.units))),
        Arg.DST_ITER: activations(data["h"][None]),
    }
    if case.cell == "LSTM":
        arrays |= {arg: aligned_copy(data["c"][None]) for arg in (Arg.SRC_ITER_C, Arg.DST_ITER_C)}
    if case.cell == "AUGRU":
        arrays[Arg.ATTENTION] = activations(data["attention"][..., None])
    return arrays


def _layouts(case: Recurrent, arrays: dict[int, Array]) -> list[Handle | None]:
    weight_type = np.int8 if case.dtype == "int8" else _ACTIVATION_TYPES[case.dtype]
    layouts = {
        arg: dnnl.any_layout(a.shape, weight_type) if arg in _WEIGHTS else dnnl.layout_of(a)
        for arg, a in arrays.items()
    }
    return [layouts.get(arg) for arg in _SIGNATURES[case.cell]]


def _forward(
    case: Recurrent, arrays: dict[int, Array], kind: int
) -> tuple[Primitive, dict[int, Memory]]:
    attributes = None
    if case.dtype == "int8":
        largest = np.max([np.abs(arrays[arg]).max(axis=(0, 1, 2)) for arg in _WEIGHTS], axis=0)
        # Seven bits, as its guide advises, so that sums cannot saturate without VNNI.
        attributes = dnnl.rnn_quantisation(_SCALE, _SHIFT, (63 / largest).astype(np.float32))
    name = f"{_CELLS[case.cell][0]}_forward"
    primitive = Primitive(name, kind, dnnl.LEFT_TO_RIGHT, *_layouts(case, arrays), 0, attributes)
    return primitive, {
        arg: primitive.pack(arg, array, attributes) if arg in _WEIGHTS else Memory.of(array)
        for arg, array in arrays.items()
    }


def _inference(case: Recurrent, data: Arrays) -> Job:
    if case.dtype == "int8" and case.cell != "LSTM":
        raise dnnl.UnimplementedError("int8 linear-before-reset GRU")
    arrays = _recurrent_arrays(case, data)
    primitive, memories = _forward(case, arrays, dnnl.FORWARD_INFERENCE)

    def read(_: None) -> Arrays:
        y = arrays[Arg.DST].astype(np.float32)
        return {"y": (y - _SHIFT) / _SCALE if case.dtype == "int8" else y}

    return Job("primitive", primitive.bind(memories), read)


def _gradients(case: Recurrent, data: Arrays) -> Job:
    name, order = _CELLS[case.cell]
    arrays = _recurrent_arrays(case, data)
    forward, memories = _forward(case, arrays, dnnl.FORWARD_TRAINING)
    memories[Arg.WORKSPACE] = forward.allocate(Arg.WORKSPACE)
    layouts = _layouts(case, arrays)
    backward = Primitive(
        f"{name}_backward",
        dnnl.BACKWARD,
        dnnl.LEFT_TO_RIGHT,
        *layouts,
        *layouts,  # Each gradient is laid out as its value is.
        dnnl.OVERWRITE_WEIGHT_GRADIENTS,
        forward.descriptor,
        None,
    )
    gradients = {DIFF + arg: backward.allocate(DIFF + arg) for arg in arrays}
    gradients[DIFF + Arg.DST] = Memory.of(data["dy"])
    repacked: dict[int, Memory] = {arg: backward.pack(arg, arrays[arg]) for arg in _WEIGHTS}

    def read(_: None) -> Arrays:
        d = {arg: dnnl.unpack(gradients[DIFF + arg], array.shape) for arg, array in arrays.items()}
        d_weights = (d[arg][0, 0].transpose(1, 2, 0)[order] for arg in _WEIGHTS)
        d_bias = d[Arg.BIAS][0, 0]
        state_order = order if case.cell == "LSTM" else [*order[:2], 3]
        parameters = (*d_weights, d_bias[order], d_bias[state_order])
        result = {n: p.reshape(data[n].shape) for n, p in zip(PARAMETERS, parameters, strict=True)}
        if case.cell == "AUGRU":
            result["d_attention"] = d[Arg.ATTENTION][..., 0]
        return {"y": arrays[Arg.DST], "dx": d[Arg.SRC], **result}

    call = _in_turn(forward.bind(memories), backward.bind(memories | repacked | gradients))
    return Job("forward and backward primitives", call, read)

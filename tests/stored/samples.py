"""A sample of every stored format. The release writes them, so only its public API is used."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import jitgen
from jitgen import Accumulate, Binary, Eltwise
from jitgen.interop import dask as jitgen_dask
from jitgen.interop import torch as jt

STEPS, BATCH, INPUTS, UNITS = 3, 2, 4, 5


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


X = normal(STEPS, BATCH, INPUTS)


def unpickle(path):
    return pickle.loads(path.read_bytes())


def to_pickle(value, path):
    path.write_bytes(pickle.dumps(value))


class Sample(NamedTuple):
    make: Callable[[], Any]
    run: Callable[[Any], Any]  # gives arrays, tensors and plain values, nested in any way
    save: Callable[..., Any] = to_pickle
    load: Callable[..., Any] = unpickle
    suffix: str = ".pickle"


# Recurrent layers


class NamedGRU(jitgen.GRU):
    """A user's subclass."""


def layer(kind, **options):
    return getattr(jitgen, kind)(INPUTS, UNITS, **{"rng": 0} | options)


def attention_for(layer, shape):
    scores = np.linspace(0, 1, np.prod(shape), dtype=np.float32).reshape(shape)
    return {"attention": scores} if isinstance(layer, jitgen.AUGRU) else {}


def run_layer(layer):
    return layer(X, **attention_for(layer, X.shape[:2])), layer.state_dict(), repr(layer)


def subclass_with_attribute():
    gru = NamedGRU(INPUTS, UNITS, rng=0)
    gru.label = "encoder"
    return gru


LAYERS = {
    "rnn": ("RNN", {"bias": False, "reverse": True}),
    "rnn_relu": ("RNN", {"nonlinearity": "relu", "negative_slope": 0.1, "clip": 0.5}),
    "rnn_sigmoid": ("RNN", {"nonlinearity": "sigmoid", "batch_first": True}),
    "lstm": ("LSTM", {"num_layers": 2, "bidirectional": True, "merge": "sum"}),
    "lstm_projected": ("LSTM", {"proj_size": 3, "peephole": True}),
    "gru": ("GRU", {"num_layers": 2, "bidirectional": True, "mix_directions": False}),
    "gru_reset_first": ("GRU", {"linear_before_reset": False}),
    "augru": ("AUGRU", {}),
    "augru_dien": ("AUGRU", {"convention": "dien", "linear_before_reset": False}),
    "lstm_bfloat16": ("LSTM", {"dtype": "bfloat16"}),
    "gru_float16": ("GRU", {"dtype": "float16"}),
    "rnn_int8": ("RNN", {"dtype": "int8"}),
}
QUANTIZED = {
    "gru": ("GRU", {"bidirectional": True}, {"calibration_input": X}),
    "lstm": (
        "LSTM",
        {"proj_size": 3, "peephole": True},
        {"scale": 50.0, "activations": "int8", "per_channel": False, "quantized_output": True},
    ),
}


def quantized(kind, options, quantization):
    return layer(kind, **options).quantize(**quantization)


def save_state_dict(layer, path):
    np.savez(path, **layer.state_dict())


def load_state_dict(kind, options, path):
    loaded = layer(kind, **options, rng=1)
    loaded.load_state_dict(path)
    return loaded


def layer_samples():
    for name, (kind, options) in LAYERS.items():
        yield f"layer_{name}", Sample(partial(layer, kind, **options), run_layer)
    yield "layer_subclass", Sample(subclass_with_attribute, lambda g: (run_layer(g), g.label))
    for name, (kind, options, quantization) in QUANTIZED.items():
        make = partial(quantized, kind, options, quantization)
        load = partial(load_state_dict, kind, options | {"dtype": "int8"})
        yield f"layer_{name}_int8", Sample(make, run_layer)
        yield f"state_dict_{name}_int8", Sample(make, run_layer, save_state_dict, load, ".npz")
    kind, options = LAYERS["lstm_bfloat16"]
    make, load = partial(layer, kind, **options), partial(load_state_dict, kind, options)
    yield "state_dict_bfloat16", Sample(make, run_layer, save_state_dict, load, ".npz")


# Streams


def used_stream(layer):
    step = layer.stream(BATCH)
    step(X[0], **attention_for(layer, (BATCH,)))
    return step


def run_stream(step, **attention):
    before, outputs = step.state, [step(frame, **attention) for frame in X]
    step.reset(rows=[1])
    return before, outputs, step.state


def layer_holding_its_stream():
    gru = layer("GRU")
    gru.step = used_stream(gru)
    gru.step.label = "left channel"
    return gru


def run_held_stream(gru):
    """The stream still follows the layer's weights."""
    gru.load_state_dict(layer("GRU", rng=1).state_dict())
    return run_stream(gru.step), gru.step.label


def stream_samples():
    def of(name, **more):
        kind, options = LAYERS[name]
        return lambda: used_stream(layer(kind, **options | more))

    yield "stream_lstm", Sample(of("lstm_projected", num_layers=2), run_stream)
    yield "stream_batch_first", Sample(of("rnn_sigmoid"), run_stream)
    yield "stream_bfloat16", Sample(of("lstm_bfloat16"), run_stream)
    yield "stream_int8", Sample(of("rnn_int8"), run_stream)
    yield "stream_augru", Sample(of("augru"), partial(run_stream, attention=[0.2, 0.7]))
    yield "stream_in_its_layer", Sample(layer_holding_its_stream, run_held_stream)


# Convolution and Dask


def convolution_samples():
    post_ops = [
        Binary("mul", normal(6, 1, 1)),
        Eltwise("relu", 0.1),
        Eltwise("clip", -1, 2),
        Eltwise("gelu"),
        Accumulate(0.5),
    ]
    options = (2, 1), [(1, 0), 1], (1, 0), 2, (1, 2)
    yield "conv_post_ops", Sample(
        lambda: jitgen.ConvTranspose(normal(4, 3, 3, 2), normal(6), *options, post_ops=post_ops),
        lambda conv: conv(normal(1, 4, 3, 3), out=normal(1, 6, 7, 3)),
    )  # fmt: skip
    weight = (30 * normal(4, 3, 3)).astype(np.int8)
    quantization = {"scale": [0.01, 0.02, 0.03], "out_dtype": "int8", "channels_last": True}
    yield "conv_int8", Sample(
        lambda: jitgen.ConvTranspose(weight, stride=2, **quantization),
        lambda conv: conv(np.arange(20, dtype=np.uint8).reshape(5, 4)),
    )  # fmt: skip
    half = partial(normal, dtype=ml_dtypes.bfloat16)
    yield "conv_bfloat16", Sample(
        lambda: jitgen.ConvTranspose(half(2, 3, 2, 2, 2)), lambda conv: conv(half(2, 2, 2, 2))
    )  # fmt: skip


def dask_reductions():
    chunks = da.from_array(normal(6, 4), chunks=(4, 3))
    names = "sum", "mean", "prod", "max", "min", "vector_norm"
    return [getattr(jitgen_dask, name)(chunks, axis=0) for name in names]


def compute(arrays):
    return [array.compute(scheduler="synchronous") for array in arrays]


# PyTorch


class ScaledGRU(nn.GRU):
    """A user's subclass."""

    gain = 2.0


class Model(nn.Module):
    """A module of every kind that `accelerate` swaps."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(INPUTS, UNITS, nonlinearity="relu", bias=False, batch_first=True)
        self.lstm = nn.LSTM(INPUTS, UNITS, bidirectional=True, proj_size=3)
        self.gru, self.subclass = nn.GRU(INPUTS, UNITS), ScaledGRU(INPUTS, UNITS)
        self.augru = jt.AUGRU(INPUTS, UNITS, linear_before_reset=False, convention="dien")
        cells = nn.RNNCell, nn.GRUCell, nn.LSTMCell
        self.cells = nn.ModuleList(cell(INPUTS, UNITS) for cell in cells)
        convolutions = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
        self.convolutions = nn.ModuleList(conv(BATCH, 4, 2, 2, groups=2) for conv in convolutions)

    def forward(self, x):
        outputs = [self.rnn(x), self.lstm(x), self.gru(x), self.subclass(x)[0] * self.subclass.gain]
        outputs.append(self.augru(x, None, x[..., 0].sigmoid()))
        outputs += [cell(x[0]) for cell in self.cells]
        for conv in self.convolutions:
            outputs.append(conv(x))
            x = x[..., None]
        return torch.cat([output.flatten() for output in tree_leaves(outputs)])


def swapped():
    torch.manual_seed(0)
    return jt.accelerate(Model())


def with_packed_weights():
    model = jt.keep_packed_weights(swapped().eval())
    run_inference(model)
    return model


def run_inference(model):
    with torch.no_grad():
        return model(torch.tensor(X))


def run_training(model):
    x = torch.tensor(X, requires_grad=True)
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), x)


def run_module(model):
    with jitgen.trace() as kernels:
        y = run_inference(model)
    assert kernels
    return y, [type(module).__name__ for module in model.modules()]


def torch_samples():
    def example():
        return (torch.tensor(X),)

    whole = torch.save, partial(torch.load, weights_only=False), ".pt"
    yield "torch_modules", Sample(swapped, lambda m: (run_module(m), run_training(m)), *whole)
    yield "torch_packed_weights", Sample(with_packed_weights, run_module)
    yield "torch_traced", Sample(
        lambda: torch.jit.trace(swapped(), example(), check_trace=False),
        lambda program: (run_inference(program), run_training(program)),
        torch.jit.save, torch.jit.load, ".pt",
    )  # fmt: skip
    yield "torch_exported", Sample(
        lambda: torch.export.export(swapped(), example()),
        lambda program: run_inference(program.module()),
        torch.export.save, torch.export.load, ".pt2",
    )  # fmt: skip


SAMPLES = dict(
    [
        *layer_samples(),
        *stream_samples(),
        *convolution_samples(),
        *torch_samples(),
        ("dask_graph", Sample(dask_reductions, compute)),
    ]
)


def outputs_of(sample, value):
    leaves = tree_leaves(sample.run(value))
    return [np.asarray(leaf.detach() if torch.is_tensor(leaf) else leaf) for leaf in leaves]


def write(folder):
    folder.mkdir()
    for name, sample in SAMPLES.items():
        value = sample.make()
        sample.save(value, folder / (name + sample.suffix))
        to_pickle(outputs_of(sample, value), folder / f"{name}.outputs")

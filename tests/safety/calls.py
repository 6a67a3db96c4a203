"""A random valid call of every public operator, all in one form."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import jitgen
from jitgen import Accumulate, Binary, Eltwise


class Call(NamedTuple):
    function: Callable
    arguments: dict  # all by keyword
    takes_out: bool = True

    def __call__(self, **changes):
        return self.function(**self.arguments | changes)


def arrays_in(result):
    """The arrays of a nested result, in order."""
    if isinstance(result, dict):
        result = tuple(result.values())
    if isinstance(result, tuple):
        return [array for part in result for array in arrays_in(part)]
    return [] if result is None else [np.asarray(result)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def values(rng, *shape, dtype="float32"):
    """Small whole numbers, which every dtype holds, and whose sums are exact in any order."""
    return rng.integers(0, 3, shape).astype(dtype)


def reduction(rng):
    name = pick(rng, "sum", "mean", "prod", "max", "min", "vector_norm")
    shape = pick(rng, (), (1,), (67,), (5, 33), (40, 3), (3, 1, 17), (2, 3, 4, 5), (301, 517))
    axis = tuple(int(axis) for axis in np.flatnonzero(rng.random(len(shape)) < 0.6))
    a = values(rng, *shape, dtype=pick(rng, "float32", "float32", "float64", "float16", "int8"))
    arguments = {"a": a, "axis": axis, "keepdims": pick(rng, False, True), "out_dtype": None}
    if name == "vector_norm":
        arguments["ord"] = pick(rng, 1, 2, np.inf)
    elif name != "mean":
        arguments["initial"] = pick(rng, None, 1)
    if name in ("sum", "mean", "prod"):
        arguments["dtype"] = None
    if name == "prod":
        a[a == 2] = 1
    return Call(getattr(jitgen, name), arguments)


def fused_reduction(rng):
    def call(a, operand, alpha, scale, out=None):
        chain = [Binary("add", operand), Eltwise("relu", alpha)]
        return jitgen.sum(a, 1, out=out, post_ops=chain + [Accumulate(scale)] * (out is not None))

    rows, columns = pick(rng, (3, 19), (70, 130))
    operand = values(rng, *pick(rng, (), (columns,), (rows, 1), (rows, columns)))
    a = values(rng, rows, 21, columns)
    return Call(call, {"a": a, "operand": operand, "alpha": 0.5, "scale": 0})


@cache
def layer_named(name):
    both = {"bidirectional": True, "rng": 0}
    return {
        "rnn": lambda: jitgen.RNN(9, 9, rng=0),
        "lstm": lambda: jitgen.LSTM(7, 130, batch_first=True, proj_size=21, peephole=True, rng=0),
        "gru": lambda: jitgen.GRU(19, 19, 2, merge="sum", **both),
        "augru": lambda: jitgen.AUGRU(5, 18, linear_before_reset=False, dtype="bfloat16", rng=0),
        "int8": lambda: jitgen.GRU(11, 35, rng=0).quantize(scale=50.0, shift=100.0),
    }[name]()


def _sequence_arguments(rng, layer):
    steps, rows = pick(rng, 0, 1, 2, 9, 9), pick(rng, 0, 1, 1, 3, 50, None)
    batch = () if rows is None else (rows,)
    leading = (*batch, steps) if layer.batch_first else (steps, *batch)
    sweeps, lstm = layer.num_layers * (1 + layer.bidirectional), isinstance(layer, jitgen.LSTM)
    width = layer.proj_size if lstm else layer.hidden_size
    h = values(rng, sweeps, *batch, width)
    arguments = {
        "x": values(rng, *leading, layer.input_size),
        "hx": (h, values(rng, sweeps, *batch, layer.hidden_size)) if lstm else h,
        "lengths": pick(rng, None, rng.integers(0, steps + 1, batch or 1)),
        "attention": values(rng, *leading) if isinstance(layer, jitgen.AUGRU) else None,
    }
    return arguments, values(rng, *leading, width)


def recurrent(rng):
    layer = layer_named(pick(rng, "rnn", "lstm", "gru", "augru", "int8"))
    return Call(layer, _sequence_arguments(rng, layer)[0])


def gradients(rng):
    def call(dy, d_h_n, **arguments):
        outputs, pullback = layer.vjp(**arguments)
        return outputs, pullback(dy, d_h_n)

    layer = layer_named(pick(rng, "rnn", "lstm", "gru", "augru"))
    arguments, dy = _sequence_arguments(rng, layer)
    arguments |= {"dy": dy, "d_h_n": arguments["hx"], "recompute": pick(rng, False, True)}
    return Call(call, arguments, takes_out=False)


def stream(rng):
    def call(batch, state, x, attention, rows):
        step = layer.stream(batch)
        step.state = state
        first = step(x, attention)
        step.reset(rows)
        return first, step(x, attention), step.state

    name, batch = pick(rng, "rnn", "lstm", "augru", "int8"), pick(rng, 1, 2, 13)
    layer = layer_named(name)
    arguments = {
        "batch": batch,
        "state": layer.stream(batch).state,
        "x": values(rng, batch, layer.input_size),
        "attention": values(rng, batch) if name == "augru" else None,
        "rows": [0],
    }
    return Call(call, arguments, takes_out=False)


def new_layer(rng):
    def call(weight_ih_l0, calibration_input, **options):
        layer = jitgen.RNN(**options)
        layer.load_state_dict(layer.state_dict() | {"weight_ih_l0": weight_ih_l0})
        return layer.quantize(calibration_input)(calibration_input)

    arguments = {"input_size": 9, "hidden_size": 9, "num_layers": 1, "clip": None, "rng": 0}
    arguments |= {"merge": "concat", "dtype": "float32", "nonlinearity": "tanh", "bias": True}
    arguments |= {"weight_ih_l0": values(rng, 9, 9), "calibration_input": values(rng, 4, 2, 9)}
    return Call(call, arguments | {"negative_slope": 0.0}, takes_out=False)


def postgemm(rng):
    rows, units = pick(rng, 0, 1, 5, 2100), pick(rng, 1, 37)
    arguments = {name: values(rng, rows, units) for name in ("grid", "h_prev", "d_layer", "d_iter")}
    arguments["gates"], arguments["tail"] = values(rng, rows, 3, units), "auto"
    arguments["attention"] = pick(rng, None, values(rng, rows))
    return Call(jitgen.gru_lbr_bwd_postgemm, arguments, takes_out=False)


def _convolution_arguments(rng):
    groups, depth, columns, rank, last = pick(
        rng, (1, 5, 19, 2, True), (19, 1, 1, 1, False), (1, 9, 3, 2, False), (2, 3, 2, 3, True)
    )
    size = rng.integers(2, (3000, 50, 6)[rank - 1] if rng.random() < 0.3 else 6, rank).tolist()
    channels = groups * depth
    return {
        "x": values(rng, pick(rng, 1, 2), *([*size, channels] if last else [channels, *size])),
        "weight": values(rng, channels, columns, *[3] * rank),
        "stride": pick(rng, 1, 2),
        "padding": pick(rng, 0, 1),
        "dilation": pick(rng, 1, 1, 2),
        "groups": groups,
        "channels_last": last,
    }


def convolution(rng):
    def by_layer(x, out=None, **arguments):
        return jitgen.ConvTranspose(**arguments)(x, out)

    arguments = _convolution_arguments(rng)
    bias = values(rng, arguments["weight"].shape[1] * arguments["groups"])
    arguments |= {"bias": bias, "output_padding": 0, "scale": None, "out_dtype": None}
    return Call(pick(rng, jitgen.conv_transpose, by_layer), arguments | {"post_ops": ()})


def forward_convolution(rng):
    def by_layer(x, out=None, **arguments):
        return jitgen.Conv(**arguments)(x, out)

    arguments = _convolution_arguments(rng)
    rank, (channels, _, *kernel) = arguments["x"].ndim - 2, arguments["weight"].shape
    arguments["weight"] = values(
        rng, 6 * arguments["groups"], channels // arguments["groups"], *kernel
    )
    arguments |= {"padding": [2] * rank, "padding_mode": pick(rng, "zeros", "replicate")}
    return Call(pick(rng, jitgen.conv, by_layer), arguments | {"algorithm": "auto", "pre_ops": ()})


def backward_weights(rng):
    arguments = dict(forward_convolution(rng).arguments)
    arguments["grad_output"] = jitgen.conv(**arguments)
    arguments["weight_shape"] = arguments.pop("weight").shape
    del arguments["pre_ops"]
    return Call(jitgen.conv_backward_weights, arguments, takes_out=False)


def fused_convolution(rng):
    def call(x, weight, operand, out=None):
        chain = [Binary("mul", operand)] + [Accumulate(0)] * (out is not None)
        return jitgen.conv_transpose(x, weight, stride=2, post_ops=chain, out=out)

    length = pick(rng, 1, 18, 900)
    operand = values(rng, *pick(rng, (), (7, 1), (2, 7, 2 * length)))
    x, weight = values(rng, 2, 4, length), values(rng, 4, 7, 2)
    return Call(call, {"x": x, "weight": weight, "operand": operand})


def backward_data(rng):
    arguments = _convolution_arguments(rng)
    arguments["input_shape"] = jitgen.conv_transpose(**arguments).shape
    arguments["grad_output"] = arguments.pop("x")
    return Call(jitgen.conv_backward_data, arguments, takes_out=False)


def trans(rng):
    shape = pick(rng, (0, 3, 5), (1, 1, 5), (4, 7, 19), (150, 120, 19))
    pads = rng.integers(0, 3, (2, 2)).tolist()
    arguments = {"d_out": values(rng, *shape), "block": pick(rng, 3, 16), "pads": pads}
    return Call(
        jitgen.conv_bwd_trans, arguments | {"columns": pick(rng, None, (1, 1), (0, 1))}, False
    )


@jitgen.elementwise
def multiply_add(v, a, b):
    return a * b + a


def statistic(rng):
    shape = pick(rng, (0, 5), (35,), (40, 3), (3, 1, 9), (301, 517))
    mask = values(rng, *[pick(rng, 1, size) for size in shape]) > 0
    # Whole numbers, whose sums do not depend on the layout.
    arguments = {"a": np.rint(values(rng, *shape) * 8), "axis": pick(rng, 0, -1), "where": mask}
    return Call(partial(jitgen.nansum, keepdims=True), arguments)


def elementwise(rng):
    shape = pick(rng, (), (0,), (35,), (4, 17), (3, 1, 9), (301, 517))
    other = [pick(rng, 1, size) for size in shape[pick(rng, 0, 1) :]]
    arguments = {"a": values(rng, *shape), "b": values(rng, *other)}
    return Call(lambda a, b, out=None: multiply_add(a, b, out=out), arguments)


OPERATORS = [
    reduction,
    fused_reduction,
    recurrent,
    gradients,
    stream,
    new_layer,
    postgemm,
    convolution,
    forward_convolution,
    backward_weights,
    fused_convolution,
    backward_data,
    trans,
    elementwise,
    statistic,
]


def assert_same(found, expected):
    for one, other in zip(arrays_in(found), arrays_in(expected), strict=True):
        assert one.shape == other.shape
        np.testing.assert_array_equal(one.astype(np.float64), other.astype(np.float64))

"""jitgen's way to run each case: the public API, allocating its results."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import jitgen
from jitgen.benchmarks.cases import (
    PARAMETERS,
    Arrays,
    Case,
    Convolution,
    Fused,
    Model,
    Network,
    PostGemm,
    RaggedSums,
    Recurrent,
    Reduction,
    Staging,
    Statistic,
    aligned_copy,
    numbered,
)
from jitgen.benchmarks.libraries import Job

_HALF_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def version() -> str:
    return jitgen.__version__


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    match case:
        case Fused():
            yield Job("function", partial(jitgen.jit(case.function), *data.values()), numbered)
        case Statistic():
            yield Job("function", partial(getattr(jitgen, case.operation), data["x"], case.axis))
        case RaggedSums():
            pieces = case.pieces(data)
            yield Job(
                "a call each", lambda: [*map(jitgen.sum, pieces)], lambda y: {"y": np.array(y)}
            )
        case Reduction():
            yield Job("function", partial(getattr(jitgen, case.operation), data["x"], case.axes))
        case Recurrent(task="step"):
            yield _training_step(case, data)
        case Recurrent():
            yield from _recurrent(case, data)
        case Network():
            from jitgen.benchmarks.networks import network_step
            from jitgen.interop.torch import accelerate

            yield network_step("accelerate", case, data, partial(accelerate, convolutions=True))
        case Convolution(weight_gradient=True):
            arrays = data["x"], case.weight_shape, data["dy"]
            options = case.stride, case.padding, case.dilation, case.groups
            yield Job("function", partial(jitgen.conv_backward_weights, *arrays, *options))
        case Convolution():
            yield _convolution(case, data)
        case PostGemm():
            yield Job(
                "function",
                partial(jitgen.gru_lbr_bwd_postgemm, *data.values()),
                lambda r: {name: getattr(r, name) for name in ("d_gates", "d_cell", "d_h_prev")},
            )
        case Staging():
            pads = ((case.padding, case.padding), (case.padding, case.padding))
            yield Job("function", partial(jitgen.conv_bwd_trans, data["d_out"], case.block, pads))
        case Model():
            yield _model(case, data, threads)


@jitgen.cell(gates=2)
def _light_gru(wx: Any, uh: Any, h: Any) -> Any:
    u = 1 / (1 + np.exp(-(wx[0] + uh[0])))
    return u * h + (1 - u) * np.maximum(wx[1] + uh[1], 0)


def _training_step(case: Recurrent, data: Arrays) -> Job:
    from jitgen.benchmarks.libraries.with_torch import stock_module, training_step
    from jitgen.interop import torch as modules

    if case.cell == "LiGRU":
        variant, module = "Recurrent", modules.Recurrent(_light_gru, case.input_size, case.units)
    else:
        variant, module = "accelerate", stock_module(case)
    return training_step(variant, case, data, modules.accelerate(module, precision=case.precision))


def _recurrent(case: Recurrent, data: Arrays) -> Iterator[Job]:
    dtype = case.dtype if case.dtype in _HALF_TYPES else "float32"
    custom = case.cell == "LiGRU"
    kind: Any = partial(jitgen.Recurrent, _light_gru) if custom else getattr(jitgen, case.cell)
    layer = kind(case.input_size, case.units, dtype=dtype, precision=case.precision)
    layer.load_state_dict({name: data[name] for name in PARAMETERS})
    x, h = (aligned_copy(data[name], _HALF_TYPES.get(case.dtype)) for name in ("x", "h"))
    hx = (h, data["c"]) if case.cell == "LSTM" else h
    options = {"attention": data["attention"]} if case.cell == "AUGRU" else {}
    if case.dtype == "int8":
        layer = layer.quantize(x, hx, **options)

    def gradients() -> tuple[Any, Any]:
        (y, _), pullback = layer.vjp(x, hx, **options)
        return y, pullback(data["dy"])

    def read_gradients(result: tuple[Any, Any]) -> Arrays:
        y, g = result
        return {"y": y, "dx": g.input, "d_attention": g.attention, **g.params}

    if case.task == "gradients":
        yield Job("vjp", gradients, read_gradients)
        return
    yield Job("layer", partial(layer, x, hx, **options), lambda result: {"y": result[0]})
    if case.steps == 1 and not options:
        step = layer.stream(batch=case.batch)
        yield Job("stream", partial(step, x[0]), lambda y: {"y": y[None]})


def _convolution(case: Convolution, data: Arrays) -> Job:
    layer = (jitgen.ConvTranspose if case.transposed else jitgen.Conv)(
        data["weight"],
        stride=case.stride,
        padding=case.padding,
        dilation=case.dilation,
        groups=case.groups,
        channels_last=case.channels_last,
    )
    axis = -1 if case.channels_last else 1
    x = aligned_copy(np.moveaxis(data["x"], 1, axis))
    return Job("layer", partial(layer, x), lambda y: {"y": np.moveaxis(y, axis, 1)})


def _model(case: Model, data: Arrays, threads: int) -> Job:
    from jitgen.benchmarks.libraries.with_onnxruntime import model_job, session_options
    from jitgen.interop.onnx import InferenceSession

    session = InferenceSession(case.path, session_options(threads), precision=case.precision)
    return model_job(f"took {len(session.jitgen_nodes)} of the model's nodes", session, data)

"""PyTorch's ways to run each case, eager, in TorchScript for a loop, and compiled for a formula."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import grad

from jitgen.benchmarks.cases import (
    PARAMETERS,
    Array,
    Arrays,
    Case,
    Convolution,
    Fused,
    Network,
    RaggedSums,
    Recurrent,
    Reduction,
    numbered,
)
from jitgen.benchmarks.formulas import in_library
from jitgen.benchmarks.libraries import Job
from jitgen.benchmarks.networks import network_step


def version() -> str:
    return str(torch.__version__).partition("+")[0]


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    torch.set_num_threads(threads)
    match case:
        case Fused():
            names = {name: getattr(torch, name, None) for name in case.function.__code__.co_names}
            function = in_library(case.function, SimpleNamespace(**names | {"nanstd": _nanstd}))
            tensors = map(torch.from_numpy, data.values())
            yield Job("torch.compile", partial(torch.compile(function), *tensors), numbered)
        case RaggedSums():
            pieces = [*map(torch.from_numpy, case.pieces(data))]
            yield Job(
                "a call each", lambda: [*map(torch.sum, pieces)], lambda y: {"y": np.array(y)}
            )
        case Reduction():
            method = "amax" if case.operation == "max" else case.operation
            call = partial(getattr(torch.from_numpy(data["x"]), method), case.axes)
            yield Job("method", call, _read_y)
        case Recurrent(cell="GRU" | "LSTM", task="inference"):
            yield from _inference(case, data)
        case Recurrent(cell="GRU" | "LSTM", task="gradients"):
            yield _gradients(case, data)
        case Recurrent(cell="LiGRU", task="gradients"):
            yield _loop_gradients("loop", _light_gru, data)
            yield _loop_gradients("TorchScript", torch.jit.script(_light_gru), data)
        case Recurrent(cell="GRU" | "LSTM", task="step"):
            yield training_step("stock", case, data, stock_module(case))
        case Recurrent(cell="LiGRU", task="step"):
            yield training_step("loop", case, data, _LoopModule(_light_gru, data))
            scripted = _LoopModule(torch.jit.script(_light_gru), data)
            yield training_step("TorchScript", case, data, scripted)
        case Network():
            yield network_step("stock", case, data)
        case Convolution(weight_gradient=True):
            function = getattr(grad, f"conv{len(case.size)}d_weight")
            x, dy = map(torch.from_numpy, data.values())
            options = case.stride, case.padding, case.dilation, case.groups
            yield Job("function", partial(function, x, case.weight_shape, dy, *options), _read_y)
        case Convolution():
            yield from _convolution(case, data)


def _nanstd(x: torch.Tensor, axis: int) -> torch.Tensor:
    return (x - x.nanmean(axis, keepdim=True)).square().nanmean(axis).sqrt()


def _array(tensor: torch.Tensor) -> Array:
    return tensor.detach().double().numpy()


def _read_y(y: torch.Tensor) -> Arrays:
    return {"y": _array(y)}


def stock_module(case: Recurrent, kind: str = "") -> Any:
    """`torch.nn.GRU` or `LSTM`, or its `Cell` kind."""
    return getattr(torch.nn, case.cell + kind)(case.input_size, case.units)


def _loaded(module: Any, data: Arrays) -> Any:
    weights = (torch.from_numpy(data[name]) for name in PARAMETERS)
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
    return module


def _state(case: Recurrent, data: Arrays, convert: Callable[[torch.Tensor], Any]) -> Any:
    states = tuple(convert(torch.from_numpy(data[name])) for name in case.states)
    return states if case.cell == "LSTM" else states[0]


def _inference(case: Recurrent, data: Arrays) -> Iterator[Job]:
    dtype = torch.float32 if case.dtype == "int8" else getattr(torch, case.dtype)

    def frozen(kind: str) -> Any:
        module = _loaded(stock_module(case, kind), data).to(dtype).eval().requires_grad_(False)
        if case.dtype == "int8":
            quantize: Any = torch.ao.quantization.quantize_dynamic
            return quantize(torch.nn.Sequential(module))[0]
        return module

    def run(module: Any, x: torch.Tensor, hx: Any) -> Any:
        with torch.inference_mode():
            return module(x, hx)

    x = torch.from_numpy(data["x"]).to(dtype)
    hx = _state(case, data, lambda state: state.to(dtype))
    layer = Job("layer", partial(run, frozen(""), x, hx), lambda result: _read_y(result[0]))
    yield layer
    if case.cell == "LSTM" and case.dtype != "int8":
        yield _without_onednn(layer)
    if case.steps == 1:
        hx = _state(case, data, lambda state: state[0].to(dtype))
        yield Job(
            "cell",
            partial(frozen("Cell"), x[0], hx),
            lambda state: _read_y((state[0] if case.cell == "LSTM" else state)[None]),
        )


def _without_onednn(job: Job) -> Job:
    """PyTorch hands LSTMs to oneDNN and repacks the weights each call, which may not pay."""
    backend: Any = torch.backends.mkldnn

    def call() -> Any:
        backend.enabled = False
        try:
            return job.call()
        finally:
            backend.enabled = True

    return replace(job, variant=f"{job.variant} without oneDNN", call=call)


def _gradients(case: Recurrent, data: Arrays) -> Job:
    dtype = getattr(torch, case.dtype)
    module = _loaded(stock_module(case), data).to(dtype)
    x, dy = (torch.from_numpy(data[name]).to(dtype) for name in ("x", "dy"))
    hx = _state(case, data, lambda state: state.to(dtype, copy=True))
    leaves = (x.requires_grad_(), *(getattr(module, name) for name in PARAMETERS))

    def call() -> tuple[torch.Tensor, ...]:
        y, _ = module(x, hx)
        return y, *torch.autograd.grad(y, leaves, dy)

    return Job("autograd", call, _read_gradients)


def _read_gradients(result: tuple[torch.Tensor, ...]) -> Arrays:
    return dict(zip(("y", "dx", *PARAMETERS), map(_array, result), strict=True))


def _light_gru(h: torch.Tensor, leaves: list[torch.Tensor]) -> torch.Tensor:
    x, w_ih, w_hh, b_ih, b_hh = leaves
    outputs = []
    for from_input in torch.nn.functional.linear(x, w_ih, b_ih + b_hh).unbind():
        z_u, z_o = torch.addmm(from_input, h, w_hh.t()).chunk(2, 1)
        h = torch.lerp(torch.relu(z_o), h, torch.sigmoid(z_u))
        outputs.append(h)
    return torch.stack(outputs)


def _loop_gradients(variant: str, layer: Callable[..., torch.Tensor], data: Arrays) -> Job:
    leaves = [torch.from_numpy(data[name]).requires_grad_() for name in ("x", *PARAMETERS)]
    h, dy = torch.from_numpy(data["h"][0]), torch.from_numpy(data["dy"])

    def call() -> tuple[torch.Tensor, ...]:
        y = layer(h, leaves)
        return y, *torch.autograd.grad(y, leaves, dy)

    return Job(variant, call, _read_gradients)


class _LoopModule(torch.nn.Module):
    def __init__(self, loop: Callable[..., torch.Tensor], data: Arrays) -> None:
        super().__init__()
        self._loop = loop
        for name in PARAMETERS:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(data[name].shape)))

    def forward(self, x: torch.Tensor, hx: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = self._loop(hx[0], [x, *self.parameters()])
        return y, y[-1:]


def training_step(variant: str, case: Recurrent, data: Arrays, module: Any) -> Job:
    """Forward, loss, backward and optimiser, from the case's weights."""
    layer = _loaded(module, data)
    optimiser = torch.optim.Adam(layer.parameters(), lr=1e-4, fused=True)
    x, target = torch.from_numpy(data["x"]), torch.from_numpy(data["target"])
    hx = _state(case, data, torch.clone)

    def call() -> Any:
        optimiser.zero_grad()
        y, _ = layer(x, hx)
        loss: Any = torch.nn.functional.mse_loss(y, target)
        loss.backward()
        optimiser.step()
        return y

    def read(y: torch.Tensor) -> Arrays:
        return _read_y(y) | {name: _array(getattr(layer, name).grad) for name in PARAMETERS}

    return Job(variant, call, read)


def _convolution(case: Convolution, data: Arrays) -> Iterator[Job]:
    def job(variant: str, x: torch.Tensor, weight: torch.Tensor, padding: list[int]) -> Job:
        name = f"conv{'_transpose' * case.transposed}{len(padding)}d"
        options = {"dilation": case.dilation, "groups": case.groups}
        function = getattr(torch.nn.functional, name)
        call = partial(function, x, weight, None, case.stride, padding, **options)
        shape = (case.batch, case.out_channels, *case.out_size)
        return Job(variant, call, lambda y: _read_y(y.reshape(shape)))

    x, weight = torch.from_numpy(data["x"]), torch.from_numpy(data["weight"])
    padding = [case.padding] * len(case.size)
    yield job("channels-first", x, weight, padding)
    if case.channels_last:
        if len(case.size) == 1:  # Only images and volumes have a channels-last format.
            x, weight, padding = x.unsqueeze(2), weight.unsqueeze(2), [0, *padding]
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        x, weight = (tensor.contiguous(memory_format=layout) for tensor in (x, weight))
        yield job("channels-last", x, weight, padding)

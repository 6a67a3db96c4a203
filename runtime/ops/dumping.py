"""The kernels that a call would run, on any ISA level and host, found by planning the call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgen.asm.program import Program
from jitgen.dtypes import dtype_named
from jitgen.isa import Isa
from jitgen.runtime.machine import dispatch, tracing
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array

Shape = tuple[int, ...]


def kernels_of(call: Callable[[], object], isa: Isa) -> list[Program]:
    """Each once, in order. None is run, so whatever the call returns or keeps is garbage."""
    dry = dispatch.using(dispatch.Target(isa, dry=True))
    with dry, tracing.trace() as programs, np.errstate(all="ignore"):
        call()
    return list(dict.fromkeys(programs))


def example_call(name: str, shape: Shape, **options: Any) -> Callable[[], object]:
    """A call of the public operator behind one of `catalog.KERNELS`, with that entry's options."""
    if name in ("gru", "lstm", "rnn", "augru"):
        return _recurrent(name, shape, **options)
    if name in ("conv", "conv-transpose", "conv-backward-weights"):
        return _convolution(name, shape, **options)
    builders: dict[str, Callable[..., Callable[[], object]]] = {
        "gru-lbr-bwd": _postgemm,
        "conv-bwd-trans": _trans,
        "reduce": _reduction,
    }
    return builders[name](shape, **options)


def layer_call(layer: Any, shape: Shape, backward: bool) -> Callable[[], object]:
    _check_rank(shape, [2], "STEPSxBATCH")
    x = _zeros((*shape, layer.input_size))
    scores = {"attention": _zeros(shape)} if hasattr(layer, "convention") else {}
    if backward:
        return lambda: (taken := layer.vjp(x, **scores))[1](taken[0][0])
    return partial(layer, x, **scores)


def _zeros(shape: Shape, dtype: str = "f32") -> Array:
    return np.zeros(shape, NUMPY_TYPES[dtype_named(dtype)])  # whose pages are never touched


def _check_rank(shape: Shape, ranks: Sequence[int], form: str) -> None:
    if len(shape) not in ranks:
        raise ValueError(f"--shape must be {form}; got {'x'.join(map(str, shape))}")


def _postgemm(
    shape: Shape, hidden: int, dtype: str, attention: bool, tail: str
) -> Callable[[], object]:
    from jitgen.runtime.ops.postgemm import gru_lbr_bwd_postgemm

    _check_rank(shape, [1], "BATCH")
    gates, scores = _zeros((*shape, 3, hidden), dtype), _zeros(shape) if attention else None
    state, gradient = _zeros((*shape, hidden), dtype), _zeros((*shape, hidden))
    return partial(gru_lbr_bwd_postgemm, gates, state, state, gradient, gradient, scores, tail=tail)


def _trans(shape: Shape, channels: int, block: int, dtype: str) -> Callable[[], object]:
    from jitgen.runtime.ops.conv.trans import conv_bwd_trans

    _check_rank(shape, [2], "HEIGHTxWIDTH")
    return partial(conv_bwd_trans, _zeros((*shape, channels), dtype), block)


def _reduction(
    shape: Shape, operation: str, dtype: str, layout: str, axes: str
) -> Callable[[], object]:
    from jitgen.runtime.ops.reduce import api

    try:
        over = tuple(map(int, axes.split(","))) if axes else (-(layout == "rows"),)
    except ValueError:
        raise ValueError(f"--axes must be integers, such as 0,2; got {axes!r}") from None
    return partial(getattr(api, operation), _zeros(shape, dtype), over)


def _convolution(
    name: str,
    shape: Shape,
    inputs: int,
    outputs: int,
    groups: int,
    dtype: str,
    layout: str,
    kernel: int,
    stride: int,
    padding: int,
    dilation: int,
    precision: str,
    **_chosen_by_the_planner: object,
) -> Callable[[], object]:
    from jitgen.runtime.ops.conv import api
    from jitgen.runtime.ops.conv.weight_gradient import conv_backward_weights

    _check_rank(shape, [2, 3, 4], "BATCHxLENGTH, with up to three sizes after the batch")
    last, (batch, *size) = layout == "last", shape
    channels = (
        (groups * inputs, outputs) if name == "conv-transpose" else (groups * outputs, inputs)
    )
    weight = _zeros((*channels, *[kernel] * len(size)), "s8" if dtype == "u8" else dtype)
    x = _zeros((batch, *size, groups * inputs) if last else (batch, groups * inputs, *size), dtype)
    given: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    given |= {"groups": groups, "channels_last": last, "precision": precision}
    if name != "conv-backward-weights":
        return partial(api.conv if name == "conv" else api.conv_transpose, x, weight, **given)
    reach = [(n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for n in size]
    result = (batch, *reach, channels[0]) if last else (batch, channels[0], *reach)
    return partial(conv_backward_weights, x, weight.shape, _zeros(result, dtype), **given)


def _recurrent(
    name: str, shape: Shape, inputs: int, hidden: int, dtype: str, backward: bool, **options: Any
) -> Callable[[], object]:
    from jitgen.runtime.ops.rnn import layers

    del options["team"]  # the thread count decides
    renamed = {"projection": "proj_size", "attention": "convention"}
    given = {renamed.get(option, option): value for option, value in options.items()}
    if "reset_first" in given:
        given["linear_before_reset"] = not given.pop("reset_first")
    layer = getattr(layers, name.upper())(inputs, hidden, dtype=_zeros((), dtype).dtype, **given)
    return layer_call(layer, shape, backward)

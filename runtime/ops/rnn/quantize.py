"""Making int8 parameters from float ones: `q = saturate(round(scale * x + shift))`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import F32, S8, DType
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.rnn import core, inputs
from jitgen.runtime.ops.rnn.spec import Spec, suffix
from jitgen.runtime.ops.rnn.weights import Weights

FORMAT_VERSION = 1
_MATRICES = ("weight_ih", "weight_hh", "weight_hr")

WeightScales = ArrayLike | Mapping[str, ArrayLike] | None
Range = tuple[float, float]
UNIT_RANGE = (-1.0, 1.0)


def quantized_spec(spec: Spec, activations: DType, output: bool, state: bool) -> Spec:
    cell = spec.cell._replace(weights=S8)
    return spec._replace(
        cell=cell, activations=activations, quantized_output=output, quantized_state=state
    )


def operand_names(spec: Spec) -> list[str]:
    """The keys that hold `[scale, shift]`. Both directions of a layer share them."""
    operands = ["input", "hidden"] + ["projection"] * bool(spec.cell.projection)
    return [f"{name}_quantization_l{layer}" for layer in range(spec.layers) for name in operands]


def stored_form(spec: Spec, quantized_state: bool) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shape and type of each entry of an int8 layer's state dict."""
    form: dict[str, tuple[tuple[int, ...], type]] = {}
    for name, shape in spec.parameter_shapes().items():
        form[name] = shape, np.int8 if name.startswith(_MATRICES) else np.float32
        if name.startswith(_MATRICES):
            form[f"{name}_scale"] = shape[:1], np.float32
    form |= dict.fromkeys(operand_names(spec), ((2,), np.float32))
    flags = ["activations_signed", "quantized_output", "format_version"]
    flags += ["quantized_state"] * quantized_state  # if it is left out, jitgen 0.1.0 reads the rest
    return form | dict.fromkeys(flags, ((), np.int64))


def check_scales(parameters: Mapping[str, Array]) -> None:
    for name, values in parameters.items():
        scales = values if name.endswith("_scale") else values[:1] if "_quant" in name else None
        if scales is not None and not (np.isfinite(values).all() and (scales > 0).all()):
            raise ValueError(f"{name} must be finite, and scales positive; got {values}")


def covering(bounds: Range, activations: DType) -> tuple[float, float]:
    """The scale and shift that span a range. The shift is whole, so that zero is exact."""
    low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
    scale = float(np.float32(255 / max(high - low, 1e-30) if high > low else 1.0))
    return scale, activations.limits[0] + round(-low * scale)


def chosen_scales(spec: Spec, given: WeightScales) -> dict[str, Array]:
    """A scale for each row of the matrices that the caller has chosen them for."""
    rows = {n: s[0] for n, s in spec.parameter_shapes().items() if n.startswith(_MATRICES)}
    if given is None:
        return {}
    if isinstance(given, Mapping):
        labelled = {name: (f"weight_scales[{name!r}]", value) for name, value in given.items()}
    else:
        shared = real_array("weight_scales", given)
        names = [name for name in rows if not (shared.ndim and name.startswith("weight_hr"))]
        labelled = dict.fromkeys(names, ("weight_scales", shared))
    chosen = {}
    for name, (label, value) in labelled.items():
        if name not in rows:
            raise ValueError(f"weight_scales may name {', '.join(rows)}; got {name!r}")
        with np.errstate(over="ignore"):
            scales = real_array(label, value).astype(np.float32)
        if scales.shape not in ((), (rows[name],)):
            raise ValueError(
                f"{label} must be a number or have shape ({rows[name]},); got {scales.shape}"
            )
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"{label} must be positive and finite in float32; got {value!r}")
        chosen[name] = np.broadcast_to(scales, rows[name])
    return chosen


def quantized_parameters(
    spec: Spec,
    parameters: Mapping[str, Array],
    operands: Mapping[str, tuple[float, float]],
    *,
    per_channel: bool,
    weight_scales: Mapping[str, Array] | None = None,
) -> dict[str, Array]:
    """The state dict of the int8 layer `spec`."""
    result = {}
    for name, values in parameters.items():
        result[name] = values = values.astype(np.float32)
        if name.startswith(_MATRICES):
            if not np.isfinite(values).all():
                raise ValueError(f"{name} holds NaN or infinity, which int8 cannot")
            largest = np.abs(values).max(axis=1)
            largest = largest if per_channel else np.full_like(largest, largest.max())
            scales = np.float32(127) / np.where(largest > 1e-30, largest, np.float32(1))
            scales = (weight_scales or {}).get(name, scales)
            with np.errstate(over="ignore"):
                result[name] = np.rint(values * scales[:, None]).clip(*S8.limits).astype(np.int8)
            result[f"{name}_scale"] = scales
    result |= {name: np.array(operands[name], np.float32) for name in operand_names(spec)}
    result["activations_signed"] = np.array(spec.activations == S8, np.int64)
    result["quantized_output"] = np.array(spec.quantized_output, np.int64)
    if spec.quantized_state:
        result["quantized_state"] = np.array(1, np.int64)
    result["format_version"] = np.array(FORMAT_VERSION, np.int64)
    return result


def observed_ranges(
    weights: Weights,
    x: ArrayLike,
    hx: inputs.States,
    lengths: ArrayLike | None,
    attention: ArrayLike | None,
) -> dict[str, Range]:
    """Run the float stack a sweep at a time, and note the range of each product's operand."""
    spec, x = weights.spec, real_array("calibration_input", x)
    layout = inputs.layout_of(spec, x, "calibration_input")
    lengths = inputs.checked_lengths(layout, lengths)
    states = inputs.fresh_states("hx", spec, layout, hx)
    if (attention := inputs.checked_attention(spec, layout, attention)) is not None:
        attention = layout.time_major(attention)
    running = np.arange(layout.steps)[:, None] < (layout.steps if lengths is None else lengths)
    sources = [layout.time_major(inputs.dense_rows(x, F32))] * spec.directions
    running = np.broadcast_to(running, sources[0].shape[:2])
    if not running.any() or not np.isfinite(sources[0][running]).all():
        raise ValueError("calibration_input must have at least one step, and be finite")
    time_major = inputs.Layout(layout.steps, layout.rows, batched=True, batch_first=False)
    ranges = dict.fromkeys(operand_names(spec), UNIT_RANGE)  # a projection reads o * tanh(c)
    for layer in range(spec.layers):
        outputs, seen = [], []
        for direction, source in enumerate(sources):
            start = [state[[layer * spec.directions + direction]] for state in states]
            sweep = _one_sweep(weights, layer, direction)
            initial = time_major.caller_states(spec, start, start[0].dtype)
            y, _ = core.forward(sweep, source, initial, lengths, attention)
            outputs.append(y)
            seen += [y, start[0]]
        merged = sum(outputs[1:], outputs[0]) if spec.merge == "sum" else np.dstack(outputs)
        ranges[f"input_quantization_l{layer}"] = _range([source[running] for source in sources])
        ranges[f"hidden_quantization_l{layer}"] = _range([*seen, merged])
        sources = [merged] * spec.directions if spec.mix_directions else outputs
    return ranges


def _one_sweep(weights: Weights, layer: int, direction: int) -> Weights:
    whole = weights.spec
    spec = Spec(whole.cell_of(layer), bias=whole.bias, reverse=whole.runs_backward(direction))
    names = {n: n.removesuffix("_l0") + suffix(layer, direction) for n in spec.parameter_shapes()}
    return Weights(spec, {name: weights.parameters[source] for name, source in names.items()})


def _range(parts: list[Array]) -> Range:
    return min(float(part.min()) for part in parts), max(float(part.max()) for part in parts)

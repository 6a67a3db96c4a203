"""Reading stored parameters: a PyTorch state dict, a mapping of arrays or an `.npz` file."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitgen import _setup_lock
from jitgen.dtypes import BF16, S8, U8
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.rnn import quantize
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.weights import Weights

StateDict = Mapping[str, Any] | str | os.PathLike[str]


def load(spec: Spec, stored: StateDict) -> Weights:
    """Checked copies of the parameters. Every fault is named at once."""
    if isinstance(stored, str | os.PathLike):
        stored = _read_npz(stored)
    if not isinstance(stored, Mapping):
        raise TypeError(f"arrays must map names to arrays; got {type(stored).__name__}")
    if spec.layers == spec.directions == 1 and "weight_ih" in stored:
        stored = _named_as_a_layer(stored)
    dtype: Any = NUMPY_TYPES[spec.cell.weights]
    form: Mapping[str, tuple[tuple[int, ...], Any]]
    if spec.activations:
        form = quantize.stored_form(spec, "quantized_state" in stored)
        if (version := stored.get("format_version", 1)) != quantize.FORMAT_VERSION:
            raise ValueError(f"format_version is {version}; this jitgen reads version 1")
    elif "format_version" in stored:
        raise ValueError("these are an int8 layer's parameters; load them with dtype='int8'")
    else:
        form = {name: (shape, dtype) for name, shape in spec.parameter_shapes().items()}

    given = {name: _as_array(name, stored[name]) for name in form if name in stored}
    faults = [f"{name} is missing" for name in form if name not in stored]
    faults += [f"{name} is not a parameter of this layer" for name in stored if name not in form]
    for name, array in given.items():
        shape, dtype = form[name]
        if array.shape != shape:
            faults.append(f"{name} must have shape {shape}, not {array.shape}")
        elif dtype == np.int8 and array.dtype != dtype:
            faults.append(f"{name} must be int8, not {array.dtype}")
    if faults:
        raise ValueError("cannot load the state dict: " + "; ".join(faults))

    parameters = {name: np.array(array, form[name][1], order="C") for name, array in given.items()}
    if spec.activations:
        quantize.check_scales(parameters)
        activations = S8 if parameters["activations_signed"] else U8
        output, state = (bool(parameters.get(f"quantized_{part}")) for part in ("output", "state"))
        spec = quantize.quantized_spec(spec, activations, output, state)
    return Weights(spec, parameters)


def _named_as_a_layer(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A PyTorch Cell module's names lack the layer's number. One given both ways stays a fault."""
    unnumbered = {"weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_ch"}
    renamed = {name: f"{name}_l0" for name in unnumbered if f"{name}_l0" not in stored}
    return {renamed.get(name, name): value for name, value in stored.items()}


def _read_npz(path: str | os.PathLike[str]) -> dict[str, Array]:
    with _setup_lock:
        import zipfile  # slow, and seldom needed

    with open(path, "rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except (zipfile.BadZipFile, EOFError) as error:
            raise ValueError(f"{os.fspath(path)} is not an .npz file: {error}") from None


def _as_array(name: str, value: Any) -> Array:
    if hasattr(value, "detach"):  # a PyTorch tensor, which NumPy cannot read in bfloat16
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray) and value.dtype == np.dtype("V2"):  # bfloat16 in an .npz
        value = value.view(NUMPY_TYPES[BF16])
    return real_array(name, value)

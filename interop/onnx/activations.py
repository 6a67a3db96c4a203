"""The `activations` of a recurrent node, with their alphas and betas."""

import math

from jitgen.interop.onnx.nodes import NodeInfo, Unsupported
from jitgen.runtime.ops.ort.cells import Activation

# The defaults of the alpha and the beta that each function takes. None is one that must be given:
# ONNX Runtime would take zero, which is not what the standard says.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "affine": (None, None),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (None, None),
    "thresholdedrelu": (None,),
} | dict.fromkeys(["relu", "sigmoid", "softplus", "softsign", "tanh"], ())
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_LISTS = "activation_alpha", "activation_beta"


def activations_of(node: NodeInfo, directions: int) -> list[tuple[Activation, ...]]:
    """For each direction. A function takes the next alpha or beta only if it has one."""
    count = len(_DEFAULTS[node.op_type])
    names = node.attributes.get("activations") or _DEFAULTS[node.op_type] * directions
    if node.op_type == "RNN" and len(names) == 2:  # its default lists two even for one direction
        names = names[:directions]
    if len(names) != count * directions or not all(name.lower() in _PARAMETERS for name in names):
        raise Unsupported(f"activations={names}")
    given, found = {key: iter(node.attributes.get(key, ())) for key in _LISTS}, []
    for name in names:
        parameters = []
        for key, default in zip(_LISTS, _PARAMETERS[name.lower()]):
            if (value := next(given[key], default)) is None or not math.isfinite(value):
                raise Unsupported(f"{name} without a finite {key}")
            parameters.append(value)
        found.append(Activation(name.lower(), tuple(parameters)))
    return [tuple(found[start : start + count]) for start in range(0, len(found), count)]

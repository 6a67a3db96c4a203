"""The public names and signatures of whichever jitgen is imported, as plain values."""

import importlib
import inspect
import json

import numpy as np

import jitgen

MODULES = [
    "jitgen",
    "jitgen.generator",
    "jitgen.interop.dask",
    "jitgen.interop.onnx",
    "jitgen.interop.torch",
]
_OPERATORS = "add sub mul truediv and or xor lshift rshift"
_SPECIAL_METHODS = {
    *(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")),
    *(f"__{name}__" for name in ["neg", "abs", "invert", "lt", "le", "gt", "ge"]),
    *(f"__{name}__" for name in ["call", "enter", "exit", "getitem"]),
}


def public_objects():
    """What the modules export, and the types that only calls give."""
    objects = {}
    for name in MODULES:
        module = importlib.import_module(name)
        objects |= {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    layer = jitgen.RNN(4, 5)
    with jitgen.trace() as kernels:
        (y, _), pullback = layer.vjp(np.ones((3, 2, 4), np.float32))
    results = {
        "stream": layer.stream(),
        "pullback": pullback,
        "gradients": pullback(y),
        "traced kernel": kernels[0],
        "cache_info": jitgen.cache_info(),
    }
    return objects, {name: type(result) for name, result in results.items()}


def parameters_of(value):
    """`[name, kind, default]` for each, or None for what has no signature."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def members_of(cls, *, inherited):
    """Public attributes, with those of other libraries' base classes if `inherited`."""
    bases = [base for base in cls.__mro__ if inherited or base.__module__.startswith("jitgen")]
    names = {name for base in bases for name in vars(base)}
    return sorted(name for name in names if name[0] != "_" or name in _SPECIAL_METHODS)


def describe(*, inherited):
    exported, returned = public_objects()
    api = {name: parameters_of(value) for name, value in exported.items()}
    for name, value in (exported | returned).items():
        if isinstance(value, type):
            for member in members_of(value, inherited=inherited):
                api[f"{name}.{member}"] = parameters_of(getattr(value, member))
    return api


def write(path):
    path.write_text(json.dumps(describe(inherited=False)))

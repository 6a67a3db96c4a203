"""A new layer's random weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial

import numpy as np

from jitgen import _imported
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.ops.rnn import quantize
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.weights import Weights

# The operating system gives this many numbers in less time than `numpy.random` takes to import.
_FEW_NUMBERS = 2**20


def initial_weights(spec: Spec, rng: np.random.Generator | int | None) -> Weights:
    shapes = spec.parameter_shapes()
    is_small = sum(map(math.prod, shapes.values())) <= _FEW_NUMBERS
    uniform = _from_entropy if rng is None and is_small else _from_generator(rng)
    bound = np.float32(spec.cell.units**-0.5)
    parameters = {name: (2 * uniform(shape) - 1) * bound for name, shape in shapes.items()}
    if spec.activations:
        unit = quantize.covering(quantize.UNIT_RANGE, spec.activations)
        operands = dict.fromkeys(quantize.operand_names(spec), unit)
        return Weights(
            spec, quantize.quantized_parameters(spec, parameters, operands, per_channel=True)
        )
    dtype = NUMPY_TYPES[spec.cell.weights]
    return Weights(spec, {name: p.astype(dtype, copy=False) for name, p in parameters.items()})


def _from_entropy(shape: tuple[int, ...]) -> Array:
    bits = np.frombuffer(os.urandom(2 * math.prod(shape)), np.uint16)
    return bits.reshape(shape) * np.float32(2**-16)


def _from_generator(rng: np.random.Generator | int | None) -> Callable[[tuple[int, ...]], Array]:
    try:
        return partial(_imported("numpy.random", "default_rng")(rng).random, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"rng must be a Generator, a seed from 0 up or None; got {rng!r}"
        ) from None

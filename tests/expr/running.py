"""Running graphs on arrays, and the same graphs in float64 PyTorch."""

import numpy as np
import torch

from jitgen.dtypes import F32
from jitgen.expr.graph import CONSTANT, VARIABLE, ordered
from jitgen.expr.lower import Lowering
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vectors
from tests.asm.building import assembler, finish

TORCH = {
    "fast_maximum": torch.maximum,
    "fast_minimum": torch.minimum,
    "multiply_add": lambda a, b, c: c + a * b,
    "multiply_subtract": lambda a, b, c: c - a * b,
    "equal": torch.eq,
    "invert": torch.logical_not,
    "rint": torch.round,
    "relu": torch.nn.functional.leaky_relu,
    "gate_sigmoid": torch.sigmoid,
    "swish": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "gelu": torch.nn.functional.gelu,
    "power": torch.pow,
    "gate_tanh": torch.tanh,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
}


def evaluate(roots, values, *, overlap=False):
    """Each root's float32 values. `values` has an array of one length for each variable."""
    inputs = np.float32([*values.values()])
    count = inputs.shape[1]
    results = np.empty((len(roots), count), np.float32)
    asm = assembler()
    source, target = Array(asm.args.a, F32), Array(asm.args.b, F32)
    for span in spans(Vectors(asm), asm.args.c):
        loaded = {node: span.load(source.skip(i * count)) for i, node in enumerate(values)}
        lowering = Lowering(span.v, loaded)
        if overlap:
            lowering.overlap(roots)
        for index, root in enumerate(roots):
            span.store(target.skip(index * count), lowering.value(root))
    finish(asm)(inputs, results, count)
    return results


def in_torch(root, tensors):
    known = dict(tensors)
    for node in ordered([root]):
        if node.op == CONSTANT:
            known[node] = torch.tensor(node.attributes[0], dtype=torch.float64)
        elif node.op != VARIABLE:
            function = TORCH.get(node.op) or getattr(torch, node.op)
            known[node] = function(*[known[arg] for arg in node.args], *node.attributes)
    return known[root]

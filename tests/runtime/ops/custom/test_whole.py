"""`jitgen.custom_kernel`, with the generator's public names alone."""

import operator
from typing import NamedTuple

import numpy as np
import pytest

import jitgen
from jitgen.generator import Array, Vectors, spans


class Dot(NamedTuple):
    x: int
    y: int
    count: int
    scale: float
    result: int


@jitgen.custom_kernel(Dot)
def dot(asm, *, interleave=1):
    v, x, y = Vectors(asm), Array(asm.args.x), Array(asm.args.y)
    total = v.zeros()
    for span in spans(v, asm.args.count, interleave=interleave):
        total += span.load(x) * span.load(y)
    total = v.fold(total * v.broadcast(asm.args["scale"]), operator.add)
    total.v.store(asm.args.result.at(), total)


@pytest.mark.parametrize("interleave", [1, 2])
def test_a_dot_product(isa, guard, interleave):
    result = guard(np.zeros(1, np.float32))
    for count in range(40):
        x = guard(np.arange(count, dtype=np.float32))
        dot(x, x, count, 0.5, result, interleave=interleave)
        assert result[0] == x @ x / 2


def test_its_code_is_cached_and_listed():
    values = np.ones(3, np.float32), np.ones(3, np.float32), 3, 1, np.zeros(1, np.float32)
    with jitgen.trace() as kernels:
        dot(*values)
        dot(*values)
    assert kernels[0] is kernels[1] and kernels[0].asm == dot.listing()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dot(0, 0, 0), TypeError, "takes 5 values"),
        (lambda: dot([1], 0, 0, 1, 0), TypeError, "^x must be an integer or an array"),
        (lambda: dot(np.ones(4)[::2], 0, 0, 1, 0), ValueError, "^x must be C-contiguous"),
        (lambda: dot(0, 0, 2**63, 1, 0), ValueError, "^count must fit"),
        (lambda: dot(0, 0, 0, "1", 0), TypeError, "^scale must be a number"),
        (lambda: dot(0, 0, 0, 1e99, 0), ValueError, "^scale must fit"),
        (lambda: jitgen.custom_kernel(lambda asm: None), TypeError, "NamedTuple"),
        (lambda: jitgen.custom_kernel(Dot)(lambda asm, n: None), TypeError, "the assembler"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()

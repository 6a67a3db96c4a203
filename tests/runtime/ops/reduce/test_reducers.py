"""A reducer that the kernels have never seen runs in every layout from its graphs alone."""

import numpy as np
import pytest

from jitgen.dtypes import F32, F64
from jitgen.expr import ops
from jitgen.kernels.loops.reduce.reducer import define
from jitgen.runtime.ops.reduce import api
from jitgen.runtime.ops.reduce.reductions import Reduction

# Three words of two kinds: how far the mean lies from the minimum, as a share of the range.
BALANCE = define(
    "balance",
    F64,
    [0, np.inf, -np.inf],
    lambda a, b: (a[0] + b[0], ops.minimum(a[1], b[1]), ops.maximum(a[2], b[2])),
    lift=lambda x: (x, x, x),
    finish=lambda total, count: (total[0] / count - total[1]) / (total[2] - total[1]),
)
REDUCTION = Reduction("balance", lambda _element, _result: iter([BALANCE]))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 77), 1), ((77, 37), 0), ((50, 3), 1), ((3, 9, 11), (0, 2)), ((300_001,), 0)],
    ids=str,
)
@pytest.mark.parametrize("isa", ["sse41", "avx2"], indirect=True)
def test_a_new_reducer(isa, shape, axis):
    dense = np.random.default_rng(0).standard_normal(shape)
    for a in dense, dense.repeat(2, -1)[..., ::-2]:
        got = api._reduce(REDUCTION, a, axis, None, None, False, None, None, ())
        np.testing.assert_allclose(got, (a.mean(axis) - a.min(axis)) / np.ptp(a, axis), 1e-12)


def test_words_must_agree_in_number_and_type():
    with pytest.raises(ValueError, match="as many words"):
        define("pair", F32, [0, 0], lambda a, b: (a[0] + b[0], a[1] + b[1]))
    with pytest.raises(TypeError, match="must be f32"):
        define("less", F32, [0], lambda a, b: (a[0] < b[0],))

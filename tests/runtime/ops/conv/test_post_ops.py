"""Post-ops fused into the convolution."""

import numpy as np
import pytest

import jitgen
from jitgen import Accumulate, Binary, Eltwise
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal

pytestmark = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def problem(path, last, size=(3, 7)):
    rng, (groups, depth, columns) = (
        np.random.default_rng(0),
        oracle.CHANNELS[path][0 if path != "channels" else 2],
    )
    x, weight = normal(rng, 2, groups * depth, *size), normal(rng, groups * depth, columns, 3, 2)
    arguments = {"weight": weight, "bias": normal(rng, groups * columns), "groups": groups}
    sums = laid_out(oracle.transposed(x, stride=(2, 3), **arguments), last)
    return laid_out(x, last), {**arguments, "stride": (2, 3), "channels_last": last}, sums


def test_simple_functions(path, last):
    x, arguments, sums = problem(path, last)
    chain = [Eltwise("relu", 0.1), Eltwise("linear", 2, -1), Eltwise("clip", -1.2, 3)]
    expected = np.clip(2 * np.where(sums > 0, sums, 0.1 * sums) - 1, -1.2, 3)
    assert_close(jitgen.conv_transpose(x, **arguments, post_ops=chain), expected)


def test_functions_of_several_operations(path, last):
    x, arguments, sums = problem(path, last)
    slopes = normal(np.random.default_rng(1), sums.shape[-1])
    for post_op, expected in [
        (Eltwise("hardswish"), sums * np.clip(sums / 6 + 0.5, 0, 1)),
        (Eltwise("soft_relu"), np.logaddexp(0, sums)),
        (Eltwise("pow", 1, 3), sums**3),
        (Binary("prelu", slopes), np.where(sums > 0, sums, sums * slopes)),
    ]:
        assert_close(jitgen.conv_transpose(x, **arguments, post_ops=[post_op]), expected)


@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
def test_a_chain_that_reads_memory(isa, guard, path, last):
    x, arguments, sums = problem(path, last)
    rng = np.random.default_rng(1)
    whole, before = normal(rng, *sums.shape), normal(rng, *sums.shape)
    row, column = normal(rng, sums.shape[-1]), normal(rng, sums.shape[1], 1, 1)
    chain = [
        Binary("add", guard(whole)),
        Eltwise("tanh"),
        Binary("mul", guard(row)),
        Accumulate(0.5),
        Binary("max", guard(column)),
    ]
    out = guard(before)
    assert jitgen.conv_transpose(guard(x), **arguments, post_ops=chain, out=out) is out
    assert_close(out, np.maximum(np.tanh(sums + whole) * row + 0.5 * before, column))


def test_operands_of_any_strides_in_a_wide_image(path, last):
    x, arguments, sums = problem(path, last, size=(20, 150))
    rng = np.random.default_rng(1)
    whole = normal(rng, *sums.shape)
    for operand in whole[::-1, ::-1], np.asfortranarray(whole), whole[0, :, :1], np.float64(3):
        y = jitgen.conv_transpose(x, **arguments, post_ops=[Binary("sub", operand)])
        assert_close(y, sums - operand)


def test_out_may_be_an_operand_or_strided(path, last):
    x, arguments, sums = problem(path, last)
    before = normal(np.random.default_rng(1), *sums.shape)
    for out in before.copy(), np.asfortranarray(before):
        chain = [Binary("sub", out[::-1]), Accumulate(0.5)]
        jitgen.conv_transpose(x, **arguments, post_ops=chain, out=out)
        assert_close(out, sums - before[::-1] + 0.5 * before)


def test_a_layer_reads_operands_at_each_call(path, last):
    x, arguments, sums = problem(path, last)
    operand = np.zeros(1)
    layer = jitgen.ConvTranspose(**arguments, post_ops=[Binary("sub", operand)])
    operand[0] = 5
    assert_close(layer(x[0]), sums[0] - 5)

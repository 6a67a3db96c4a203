"""The maths functions against a higher precision, on every ISA level."""

import functools
import itertools
import runpy

import numpy as np
import pytest

import jitgen
from jitgen import generator
from jitgen.dtypes import dtype_named
from jitgen.expr.ops import OPS
from jitgen.generator import Array, Vectors, spans
from tests.asm.building import assembler, finish
from tests.processes import ROOT
from tests.simd.maths.table import TABLE, arguments, compiled, errors, exact, special_values

EACH_FUNCTION = pytest.mark.parametrize("name", TABLE)
EACH_TYPE = pytest.mark.parametrize("dtype", ["float32", "float64"])
# The other levels add only integer and bfloat16 products.
DISTINCT = pytest.mark.parametrize("isa", ["sse41", "avx", "avx2", "avx512"], indirect=True)


@functools.lru_cache(maxsize=256)
def sample(name, dtype, count):
    operands = arguments(name, np.dtype(dtype).type, count)
    return operands, exact(name, *operands)


def assert_within_bound(name, operands, expected):
    dtype = operands[0].dtype.name
    found = errors(compiled(name, dtype)(*operands), expected)
    worst = found.argmax()
    assert found[worst] <= getattr(TABLE[name], dtype), [x[worst] for x in operands]


@DISTINCT
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.linux)])
@EACH_FUNCTION
def test_error(isa, name, dtype, fuzz):
    native = isa in jitgen.supported_isas()
    count = (2_000 if native else 30) * (10 if fuzz else 1)
    if dtype == "float64" and name in ("erf", "erfc", "gelu"):  # whose oracle is slow
        count = min(count, 2_000 if fuzz else 100)
    assert_within_bound(name, *sample(name, dtype, count))


@pytest.mark.fuzz
@pytest.mark.parametrize("isa", ["sse41", "avx2"], indirect=True)
@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.arguments == 1])
def test_every_509th_float32(isa, name):
    with np.errstate(invalid="ignore"):
        x = np.arange(0, 2**32, 509).astype(np.uint32).view(np.float32) * 1
    assert_within_bound(name, [x], exact(name, x))


@pytest.mark.parametrize(
    ("dtype", "angle"),
    [("float32", 16367173 * 2.0**72), ("float64", 6381956970095103 * 2.0**797)],
)
@DISTINCT
def test_the_angle_nearest_to_a_quarter_turn(isa, dtype, angle):
    x = np.array([angle, -angle, 2 * angle], dtype)
    assert abs(exact("cos", x)[0]) < np.finfo(dtype).eps / 50
    for name in "sin", "cos", "tan":
        assert_within_bound(name, [x], exact(name, x))


@pytest.mark.parametrize(
    ("name", "x"),
    [("cosh", 8.011995), ("tan", 7474.913), ("erfc", 0.5516395), ("gelu", -1.4272164)],
)
@DISTINCT
def test_hard_float32_arguments(isa, name, x):
    """Found by trying every float32 in a function's busiest range."""
    operands = [np.float32([x])]
    assert_within_bound(name, operands, exact(name, *operands))


@pytest.mark.parametrize("isa", ["sse41", "avx2"], indirect=True)
@EACH_TYPE
@EACH_FUNCTION
def test_a_result_does_not_depend_on_its_neighbours(isa, name, dtype):
    """One unusual lane sends the whole vector down a rare branch."""
    operands, _ = sample(name, dtype, 30)
    function = compiled(name, dtype)
    order = np.random.default_rng(0).permutation(operands[0].size)
    mixed = function(*[x[order] for x in operands])
    alone = function(*[x[order].repeat(8) for x in operands])[::8]
    np.testing.assert_array_equal(mixed, alone)


@DISTINCT
@EACH_TYPE
def test_interleaving_and_spills_keep_branches_and_loops_whole(isa, dtype):
    (x, y), _ = sample("fmod", dtype, 4)
    calls = {"sin": 1, "log": 1, "fmod": 2, "power": 2, "hypot": 2}
    results, lanes = np.empty((len(calls), x.size), dtype), dtype_named(dtype)
    asm, operands = assembler(), np.stack([x, y])
    source, target = Array(asm.args.a, lanes), Array(asm.args.b, lanes)
    for span in spans(Vectors(asm, lanes), asm.args.c, interleave=3):
        loaded = span.load(source), span.load(source.skip(x.size))
        values = [getattr(generator, name)(*loaded[:count]) for name, count in calls.items()]
        for index, value in enumerate(values):
            span.store(target.skip(index * x.size), value)
    finish(asm)(operands, results, x.size)
    for got, (name, count) in zip(results, calls.items()):
        np.testing.assert_array_equal(got, compiled(name, dtype)(*operands[:count]))


@EACH_FUNCTION
def test_nan_comes_only_from_outside_the_range(name):
    row, x = TABLE[name], special_values(np.float64)
    x = x[np.isfinite(x)]
    if row.arguments == 1:
        outside = (x < row.domain[0]) | (x > row.domain[1])
        np.testing.assert_array_equal(np.isnan(compiled(name, "float64")(x)), outside)
    else:
        x, y = np.array([*itertools.product(x[x > 0], x[x != 0])]).T
        assert not np.isnan(compiled(name, "float64")(x, y)).any()


def test_either_of_two_operands_may_be_a_number():
    @jitgen.elementwise(outputs=2)
    def powers(v, x):
        return generator.power(x, 3), generator.power(2, x)

    np.testing.assert_allclose(powers([-2, 0.5]), [[-8, 0.125], [0.25, 2**0.5]], rtol=3e-7)


def test_operands_must_have_one_type():
    mixed = jitgen.elementwise(lambda v, x: generator.hypot(x, x.view(generator.F64)))
    with pytest.raises(TypeError, match="hypot takes lanes of one type; got f32 and f64"):
        mixed(1.0)


@EACH_FUNCTION
def test_each_function_is_an_operation_with_a_derivative(name):
    assert OPS[name].operands == TABLE[name].arguments
    assert OPS[name].derivative


def test_the_manual_shows_the_table():
    page = (ROOT / "docs/accuracy.md").read_text()
    for name, row in TABLE.items():
        assert max(row.float32, row.float64) <= 4
        low, high = row.domain
        shown = "all" if low == -np.inf else f"{low} to {high}"
        assert f"| `{name}` | {shown} | {row.float32} | {row.float64} |" in page


@pytest.mark.fuzz
def test_the_coefficients_are_what_the_script_writes():
    script = runpy.run_path(str(ROOT / "tools/fit_polynomials.py"))
    assert script["source"]() == script["OUTPUT"].read_text()

"""The oracles, the error measure, and the cases' stated costs."""

import math

import numpy as np
import pytest

from jitgen.benchmarks import oracles
from jitgen.benchmarks.cases import PARAMETERS, Convolution, Recurrent, Staging
from jitgen.benchmarks.suites import cases_of, select


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "AUGRU", "LiGRU"])
def test_gradients_match_finite_differences(cell):
    case = Recurrent("case", cell, 4, 2, 3, 5, task="gradients")
    data = {name: array.astype(np.float64) for name, array in case.inputs().items()}
    gradients = oracles.recurrent(case, data)
    sources = {"dx": "x", "d_attention": "attention", **{name: name for name in PARAMETERS}}
    for name in gradients.keys() - {"y"}:
        source = sources[name]
        nudge = 1e-6 * np.random.default_rng(1).standard_normal(data[source].shape)
        above, below = (
            oracles.recurrent(case, data | {source: data[source] + d})["y"] for d in (nudge, -nudge)
        )
        slope = np.vdot(above - below, data["dy"]) / 2
        assert np.vdot(gradients[name], nudge) == pytest.approx(slope, rel=1e-6), name


@pytest.mark.parametrize(
    ("result", "reference", "error"),
    [
        ({"y": [1, -4.5]}, [1, -4], 0.125),
        ({"y": [0.5]}, [0], 0.5),
        ({"y": [-math.inf, 3]}, [-math.inf, 2], 0.5),
        ({"y": [0, 2]}, [-math.inf, 2], math.inf),
        ({"y": [math.nan, 1]}, [1, 1], math.inf),
        ({"y": [[1, 1]]}, [1, 1], math.inf),
        ({}, [1], math.inf),
    ],
)
def test_relative_error(result, reference, error):
    assert oracles.relative_error(result, {"y": np.array(reference, float)}) == error


def test_flops_count_only_needed_products():
    # Of 3 x 4 taps, the first and the last fall in the padding.
    assert Convolution("case", 1, 6, 4, 2, (3,), 4, 2, 1).flops == 2 * 10 * 6 * 2
    assert Convolution("case", 1, 4, 6, 2, (6,), 4, 2, 1, transposed=False).flops == 2 * 10 * 6 * 2
    assert Recurrent("case", "GRU", 2, 3, 5, 7).flops == 2 * 2 * 3 * 21 * 12
    assert Recurrent("case", "GRU", 2, 3, 5, 7, task="gradients").flops == 6 * 2 * 3 * 21 * 12


def test_staging_bytes_are_its_input_and_result():
    case = Staging("case", (4, 5, 19), 16, 1)
    assert case.nbytes == 4 * (case.inputs()["d_out"].size + oracles.expected(case)["y"].size)


def test_inputs_are_repeatable_and_aligned():
    case = Recurrent("case", "AUGRU", 2, 3, 5, 7, task="gradients")
    for name, array in case.inputs().items():
        assert array.ctypes.data % 64 == 0
        np.testing.assert_array_equal(array, case.inputs()[name])


def test_cases_are_selected_by_name_group_or_both():
    def chosen(*names):
        return [(case.group, case.name) for case in select(cases_of("conv"), names)]

    assert chosen("gan") == [("channels-last", "gan"), ("channels-first", "gan")]
    assert chosen("channels-first/gan") == [("channels-first", "gan")]
    assert len(chosen("channels-last")) == len(chosen("channels-first")) == 10


def test_narrow_types_add_the_weight_bound_case():
    assert {case.dtype for case in cases_of("rnn", "int8")} == {"int8"}
    assert cases_of("rnn", "int8")[-1].name == "decoder-lstm"
    assert "decoder-lstm" not in [case.name for case in cases_of("rnn")]

"""ONNX's own node tests, on jitgen's kernels."""

import importlib
import warnings

import numpy as np
import pytest
from onnx.backend.test.case import node as node_tests

import jitgen
from tests.interop.onnx.models import session_of

MODULES = {
    "RNN": "rnn",
    "GRU": "gru",
    "LSTM": "lstm",
    "ConvTranspose": "convtranspose",
    "ReduceSum": "reducesum",
    "ReduceMean": "reducemean",
    "ReduceMax": "reducemax",
    "ReduceMin": "reducemin",
    "ReduceProd": "reduceprod",
    "ReduceL1": "reducel1",
    "ReduceL2": "reducel2",
}


def cases():
    """What `load_model_tests(kind="node")` has for these operators, without making the rest."""
    with warnings.catch_warnings(action="ignore"):
        for module in MODULES.values():
            importlib.import_module(f"{node_tests.__name__}.{module}")
    return [
        pytest.param(case, id=case.name)
        for case in node_tests._NodeTestCases
        if case.model.graph.node[0].op_type in MODULES and "_expanded" not in case.name
    ]


CASES = cases()


def test_every_operator_has_cases():
    assert {case.values[0].model.graph.node[0].op_type for case in CASES} == set(MODULES)


@pytest.mark.parametrize("case", CASES)
def test_node(case):
    session = session_of(case.model)
    assert len(session.jitgen_nodes) == len(case.model.graph.node) == 1, session.declined_nodes
    for inputs, expected in case.data_sets:
        feeds = {
            info.name: array for info, array in zip(case.model.graph.input, inputs, strict=True)
        }
        with jitgen.trace() as kernels:
            outputs = session.run(None, feeds)
        assert kernels or not inputs[0].size
        for found, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(found, wanted, case.rtol, case.atol, strict=True)

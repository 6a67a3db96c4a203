"""ONNX's own node tests, on jitgen's kernels."""

import importlib
import pkgutil
import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_tests

import jitgen
from jitgen.interop.onnx.selection import OPERATORS
from jitgen.runtime.ops.ort.operators.table import FIRST_OPSET, ON_TENSORS
from tests.interop.onnx.models import on_onnxruntime, session_of

SUPPORTED = {*OPERATORS, *ON_TENSORS}
NEWEST_OPSET = 28  # of ONNX Runtime 1.32
NEWER_CASES = "test_gemm_linear", "test_gemm_high_rank"
# The cases of a region's operators that it does not cover, by the start of the reason.
LEFT = {
    "BatchNormalization": "training_mode=1",
    "Identity": "an element type that cannot be inferred",  # of a sequence or an optional
    "MatMul": "weights of shape",
    "MaxPool": "more than one output",
    "Resize": ("mode", "exclude_outside", "antialias", "attribute axes", "scales"),
}
# Its numbers count what lies past the padding, and ONNX Runtime's do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def cases():
    """What `load_model_tests(kind="node")` has for these operators, without making the rest.

    Beyond each operator's first, a region's cases are a long sweep.
    """
    names = {op_type.lower() for op_type in SUPPORTED}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name.replace("_", "") in names:
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    seen = set()
    for case in node_tests._NodeTestCases:
        op_type = case.model.graph.node[0].op_type
        if "_expanded" in case.name or case.name.startswith(NEWER_CASES):
            continue
        if op_type in OPERATORS or (op_type in SUPPORTED and has_region_types(case.model.graph)):
            is_long = op_type in seen and op_type not in OPERATORS
            yield pytest.param(case, id=case.name, marks=[pytest.mark.fuzz] * is_long)
            seen.add(op_type)


def has_region_types(graph):
    op_type = graph.node[0].op_type
    data = [] if op_type.startswith("Arg") else [graph.output[0]]
    data += graph.input[: {"ConstantOfShape": 0, "Pow": 2}.get(op_type, 1)]
    return all(
        x.type.tensor_type.elem_type in (0, TensorProto.FLOAT, TensorProto.BOOL) for x in data
    )


CASES = list(cases())


def test_every_operator_has_cases():
    covered = {case.values[0].model.graph.node[0].op_type for case in CASES}
    assert SUPPORTED - covered == {"Cast", "Equal"}  # whose cases all have other types


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
def test_node(case):
    model, (node,) = case.model, case.model.graph.node
    ((inputs, expected),) = case.data_sets
    feeds = {
        info.name: np.asarray(array) for info, array in zip(model.graph.input, inputs, strict=True)
    }
    model.opset_import[0].version = min(
        max(model.opset_import[0].version, FIRST_OPSET), NEWEST_OPSET
    )
    if node.op_type == "Resize" and len(node.input) == 3:  # a region needs constant scales
        model.graph.initializer.append(
            numpy_helper.from_array(feeds.pop(node.input[2]), node.input[2])
        )
        del model.graph.input[-1]
    session, is_empty = session_of(model), not np.size(inputs[0])
    if not session.jitgen_nodes:
        (reason,) = session._reasons.values()
        allowed = "an empty input" if is_empty else LEFT[node.op_type]
        assert reason.removeprefix("unsupported: ").startswith(allowed)
        return
    if case.name == DISPUTED:
        expected = on_onnxruntime(model, feeds)
    with jitgen.trace() as kernels:
        runs = [session.run(None, feeds)]
    assert kernels or not all(each.size for each in (inputs[0], *runs[0]))
    runs += [session.run(None, feeds) for _ in range(2)]  # which are traced, and then replayed
    for outputs in runs:
        for found, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(found, wanted, case.rtol, case.atol, strict=True)

"""Sharing, types, digests and the printed form."""

import pickle

import pytest

from jitgen.dtypes import BOOL, F64, S32, S64
from jitgen.expr import ops
from jitgen.expr.graph import constant, ordered, substitute, variable, variables
from jitgen.expr.printing import describe
from jitgen.expr.rewrite import fuse_multiply_adds
from tests.processes import run_python

x, y, z = map(variable, "xyz")


def test_a_subterm_that_is_written_twice_is_one_node():
    assert [node.op for node in ordered([ops.exp(x + y) * ops.exp(x + y)])] == [
        *("variable", "variable", "add", "exp", "multiply")
    ]


def test_graphs_that_differ_anywhere_are_different():
    graphs = [x + 0.0, x + -0.0, x - y, y - x, variable("x", F64) + 0.0, y + 0.0]
    graphs += [ops.relu(x, 0.0), ops.relu(x, 0.5), (x + y) + z, x + (y + z)]
    assert len(set(graphs)) == len({repr(graph) for graph in graphs}) == len(graphs)


def test_the_digest_is_the_same_in_another_process_and_after_pickling():
    source = """
        from jitgen.expr import graph, ops
        print(repr(ops.relu(graph.variable("x") * 2, 0.1)))
    """
    node = ops.relu(x * 2, 0.1)
    assert run_python(source) == repr(node) == repr(pickle.loads(pickle.dumps(node)))


def test_types_are_checked():
    assert ((x < 1).dtype, (variable("n", S32) + 1).dtype) == (BOOL, S32)
    for build in (
        lambda: x + variable("d", F64),
        lambda: variable("n", S32) * 0.5,
        lambda: ops.where(x, 1, 2),
        lambda: x.view(S64),
        lambda: bool(x < y),
    ):
        with pytest.raises(TypeError):
            build()
    with pytest.raises(AttributeError):
        x.op = "add"


def test_substitution_is_simultaneous_and_cuts_off_what_was_below():
    swapped, cut = substitute([x - y, ops.exp(z) + x], {x: y, y: x, ops.exp(z): constant(1)})
    assert (swapped, cut, variables([cut])) == (y - x, constant(1) + y, [y])


def test_a_deep_graph_needs_no_recursion():
    total = x
    for _ in range(5_000):
        total = total * total + 1
    assert len(ordered(fuse_multiply_adds(substitute([total], {x: y})))) == 5_002


def test_printing():
    gate = ops.sigmoid(x + y)
    results = {"h": gate * z + (1 - gate) * -(x - (y - 2.5)), "big": ops.relu(x, 0.5) > 1}
    assert describe(results).splitlines() == [
        "t0 = sigmoid(x + y)",
        "h = t0 * z + (1 - t0) * -(x - (y - 2.5))",
        "big = 1 < relu(x, 0.5)",
    ]
    assert str(x / y) == "result = x / y"


def test_only_a_product_with_one_reader_is_fused():
    fused = fuse_multiply_adds([x * y + y * z, z - x * x, x * z + 1, x * z])
    assert [*map(str, fused)] == [
        "result = multiply_add(y, z, x * y)",
        "result = multiply_subtract(x, x, z)",
        "result = x * z + 1",
        "result = x * z",
    ]
    assert fuse_multiply_adds([x * y + z], keep={x * y}.__contains__) == [x * y + z]

"""A region: connected nodes that ONNX Runtime hands over as one."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

from jitgen.runtime.machine.steps import View
from jitgen.runtime.ops.ort.node_launch import NewOutput
from jitgen.runtime.ops.ort.operators.calls import Call, Constant, Operand, RegionNode, Variable
from jitgen.runtime.ops.ort.operators.folding import with_norms_folded
from jitgen.runtime.ops.ort.operators.table import Kind, row_of
from jitgen.runtime.ops.ort.session_steps import SessionSteps
from jitgen.runtime.ops.ort.stage_launch import StageLaunches
from jitgen.runtime.ops.ort.tensors import NodeTensors
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.program import Program
from jitgen.runtime.ops.region.values import Value


class RegionOperator:
    """Runs the nodes, which are in order, from any number of threads at once."""

    def __init__(
        self,
        nodes: Sequence[RegionNode],
        inputs: Sequence[str],
        constants: Collection[str],
        outputs: Sequence[str],
        opset: int,
        precision: str,
    ) -> None:
        self._nodes = with_norms_folded(nodes, constants, outputs)
        self._outputs, self._settings = outputs, (opset, precision)
        self._constants = {name: Constant(n) for n, name in enumerate(inputs) if name in constants}
        self._variables = {n: name for n, name in enumerate(inputs) if name not in constants}
        self._shared = _read_by_several_stages(self._nodes, outputs)
        self._memo: dict[Hashable, Any] = {}
        self._launches = StageLaunches()

    def __call__(self, tensors: NodeTensors) -> None:
        tensors.launch(self._plan, list(self._variables))

    def _plan(self, steps: SessionSteps, output: NewOutput, *views: View) -> None:
        program, known = Program(steps), dict[str, Operand](self._constants)
        for (position, name), view in zip(self._variables.items(), views):
            known[name] = Variable(position, view)
        for node in self._nodes:
            call = Call(program, node, [*map(known.get, node.inputs)], *self._settings, self._memo)
            for name, result in zip(node.outputs, _results(call)):
                if name:
                    is_shared = name in self._shared and isinstance(result, Value)
                    known[name] = program.shared(result) if is_shared else result
        for position, name in enumerate(self._outputs):
            result = known[name]
            assert not isinstance(result, Constant | Variable)
            target = output(position, result.shape)
            assert target
            if isinstance(result, Value):
                order = values.c_order(result.rank)
                program.store(
                    result, values.dense(result.shape, result.dtype, order, target.address)
                )
            elif result.size:
                steps.copy(target.address, steps.table(list(result.flat)), 8 * result.size)
        program.run(partial(self._launches.run, steps))


def _results(call: Call) -> list[Any]:
    row = row_of(call.node)
    try:
        results = row.plan(call)
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ValueError(f"{call.node.op_type} node {call.node.name!r}: {error}") from error
    return list(results) if row.has_many_outputs else [results]


def _read_by_several_stages(nodes: Sequence[RegionNode], outputs: Sequence[str]) -> set[str]:
    """The values to store, since each stage would otherwise compute them again."""
    readers: dict[str, set[str]] = defaultdict(set, {name: {f"output {name}"} for name in outputs})
    for node in reversed(nodes):
        if (kind := row_of(node).kind) is not Kind.SIZES:
            joins_readers = kind in (Kind.VIEW, Kind.MAP)
            stages = set[str]()
            for name in node.outputs:
                stages |= readers[name] if joins_readers and len(readers[name]) < 2 else {name}
            for name in node.inputs:
                readers[name] |= stages
    return {name for name, stages in readers.items() if len(stages) > 1}

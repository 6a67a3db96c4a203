"""A `jit` function's kernels as text: their loops, and what is computed in each."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jitgen.expr.graph import Node, ordered, substitute, variable
from jitgen.expr.printing import describe
from jitgen.kernels.loops.nest.config import REDUCE, Loop, axes_of, loops_of, reducer_of, terms_of
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.steps import Held, Steps, Task
from jitgen.runtime.ops.fusion.nests import Nest
from jitgen.runtime.ops.jit.trace import Trace


class _DryRun(Steps):
    def run(self, function: Function, tasks: Sequence[Task], cost: int) -> None:
        pass

    def after(self, function: Callable[..., Any], *arguments: Any) -> Held:
        return Held(None)


def explain(plan: Callable[..., Any], arguments: tuple[Any, ...], opaque: object) -> str:
    traces: list[Trace] = []
    _DryRun().take(partial(plan, numbers_vary=opaque is not None, observe=traces.append), arguments)
    nests = traces[0].graph.nests
    parts = [
        "\n  ".join([f"kernel {n} of {len(nests)}", *_lines(nest)])
        for n, nest in enumerate(nests, 1)
    ]
    if opaque is not None:
        parts.append(f"traced at every call, as it uses a whole {type(opaque).__name__} object")
    return "\n".join(parts) or "no kernel"


def _lines(nest: Nest) -> Iterator[str]:
    config, names = nest.config, dict[Node, Node]()

    def loops(each: Sequence[Loop]) -> str:
        spelled = (f"i{x.axis} < {nest.lengths[x.axis]}{' in lanes' * x.vector}" for x in each)
        return ", ".join(spelled)

    for operand, array in zip(config.operands, nest.arrays):
        index = ", ".join(f"i{axis}" for axis in axes_of(operand.variable))
        name = f"{array.label}[{index}]" if index else array.label
        while variable(name, operand.variable.dtype) in names.values():
            name += "'"
        names[operand.variable] = variable(name, operand.variable.dtype)
    targets, values = zip(*config.stores)
    count = 0
    for node in ordered(values):
        if node.op == REDUCE:
            name, terms = reducer_of(node).name, substitute(terms_of(node), names)
            yield f"r{count} = {name} over {loops(loops_of(node))}:"
            described = describe(dict(zip(("term", "index"), terms)))
            yield from (f"  {line}" for line in described.splitlines())
            names[node] = variable(f"r{count}", node.dtype)
            count += 1
        elif node.op == "result" and node.args[0].op == REDUCE:
            word = "_index" * node.attributes[0]
            names[node] = variable(names[node.args[0]].attributes[0] + word, node.dtype)
    yield f"for {loops(config.loops)}:" if config.loops else "once:"
    labels = [f"{names[target].attributes[0]}: {target.dtype.numpy_name}" for target in targets]
    described = describe(dict(zip(labels, substitute(values, names))))
    yield from (f"  {line}" for line in described.splitlines())

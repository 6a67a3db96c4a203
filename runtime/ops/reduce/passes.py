"""A reduction as runs of the kernel: one, or several that pass on partial results in scratch."""

from typing import TYPE_CHECKING

from jitgen.deferred import DeferredModule
from jitgen.kernels.loops.reduce.config import Elements, Output, ReduceArguments, ReduceConfig
from jitgen.kernels.loops.reduce.reducer import Reducer
from jitgen.runtime.machine import cache, dispatch
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.machine.symbols import larger
from jitgen.runtime.ops.reduce import geometry
from jitgen.runtime.ops.reduce.geometry import Problem
from jitgen.runtime.ops.reduce.recipe import Recipe
from jitgen.runtime.ops.reduce.schedule import schedule

if TYPE_CHECKING:
    from jitgen.kernels.loops.reduce import kernel
else:
    kernel = DeferredModule("jitgen.kernels.loops.reduce.kernel")

_COSTLY = 8  # how many times as long as a sum a costly reducer takes


class Passes:
    def __init__(self, steps: Steps, initial: int, terms: int) -> None:
        self._steps, self._initial, self._terms = steps, initial, terms
        self._target, self._range_error = dispatch.target(), steps.table([0])

    def run(self, problem: Problem, recipe: Recipe, reducer: Reducer) -> int:
        """Returns the address of a word that a range error sets."""
        self._add(problem, ReduceConfig(reducer, recipe.elements, recipe.output))
        return self._range_error

    def _add(self, problem: Problem, config: ReduceConfig) -> None:
        problem, (reducer, elements, output, _) = geometry.simplified(problem), config
        cut = geometry.choose_cut(problem, elements.dtype.size)
        if cut is None:
            self._run_pass(problem, config)
            return
        lanes = reducer.lanes
        firsts, second = geometry.apply_cut(
            problem, cut, self._steps.scratch, lanes.size * reducer.words
        )
        # Where a partial result is like any element, these passes share the ordinary kernels.
        partials = Output(result=lanes, target=lanes)
        for first in firsts:
            self._add(first, ReduceConfig(reducer.writing_partials(), elements, partials))
        self._add(second, ReduceConfig(reducer.reading_partials(), Elements(lanes), output))

    def _run_pass(self, problem: Problem, config: ReduceConfig) -> None:
        config, words, tiles = schedule(problem, config, self._target.isa, self._terms)
        function = cache.load(kernel.generate, config, self._target)
        shared = self._range_error, self._initial, self._steps.table(words)
        elements = problem.outputs * larger(1, problem.terms)
        cost = elements * config.reducer.lanes.size * (_COSTLY if config.reducer.costly else 1)

        def task(first: int, stop: int) -> ReduceArguments:
            return ReduceArguments(*shared, first, stop)

        share_out(self._steps, function, tiles, task, cost, elements)

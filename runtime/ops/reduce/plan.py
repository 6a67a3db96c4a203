"""A reduction as a sequence of kernel passes, made once and run on any arrays of its layout."""

import struct
from itertools import pairwise
from typing import NamedTuple

from jitgen.kernels.loops.reduce import kernel
from jitgen.kernels.loops.reduce.config import Elements, Output, ReduceConfig
from jitgen.runtime.machine import arrays, cache, threads
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.ops.reduce import geometry
from jitgen.runtime.ops.reduce.geometry import Problem
from jitgen.runtime.ops.reduce.recipe import Recipe
from jitgen.runtime.ops.reduce.schedule import lane_bits, schedule

_BYTES_PER_THREAD = 2**18  # less than this is not worth waking one
_ELEMENTS_PER_TURN = 2**24  # of each thread, before Python gets to handle Ctrl-C
_TASKS_PER_THREAD = 4
_CACHE_LINE = 64

# The two parts of a `ReduceArguments`.
_pack_start, _pack_task = struct.Struct("<4q").pack, struct.Struct("<3q").pack


class Buffers(NamedTuple):
    """Whether a pass reads and writes partial results, rather than the caller's arrays."""

    reads_scratch: bool = False
    writes_scratch: bool = False


class Pass:
    def __init__(
        self, problem: Problem, config: ReduceConfig, buffers: Buffers, terms: int, target: Target
    ) -> None:
        config, self._words, self.tiles = schedule(problem, config, target.isa, terms)
        self.function = cache.load(kernel.generate, config, target)
        self.schedule = arrays.address(self._words)
        self.reads_scratch, self.writes_scratch = buffers
        elements = problem.outputs * max(1, problem.terms)
        size = config.reducer.lanes.size * (8 if config.reducer.costly else 1)
        self.most_threads = min(self.tiles, max(1, elements * size // _BYTES_PER_THREAD))
        self._tiles_per_turn = max(1, self.tiles * _ELEMENTS_PER_TURN // elements)
        self._turns: dict[int, list[list[bytes]]] = {}

    def run(self, start: bytes, operands: bytes) -> None:
        """`start` holds the arguments that change from call to call."""
        workers = min(self.most_threads, threads.usable()) if self.most_threads > 1 else 1
        turns = self._turns.get(workers) or self._divide(workers)
        for tasks in turns:
            if workers == 1:
                self.function.run(start + tasks[0] + operands)
            else:
                threads.run(self.function, [start + task + operands for task in tasks])

    def _divide(self, workers: int) -> list[list[bytes]]:
        """The rest of the arguments, for each task of each turn."""
        turns, turn = [], self._tiles_per_turn * workers
        for first in range(0, self.tiles, turn):
            tiles = min(turn, self.tiles - first)
            share = min(tiles, self.most_threads) // workers // _TASKS_PER_THREAD
            count = (
                min(tiles, workers * max(1, min(share, _TASKS_PER_THREAD))) if workers > 1 else 1
            )
            edges = [first + tiles * task // count for task in range(count + 1)]
            turns.append([_pack_task(self.schedule, *span) for span in pairwise(edges)])
        self._turns[workers] = turns
        return turns


class Plan:
    """The passes for one of a reduction's reducers."""

    def __init__(self, problem: Problem, recipe: Recipe, target: Target, attempt: int = 0) -> None:
        self._problem, self._recipe, self._target, self._attempt = problem, recipe, target, attempt
        self._reducer = recipe.reducer(attempt)
        self._fallback: Plan | None = None
        self.passes: list[Pass] = []
        self._scratch_bytes = _CACHE_LINE  # the word for range errors comes first
        if problem.outputs:
            self._add(
                problem, ReduceConfig(self._reducer, recipe.elements, recipe.output), Buffers()
            )

    def run(self, source: int, target: int, initial: float, operands: bytes) -> None:
        bits = lane_bits(initial, self._reducer.lanes) if self._recipe.output.initial else 0
        scratch = arrays.take_scratch(self._scratch_bytes)
        base = arrays.address(scratch)
        scratch[0] = lost = 0
        for step in self.passes:
            reads, writes = (
                base if step.reads_scratch else source,
                base if step.writes_scratch else target,
            )
            step.run(_pack_start(reads, writes, base, bits), operands)
            if lost := scratch[0]:
                break
        arrays.return_scratch(scratch)
        if lost:
            if self._fallback is None:
                self._fallback = Plan(self._problem, self._recipe, self._target, self._attempt + 1)
            self._fallback.run(source, target, initial, operands)

    def _add(self, problem: Problem, config: ReduceConfig, buffers: Buffers) -> None:
        problem, (reducer, elements, output, _) = geometry.simplified(problem), config
        cut = geometry.choose_cut(problem, elements.dtype.size)
        if cut is None:
            self.passes.append(Pass(problem, config, buffers, self._problem.terms, self._target))
            return
        lanes = reducer.lanes
        firsts, second, nbytes = geometry.apply_cut(
            problem, cut, self._scratch_bytes, lanes.size * reducer.words
        )
        self._scratch_bytes += -(-nbytes // _CACHE_LINE) * _CACHE_LINE
        # Where a partial result is like any element, these passes share the ordinary kernels.
        writing = ReduceConfig(
            reducer.writing_partials(), elements, Output(result=lanes, target=lanes)
        )
        for first in firsts:
            self._add(first, writing, buffers._replace(writes_scratch=True))
        reading = ReduceConfig(reducer.reading_partials(), Elements(lanes), output)
        self._add(second, reading, buffers._replace(reads_scratch=True))

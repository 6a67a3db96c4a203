"""The kernel runs of one convolution, which a layer, a function or a region adds to its steps."""

from collections.abc import Sequence

from jitgen.kernels.conv import convolution
from jitgen.kernels.conv.arguments import COUNTER_BYTES
from jitgen.kernels.conv.config import ConvConfig
from jitgen.runtime.machine import cache, threads, tuning
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.sharing import slices
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.conv import algorithms
from jitgen.runtime.ops.conv.describing import Describer, Description
from jitgen.runtime.ops.conv.geometry import Dimension


class ConvPlanner:
    def __init__(self, config: ConvConfig, dimensions: Sequence[Dimension], target: Target) -> None:
        self.config, self.dimensions, self.target = config, dimensions, target
        self._describer = Describer(config, dimensions, target)
        self.pipeline, self.weights = self._describer.pipeline, self._describer.weights
        self.function = cache.load(convolution.generate, config, target)

    def transforms(self, size: Sequence[int]) -> bool:
        """Whether a call on images of this size uses Toom-Cook."""
        return algorithms.suits_image(self.config.layer, self.dimensions, size, self.target.isa)

    def run(self, steps: Steps, views: Sequence[View], weights: int) -> None:
        """Add a call's steps. `weights` is the address of what `self.weights` has packed.

        `views` are the input's, its operands', the result's and its operands', each as
        `(N, *size, C)`, and not empty. The input and the result are contiguous along the channels
        or the last spatial axis, as the config says, and the operands as its `Fusion`s say.
        """
        steps.keep(self)
        cost, transforms = self._describer.cost(views), self.transforms(views[0].shape[1:-1])
        members, places = (
            tuning.threads_worth(cost, threads.usable()),
            self.weights.addresses(weights),
        )
        description = self._describer.describe(views, places, members, transforms)
        items = description.items
        sharing = ItemSharing(steps, self.function, description, int(smaller(members, items)))
        cost = (cost + items * description.scratch_bytes) // sharing.members
        together = larger(sharing.members, items // (cost // tuning.SLICE_COST + 1))
        for first, stop in slices(items, together) if cost > tuning.SLICE_COST else [(0, items)]:
            sharing.run(first, stop, cost)


class ItemSharing:
    """Threads that share a kernel's items, each with scratch of its own."""

    def __init__(
        self, steps: Steps, function: Function, description: Description, members: int
    ) -> None:
        self._steps, self._function, self._description = steps, function, description
        self.members = members
        self._counters = steps.scratch(members * (COUNTER_BYTES + description.scratch_bytes))

    def run(self, first: int, stop: int, cost: int, further: Sequence[int] = ()) -> None:
        """Run these items. `further` arguments follow the description's."""
        (arguments, records, scratch_bytes, _), members = self._description, self.members
        self._steps.clear(self._counters, members * COUNTER_BYTES)
        shared = arguments._replace(
            threads=members, first_item=first, items=stop - first, counters=self._counters
        )
        start = self._counters + members * COUNTER_BYTES
        tasks = [
            (*shared._replace(member=n, scratch=start + n * scratch_bytes), *records, *further)
            for n in range(members)
        ]
        self._steps.run(self._function, tasks, smaller(cost, tuning.SLICE_COST))

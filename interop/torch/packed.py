"""Keeping a module's packed weights between calls, without ever using stale ones."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from jitgen.interop.torch import tensors
from jitgen.interop.torch.fallback import Accelerated

Form = TypeVar("Form")
Packer = Callable[[Sequence[Tensor]], Form]

# A snapshot and its packed form triple the weights' memory, which was not asked for.
MOST_COMPARED_BYTES = 2**25


class _OptimiserSteps:
    """Fused optimisers write to parameters without raising their versions."""

    def __init__(self) -> None:
        self._stepped, self._generation = False, 0
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, *_: Any) -> None:
        self._stepped = True  # a count would have a compiled step compile again each time

    def generation(self) -> int:
        """A number that changes after any optimiser has taken a step."""
        if self._stepped:
            self._generation += 1
            self._stepped = False
        return self._generation


_optimiser_steps = functools.cache(_OptimiserSteps)  # no hook until weights are kept


class PackedWeights:
    """For `keep_packed_weights`: valid until PyTorch counts a change, or an optimiser steps.

    Pickles name this class, so it must stay here.
    """

    def __init__(self) -> None:
        self._kept: tuple[Hashable, list[Tensor], Any] | None = None

    def get(self, options: Hashable, weights: Sequence[Tensor], pack: Packer[Form]) -> Form:
        versions = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in weights]
        key, kept = (options, _optimiser_steps().generation(), *versions), self._kept
        if kept is None or kept[0] != key:
            # Holding the memory means that no other tensor can turn up at the same address.
            held = [tensor.detach() for tensor in weights]
            kept = self._kept = key, held, pack(held)
        form: Form = kept[2]
        return form

    def forget(self) -> None:
        self._kept = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeights, ()


class _Snapshot(NamedTuple):
    """The default: valid while the weights equal a copy, which is quicker to see than to pack."""

    key: Hashable
    contents: list[bytearray]
    form: Any


_snapshots: WeakKeyDictionary[nn.Module, _Snapshot] = WeakKeyDictionary()


class KeepsWeights(Accelerated):
    """A module whose weights jitgen packs."""

    _packed: PackedWeights | None = None

    def _trusts_versions(self, weights: Sequence[Tensor]) -> bool:
        """Computed weights, such as those of `weight_norm`, are new tensors at every call."""
        return self._packed is not None and all(type(w) is nn.Parameter for w in weights)

    def _kept(
        self, options: Hashable, weights: Sequence[Tensor], pack: Packer[Form]
    ) -> Form | None:
        """What `pack` made of equal weights, or None if these are not worth keeping.

        The weights are plain and dense. `pack` gets tensors that last as long as its result.
        """
        if self._packed is not None and self._trusts_versions(weights):
            return self._packed.get(options, weights, pack)
        if sum(weight.nbytes for weight in weights) > MOST_COMPARED_BYTES:
            return None
        views = [view for weight in weights if (view := tensors.as_bytes(weight))]
        if len(views) < len(weights):
            return None
        key = options, *[(w.shape, w.stride(), w.dtype) for w in weights]
        kept = _snapshots.get(self)
        if kept is None or kept.key != key or kept.contents != views:
            contents = [bytearray(view) for view in views]
            copies = [
                torch.frombuffer(content, dtype=w.dtype).as_strided(w.shape, w.stride())
                for content, w in zip(contents, weights)
            ]
            kept = _snapshots[self] = _Snapshot(key, contents, pack(copies))
        form: Form = kept.form
        return form

    def _forget_weights(self) -> None:
        _snapshots.pop(self, None)
        if self._packed is not None:
            self._packed.forget()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_weights()  # `.to()` should free the old ones
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget_weights()  # parameters made in inference mode count no versions
        super()._load_from_state_dict(*args, **kwargs)

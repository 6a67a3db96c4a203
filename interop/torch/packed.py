"""The opt-in that keeps packed weights between inference calls."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
Form = TypeVar("Form")


class PackedWeights:
    """What was last made of a module's parameters, kept until PyTorch sees them change."""

    def __init__(self) -> None:
        self._kept: tuple[Hashable, list[Tensor], Any] | None = None

    def get(self, options: Hashable, tensors: Sequence[Tensor], make: Callable[[], Form]) -> Form:
        key = options, *[(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        kept = self._kept
        if kept is None or kept[0] != key:
            # Holding the memory means that no other tensor can turn up at the same address.
            kept = self._kept = key, [tensor.detach() for tensor in tensors], make()
        form: Form = kept[2]
        return form

    def forget(self) -> None:
        self._kept = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeights, ()


class Accelerated(nn.Module):
    """A module that jitgen runs. It needs no state, so a stock module can take on its class."""

    _packed: PackedWeights | None = None

    def _tensors(self, names: Sequence[str]) -> list[Tensor]:
        """Parameters, or what a parametrization or a hook has put in their place."""
        own: dict[str, Any] = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in names]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._packed is not None:  # parameters made in inference mode count no versions
            self._packed.forget()
        super()._load_from_state_dict(*args, **kwargs)


def keep_packed_weights(model: Model, keep: bool = True) -> Model:
    """Have the jitgen modules in `model` pack their weights once for calls without gradients.

    A write that PyTorch does not count, such as one through `.data`, then goes unnoticed until
    this is called again. Returns `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    modules = [module for module in model.modules() if isinstance(module, Accelerated)]
    if keep and not modules:
        raise ValueError("model has no jitgen modules; call accelerate(model) first")
    for module in modules:
        module._packed = PackedWeights() if keep else None
    return model

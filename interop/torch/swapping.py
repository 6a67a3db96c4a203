"""`accelerate` and `restore`, which change the classes of a model's modules and nothing else."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from jitgen.interop.torch import cells, conv, layers, tensors
from jitgen.interop.torch.fallback import Accelerated
from jitgen.interop.torch.packed import KeepsWeights, PackedWeights
from jitgen.interop.torch.recurrent import RecurrentModule
from jitgen.runtime.ops.rnn.spec import MAX_LAYERS, MAX_WIDTH, checked_precision

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.RNN: layers.RNN,
    nn.GRU: layers.GRU,
    nn.LSTM: layers.LSTM,
    nn.RNNCell: cells.RNNCell,
    nn.GRUCell: cells.GRUCell,
    nn.LSTMCell: cells.LSTMCell,
    nn.Conv1d: conv.Conv1d,
    nn.Conv2d: conv.Conv2d,
    nn.Conv3d: conv.Conv3d,
    nn.ConvTranspose1d: conv.ConvTranspose1d,
    nn.ConvTranspose2d: conv.ConvTranspose2d,
    nn.ConvTranspose3d: conv.ConvTranspose3d,
}
_ONLY_IF_ASKED = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The other way round. It grows as users' subclasses are accelerated.
_originals = {accelerated: stock for stock, accelerated in _REPLACEMENTS.items()}


def accelerate(model: Model, *, convolutions: bool = False, precision: str = "highest") -> Model:
    """Have jitgen run the recurrent and transposed convolution modules of `model`, and return it.

    With `convolutions`, it runs `Conv1d`, `Conv2d` and `Conv3d` too. `precision` is set on every
    module that jitgen runs; "high" allows products with about three and a half digits.

    Each module stays the same object, with its parameters, hooks and attributes. One warning names
    the modules of these kinds that were left alone, and says why.
    """
    precision, left = checked_precision(precision), []
    for name, module in _named_modules(model):
        stock = _stock_class(type(module))
        if stock is None or isinstance(module, Accelerated):
            continue
        if stock in _ONLY_IF_ASKED and not convolutions:
            continue
        if reason := _objection(module, stock):
            left.append(_line(name, module, reason))
        else:
            module.__class__ = _changed_class(module, _accelerated_class)
    for module in model.modules():
        if (
            isinstance(module, RecurrentModule | conv.ConvolutionModule)
            and module._precision != precision
        ):
            module._precision = precision
    if left:
        warnings.warn(f"accelerate left these modules to PyTorch:{''.join(left)}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Give the jitgen modules of `model` their stock classes back, and return it.

    As with `accelerate`, each stays the same object, and one warning names those that were left.
    """
    left = []
    for name, module in _named_modules(model):
        if not isinstance(module, KeepsWeights):
            continue
        if _unparametrized_class(module) in _originals:
            module._forget_weights()
            for own in "_packed", "_precision":
                vars(module).pop(own, None)
            module.__class__ = _changed_class(module, _originals.__getitem__)
        else:
            left.append(_line(name, module, "it has no stock class"))
    if left:
        warnings.warn(f"restore left these modules to jitgen:{''.join(left)}", stacklevel=2)
    return model


def keep_packed_weights(model: Model, keep: bool = True) -> Model:
    """Have the jitgen modules in `model` pack their weights once for calls without gradients.

    A write that neither PyTorch counts nor an optimiser makes, such as one through `.data`, then
    goes unnoticed until this is called again. Returns `model`.
    """
    modules = [module for _, module in _named_modules(model) if isinstance(module, KeepsWeights)]
    if keep and not modules:
        raise ValueError("model has no jitgen modules; call accelerate(model) first")
    for module in modules:
        module._forget_weights()
        module._packed = PackedWeights() if keep else None
    return model


def stock_for_script(module: nn.Module) -> nn.Module:
    """A stock module with the same parameters, since TorchScript cannot compile jitgen's."""
    if type(module) not in _originals:
        return module
    warnings.warn(f"PyTorch runs this {type(module).__name__}: it is scripted", stacklevel=2)
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _packed=None)
    return restore(twin)


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return list(model.named_modules())


def _line(name: str, module: nn.Module, reason: str) -> str:
    return f"\n  {name or 'the model itself'} ({type(module).__name__}): {reason}"


def _stock_class(cls: type[nn.Module]) -> type[nn.Module] | None:
    return next((stock for stock in _REPLACEMENTS if issubclass(cls, stock)), None)


def _objection(module: nn.Module, stock: type[nn.Module]) -> str | None:
    if "forward" in vars(module) or type(module).forward is not stock.forward:
        return "it has its own forward"
    if stock in _ONLY_IF_ASKED and type(module)._conv_forward is not stock._conv_forward:  # type: ignore[attr-defined]
        return "it has its own _conv_forward"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; run the model once first"
    for name, parameter in module.named_parameters():
        if reason := tensors.objection(parameter):
            return f"{name} {reason}"
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        widths = module.input_size, module.hidden_size
        if min(widths) < 1 or max(widths) > MAX_WIDTH:
            return f"its widths are {widths}, and jitgen takes 1 to {MAX_WIDTH}"
    if isinstance(module, nn.RNNBase) and module.num_layers > MAX_LAYERS:
        return f"it has {module.num_layers} layers, and jitgen takes up to {MAX_LAYERS}"
    return None


def _unparametrized_class(module: nn.Module) -> type[nn.Module]:
    """PyTorch keeps parametrizations in a class of their own, and goes back to its first base."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def _changed_class(module: nn.Module, change: Callable[[Any], type[nn.Module]]) -> Any:
    cls, changed = type(module), change(_unparametrized_class(module))
    if parametrize.is_parametrized(module):
        return type(cls.__name__, (changed,), dict(vars(cls)))
    return changed


@functools.cache
def _accelerated_class(cls: type[nn.Module]) -> type[nn.Module]:
    """For a user's subclass, a class that puts jitgen's between it and PyTorch's."""
    stock = _stock_class(cls)
    assert stock is not None
    if cls is stock:
        return _REPLACEMENTS[stock]

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank_module, (cls,), self.__getstate__()  # type: ignore[no-untyped-call]

    accelerated = type(cls.__name__, (cls, _REPLACEMENTS[stock]), {"__reduce_ex__": reduce})
    _originals[accelerated] = cls
    return accelerated


def _blank_module(cls: Any) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return object.__new__(_accelerated_class(cls))

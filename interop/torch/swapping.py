"""`accelerate`: giving a model's modules jitgen's classes, and nothing else new."""

import functools
import warnings
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from jitgen.interop.torch import cells, conv, layers, tensors
from jitgen.interop.torch.packed import Accelerated, Model
from jitgen.runtime.ops.rnn.spec import MAX_LAYERS, MAX_WIDTH

_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.RNN: layers.RNN,
    nn.GRU: layers.GRU,
    nn.LSTM: layers.LSTM,
    nn.RNNCell: cells.RNNCell,
    nn.GRUCell: cells.GRUCell,
    nn.LSTMCell: cells.LSTMCell,
    nn.ConvTranspose1d: conv.ConvTranspose1d,
    nn.ConvTranspose2d: conv.ConvTranspose2d,
    nn.ConvTranspose3d: conv.ConvTranspose3d,
}


def accelerate(model: Model) -> Model:
    """Have jitgen run the recurrent and transposed convolution modules of `model`, and return it.

    Each module stays the same object, with its parameters, hooks and attributes. One warning names
    the modules of these kinds that were left alone, and says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    left = []
    for name, module in model.named_modules():
        stock = _stock_class(type(module))
        if stock is None or isinstance(module, Accelerated):
            continue
        if reason := _objection(module, stock):
            left.append(f"\n  {name or 'the model itself'} ({type(module).__name__}): {reason}")
        else:
            module.__class__ = _new_class(module)
    if left:
        warnings.warn(f"accelerate left these modules to PyTorch:{''.join(left)}", stacklevel=2)
    return model


def _stock_class(cls: type[nn.Module]) -> type[nn.Module] | None:
    return next((stock for stock in _REPLACEMENTS if issubclass(cls, stock)), None)


def _objection(module: nn.Module, stock: type[nn.Module]) -> str | None:
    if "forward" in vars(module) or type(module).forward is not stock.forward:
        return "it has its own forward"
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


def _new_class(module: nn.Module) -> type[nn.Module]:
    cls: Any = type(module)
    if not parametrize.is_parametrized(module):
        return _accelerated_class(cls)
    # PyTorch keeps the parametrizations in a class of their own, and goes back to its first base.
    return type(cls.__name__, (_accelerated_class(cls.__bases__[0]),), dict(vars(cls)))


@functools.cache
def _accelerated_class(cls: type[nn.Module]) -> type[nn.Module]:
    """For a user's subclass, a class that puts jitgen's between it and PyTorch's."""
    stock = _stock_class(cls)
    assert stock is not None
    if cls is stock:
        return _REPLACEMENTS[stock]

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank_module, (cls,), self.__getstate__()  # type: ignore[no-untyped-call]

    return type(cls.__name__, (cls, _REPLACEMENTS[stock]), {"__reduce_ex__": reduce})


def _blank_module(cls: Any) -> nn.Module:
    return object.__new__(_accelerated_class(cls))

"""Letting `torch.compile` into subclasses of torch.nn's RNN, GRU and LSTM.

Dynamo refuses all their instances, whatever `forward` does, unless `allow_rnn` is set. Setting it
for good would have Dynamo trace stock layers too, which fails for an LSTM. So it is set just while
Dynamo looks at one of jitgen's. Where that cannot be arranged, the graph breaks at such a layer, as
it does at a stock one.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

_BUILDER = "torch._dynamo.variables.builder"

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def admit(cls: type[nn.Module]) -> None:
    """Dynamo takes seconds to import, so this waits until something else imports it."""
    if builder := sys.modules.get(_BUILDER):
        _patch(cls, builder)
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, functools.partial(_patch, cls)))


def as_for_stock_layers(function: Callable[..., Any]) -> Any:
    """`function`, kept from Dynamo if that is tracing and would have refused a stock layer."""
    refuses = torch.compiler.is_dynamo_compiling() and not torch._dynamo.config.allow_rnn
    return torch.compiler.disable(function) if refuses else function  # type: ignore[no-untyped-call]


def _patch(cls: type[nn.Module], builder: Any) -> None:
    try:
        wrap_module, config = builder.VariableBuilder.wrap_module, builder.config
    except AttributeError:
        return

    @functools.wraps(wrap_module)
    def admitting(self: Any, value: nn.Module, *args: Any, **kwargs: Any) -> Any:
        admitted = isinstance(value, cls) and hasattr(config, "allow_rnn")
        with config.patch({"allow_rnn": True} if admitted else {}):
            return wrap_module(self, value, *args, **kwargs)

    builder.VariableBuilder.wrap_module = admitting


class _AfterImport:
    """A finder that finds nothing itself, and calls `action` on one module once it has loaded."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name: str | None = name
        self._action = action

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # leaving `sys.meta_path` would disturb the imports that are reading it
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]

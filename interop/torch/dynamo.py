"""Letting `torch.compile` into subclasses of torch.nn's RNN, GRU and LSTM."""

import functools
from typing import Any

from torch import nn
from torch._dynamo import config
from torch._dynamo.variables.builder import VariableBuilder


def admit(cls: type[nn.Module]) -> None:
    """Dynamo refuses all their instances, whatever `forward` does, unless `allow_rnn` is set.

    Setting it for good would have Dynamo trace stock layers too, which fails for an LSTM. So it is
    set just while Dynamo looks at an instance of `cls`.
    """
    builder: Any = VariableBuilder
    wrap_module = builder.wrap_module

    @functools.wraps(wrap_module)
    def admitting(self: Any, value: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with config.patch(allow_rnn=config.allow_rnn or isinstance(value, cls)):
            return wrap_module(self, value, *args, **kwargs)

    builder.wrap_module = admitting

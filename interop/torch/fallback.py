"""Choosing, for each call of a module, between jitgen's kernels and PyTorch's own `forward`."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _python_dispatch

from jitgen.interop.torch import errors, tensors


class Reason(NamedTuple):
    """Why PyTorch runs a call."""

    text: str
    loses_speed: bool = True  # if so it is a warning, and otherwise a log record


SLOWER = Reason("jitgen would be slower on a call this small")
FLOAT16_TRAINING = Reason("jitgen has no float16 gradients")
_META = Reason("it is on the meta device", loses_speed=False)
_ONNX = Reason("it is being exported to ONNX", loses_speed=False)
_WATCHED = Reason("a dispatch mode is watching its operators", loses_speed=False)
_TRANSFORMED = Reason("jitgen has no rules for torch.func's transforms")
_FORWARD_MODE = Reason("jitgen has no forward-mode gradients")

_logger = logging.getLogger("jitgen.interop.torch")
_reported: WeakKeyDictionary[object, set[Reason]] = WeakKeyDictionary()
# Why this process may not map code. Trying again would generate the kernels at every call.
_barred: list[Reason] = []


class Accelerated(nn.Module):
    """A module that jitgen runs when it can and should, and its stock class otherwise.

    A subclass comes before its stock class in the bases, passes `forward`'s arguments to
    `_dispatch`, and defines `_run_jitgen` and `_decline`. It needs no state of its own, so a stock
    module can take on its class.
    """

    def _run_jitgen(self, *arguments: Any) -> Any:
        """Raises `TypeError` or `ValueError`, before it has any effect, if it cannot."""
        raise NotImplementedError

    def _decline(self, eager: bool, input: Any, others: tuple[Any, ...]) -> Reason | None:
        """Why PyTorch should run a call on a suitable tensor, which may have any shape.

        Sizes count only in an `eager` call, since a recorded graph serves them all. This must not
        evaluate a parametrization, which may be slow or have state.
        """
        raise NotImplementedError

    def _shortcut(self, input: Any, others: tuple[Any, ...]) -> Any:
        """The results of a call so short that it cannot wait for the choice, or else None."""

    def _hand_over(self, operator: Callable[..., Any], *arguments: Any) -> Any:
        """For `_shortcut`: what the stock `forward` ends in. None if it refuses the arguments.

        Leaving out that method's Python pays for the time that choosing took.
        """
        try:
            result = operator(*arguments)
        except errors.STOCK_ERRORS:
            return None
        if SLOWER not in _reported.get(self, ()):
            self._report(SLOWER)
        return result

    def _run_stock(self, *arguments: Any) -> Any:
        return super().forward(*arguments)

    def _dispatch(self, input: Any, *others: Any) -> Any:
        if _barred:
            return self._run_declined(_barred[0], input, *others)
        try:
            if (result := self._shortcut(input, others)) is not None:
                return result
            if isinstance(input, fx.Proxy):
                return self._trace_symbolically(input, *others)
            if (reason := self._reason_for_stock(input, others)) is None:
                return self._run_jitgen(input, *others)
        except errors.InconsistentTensorsError:
            raise
        except PermissionError as error:
            reason = Reason(str(error))
            _barred.append(reason)
        except errors.REFUSALS as refusal:
            return self._run_refused(refusal, input, *others)
        return self._run_declined(reason, input, *others)

    def _reason_for_stock(self, input: Any, others: tuple[Any, ...]) -> Reason | None:
        x = input.data if isinstance(input, PackedSequence) else input
        if not isinstance(x, Tensor):
            return None
        if objection := tensors.objection(x):
            return _META if x.is_meta else Reason(f"its input {objection}")
        if tensors.is_eager():
            return self._decline(True, input, others)
        return context_reason() or self._decline(False, input, others)

    def _run_refused(self, refusal: Exception, *arguments: Any) -> Any:
        try:
            result = self._run_stock(*arguments)
        except errors.STOCK_ERRORS as error:
            raise errors.both(refusal, error, "PyTorch") from None
        self._report(Reason(str(refusal)))
        return result

    def _run_declined(self, reason: Reason, *arguments: Any) -> Any:
        try:
            result = self._run_stock(*arguments)
        except errors.STOCK_ERRORS as error:
            if type(error) not in errors.STOCK_ERRORS or torch.compiler.is_compiling() or _barred:
                raise  # such as running out of memory, which is no fault of the arguments
            try:  # jitgen takes a little more than PyTorch does, such as a sequence of no steps
                return self._run_jitgen(*arguments)
            except errors.REFUSALS as refusal:
                raise errors.both(refusal, error, "PyTorch") from None
        self._report(reason)
        return result

    def _report(self, reason: Reason) -> None:
        if not torch.compiler.is_compiling() and reason not in _reported.get(self, ()):
            _reported.setdefault(self, set()).add(reason)
            _say(f"PyTorch runs this {type(self).__name__}", reason)

    def _trace_symbolically(self, x: fx.Proxy, *others: Any) -> Any:
        """As one node, like a module of `torch.nn`, unless hooks would then run twice."""
        tracer: Any = x.tracer
        if tracer.root is self or self._forward_hooks or self._forward_pre_hooks:
            return self._run_stock(x, *others)
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (x, *others), {})

    def __prepare_scriptable__(self) -> nn.Module:
        from jitgen.interop.torch.swapping import stock_for_script  # it imports every subclass

        return stock_for_script(self)

    def _tensors(self, names: tuple[str, ...] | list[str]) -> list[Tensor]:
        """Parameters, or what a parametrization or a hook has put in their place."""
        own: dict[str, Any] = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in names]

    def _trains(self, *arguments: Any) -> bool:
        """Whether autograd would record a call with these tensors, or tuples of tensors."""
        if not torch.is_grad_enabled():
            return False
        if tensors.need_gradients(self._parameters.values()):
            return True
        pending = list(arguments)
        for value in pending:
            if isinstance(value, tuple | list):
                pending.extend(value)
            elif isinstance(value, Tensor) and value.requires_grad:
                return True
        return bool(self._modules) and tensors.need_gradients(self.parameters())  # parametrizations


def context_reason() -> Reason | None:
    """What is going on around a call that needs PyTorch's own operators."""
    if forward_ad._current_level >= 0:
        return _FORWARD_MODE
    if torch._C._are_functorch_transforms_active():
        return _TRANSFORMED
    if torch.compiler.is_dynamo_compiling():
        return None
    modes = torch._C._len_torch_dispatch_stack()
    if (modes or torch._C._get_tracing_state()) and torch.onnx.is_in_onnx_export():
        return _ONNX
    if modes and any(map(_counts_on_stock_operators, _dispatch_modes())):
        return _WATCHED
    return None


_dispatch_modes: Any = _python_dispatch._get_current_dispatch_mode_stack


def _counts_on_stock_operators(mode: Any) -> bool:
    """As `FlopCounterMode` does. The compiler's modes and checkpointing's take any operator."""
    return not (mode.is_infra_mode() or type(mode).__module__ == "torch.utils.checkpoint")


@functools.cache
def report_backward(cell_name: str, reason: Reason) -> None:
    _say(f"PyTorch runs the backward pass of this {cell_name}", reason)


def _say(what: str, reason: Reason) -> None:
    if reason.loses_speed:
        warnings.warn(f"{what}: {reason.text}", stacklevel=2)
    else:
        _logger.info("%s: %s", what, reason.text)

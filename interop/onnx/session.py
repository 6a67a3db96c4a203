"""`InferenceSession`: ONNX Runtime's, with some nodes handed to jitgen."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

import jitgen
from jitgen.interop.onnx import graph
from jitgen.interop.onnx.nodes import Operator, Unsupported
from jitgen.runtime.ops.ort import custom_op, replay

Model = str | os.PathLike[str] | bytes

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# Azure's provider is in the default list, and takes no node.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_options_lock = threading.RLock()


def _hosting(run: Callable[..., Any]) -> Callable[..., Any]:
    """Let Ctrl-C out of jitgen's nodes, and `use_isa` and `trace` into them."""

    @functools.wraps(run)
    def wrapper(self: "InferenceSession", *arguments: Any, **keywords: Any) -> Any:
        try:
            if not self._handovers or replay.allowed():
                return run(self, *arguments, **keywords)
            with replay.paused():
                return run(self, *arguments, **keywords)
        except Exception:
            custom_op.raise_escaped()
            raise

    return wrapper


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """An ONNX Runtime session whose recurrent, ConvTranspose and Reduce nodes run on jitgen.

    `take="auto"` takes the nodes that should repay the hand-over, and `"all"` every supported one.
    `jitgen_nodes` names those taken; `declined_nodes` says why each other such node was left.
    """

    def __init__(
        self,
        path_or_bytes: Model,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        take: str = "auto",
        **kwargs: Any,
    ) -> None:
        if not isinstance(take, str) or take not in ("auto", "all"):
            raise ValueError(f"take must be 'auto' or 'all'; got {take!r}")
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(
                f"path_or_bytes must be a path, or a model's bytes from SerializeToString(); "
                f"got {type(path_or_bytes).__name__}"
            )
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(
                f"sess_options must be onnxruntime.SessionOptions or None; got {sess_options!r}"
            )
        self._options = options = sess_options or onnxruntime.SessionOptions()
        self._data_folder: str | None = None
        self.declined_nodes: dict[str, str] = {}
        model = _parsed(path_or_bytes)
        taken = list(self._choose(model, take, _only_cpu(options, providers)))
        if taken and not _can_hand_over():
            self.declined_nodes |= {site.name: "not on this system" for site, _ in taken}
            taken = []
        self.jitgen_nodes = [site.name for site, _ in taken]

        threads = max(0, options.intra_op_num_threads) or jitgen.get_num_threads()
        self._handovers = [site.hand_over(operator, threads) for site, operator in taken]
        arguments = options, providers, provider_options
        if taken:
            if options.optimized_model_filepath:  # what is saved must load without jitgen
                onnxruntime.InferenceSession(path_or_bytes, *arguments, **kwargs)
            if not isinstance(path_or_bytes, bytes) and graph.has_external_data(model):
                self._data_folder = os.path.dirname(os.path.abspath(path_or_bytes))
            model.opset_import.add(domain=custom_op.DOMAIN, version=custom_op.DOMAIN_VERSION)
            path_or_bytes = model.SerializeToString()
        del model, taken
        with self._adapted_options():
            super().__init__(path_or_bytes, *arguments, **kwargs)

    run = _hosting(onnxruntime.InferenceSession.run)
    run_with_iobinding = _hosting(onnxruntime.InferenceSession.run_with_iobinding)
    run_with_ort_values = _hosting(onnxruntime.InferenceSession.run_with_ort_values)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As ONNX Runtime's. The nodes that jitgen took stay with it."""
        with self._adapted_options():
            super().set_providers(providers, provider_options)

    def _choose(
        self, model: onnx.ModelProto, take: str, only_cpu: bool
    ) -> Iterator[tuple[graph.Site, Operator]]:
        for site in graph.sites(model):
            try:
                operator = graph.OPERATORS[site.node.op_type](site.node)
            except Unsupported as reason:
                self.declined_nodes[site.name] = f"unsupported: {reason}"
                continue
            folded = all(value.constant for value in site.outputs.values())
            if take == "all" or (only_cpu and operator.worthwhile and not folded):
                yield site, operator
            else:
                why = "not worth the hand-over" if only_cpu else "another provider may run it"
                self.declined_nodes[site.name] = why

    @contextmanager
    def _adapted_options(self) -> Iterator[None]:
        """`SessionOptions` cannot be copied, so the caller's are changed and then put back."""
        options = self._options
        with ExitStack() as undo:
            if self._handovers:
                undo.enter_context(_options_lock)
                custom_op.register(options)
                undo.callback(
                    setattr, options, "optimized_model_filepath", options.optimized_model_filepath
                )
                options.optimized_model_filepath = ""
            if self._data_folder and not _config_entry(options, _DATA_FOLDER):
                options.add_session_config_entry(_DATA_FOLDER, self._data_folder)
                undo.callback(options.add_session_config_entry, _DATA_FOLDER, "")
            yield


def _parsed(source: Model) -> onnx.ModelProto:
    """Empty if this is not an ONNX file: ONNX Runtime will read its own format, or explain."""
    try:
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        return onnx.load_model(source, "protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return onnx.ModelProto()


def _only_cpu(options: Any, providers: Sequence[Any] | None) -> bool:
    if not providers:
        return not (hasattr(options, "has_providers") and options.has_providers())
    available = onnxruntime.get_available_providers()
    names = [each[0] if isinstance(each, tuple) else each for each in providers]
    return all(name in _CPU_PROVIDERS for name in names if name in available)


def _can_hand_over() -> bool:
    try:
        custom_op.library_path()
    except OSError as error:
        message = f"every node stays with ONNX Runtime, as it cannot call jitgen here: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return False
    return True


def _config_entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""

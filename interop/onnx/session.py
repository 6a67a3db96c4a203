"""`InferenceSession`: ONNX Runtime's, with some nodes handed to jitgen."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

import jitgen
from jitgen.interop.onnx.model_file import ModelFile
from jitgen.interop.onnx.selection import NodeSelection
from jitgen.interop.onnx.staging import StagedModel, staged
from jitgen.runtime.ops.ort import custom_op, memory, node_launch, traces

Model = str | os.PathLike[str] | bytes

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# Azure's provider is in the default list, and takes no node.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_options_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _hosting(run: Callable[..., Any]) -> Callable[..., Any]:
    """Let Ctrl-C out of jitgen's nodes, and `use_isa` and `trace` into them."""

    @functools.wraps(run)
    def wrapper(self: "InferenceSession", *arguments: Any, **keywords: Any) -> Any:
        try:
            if not self.jitgen_nodes or traces.allowed():
                return run(self, *arguments, **keywords)
            with node_launch.paused():
                return run(self, *arguments, **keywords)
        except Exception:
            custom_op.raise_escaped()
            raise

    return wrapper


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """An ONNX Runtime session whose convolutions, their neighbours and RNNs run on jitgen.

    `take="auto"` takes the nodes that should repay the hand-over, and `"all"` every supported one.
    `jitgen_nodes` names those taken; `declined_nodes` says why a related node was left.
    """

    # The base class's record of what it loads
    _model_path: str | None
    _model_bytes: Any
    _sess_options: Any

    def __init__(
        self,
        path_or_bytes: Model,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        take: str = "auto",
        precision: str = "highest",
        **kwargs: Any,
    ) -> None:
        if not isinstance(take, str) or take not in ("auto", "all"):
            raise ValueError(f"take must be 'auto' or 'all'; got {take!r}")
        if not isinstance(precision, str) or precision not in ("highest", "high"):
            raise ValueError(f"precision must be 'highest' or 'high'; got {precision!r}")
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(
                f"path_or_bytes must be a path, or a model's bytes from SerializeToString(); "
                f"got {type(path_or_bytes).__name__}"
            )
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(
                f"sess_options must be onnxruntime.SessionOptions or None; got {sess_options!r}"
            )
        self.jitgen_nodes: list[str] = []
        self.declined_nodes: dict[str, str] = {}
        self._take, self._precision = take, precision
        self._holds_data_folder = False  # in its copy of the options
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    run = _hosting(onnxruntime.InferenceSession.run)
    run_with_iobinding = _hosting(onnxruntime.InferenceSession.run_with_iobinding)
    run_with_ort_values = _hosting(onnxruntime.InferenceSession.run_with_ort_values)

    def get_session_options(self) -> Any:
        """As ONNX Runtime's. They may be used for another model."""
        options = super().get_session_options()
        if self._holds_data_folder:  # cleared only now, since ONNX Runtime logs that it was
            options.add_session_config_entry(_DATA_FOLDER, "")
            self._holds_data_folder = False
        return options

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        """The base class loads the model through this, at first and in `set_providers`."""
        arguments = providers, provider_options
        load = functools.partial(super()._create_inference_session, *arguments, disabled_optimizers)
        source = self._model_path or self._model_bytes
        options = self._sess_options or onnxruntime.SessionOptions()
        self._holds_data_folder = False
        with _lock_of(options):
            with ModelFile(source) as file:
                only_cpu = _only_cpu(options, providers)
                selection = NodeSelection(
                    file.model, self._take, self._precision, options, only_cpu
                )
                obstacle = selection.taken and self._hand_over(file, selection, options, load)
            if obstacle:
                selection.decline_all(obstacle)
            if not selection.taken:
                load()
            elif options.optimized_model_filepath:  # what is saved must load without jitgen
                onnxruntime.InferenceSession(
                    source, options, *arguments, disabled_optimizers=disabled_optimizers
                )
        self.jitgen_nodes, self.declined_nodes = selection.taken, selection.declined
        # For `jitgen bench model`: each custom operator's nodes, and why any listed node was left.
        self._regions = {each.name: each.members for each in selection.handovers}
        self._reasons = selection.reasons
        if obstacle:
            message = f"every node stays with ONNX Runtime: {obstacle}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _hand_over(
        self, file: ModelFile, selection: NodeSelection, options: Any, load: Callable[[], None]
    ) -> str | None:
        """Load the model with jitgen's nodes in it, or say why that cannot be done."""
        try:
            custom_op.check_available()
        except OSError as error:
            return f"jitgen cannot be called here: {error}"
        custom_op.register(options)
        threads = max(0, options.intra_op_num_threads) or jitgen.get_num_threads()
        nodes, packed_weights = selection.rewrite(threads)
        try:
            with staged(file, packed_weights, _config_entry(options, _DATA_FOLDER)) as model:
                self._load_instead(model, options, load)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            custom_op.raise_escaped()
            return f"the model does not load with jitgen's nodes: {error}"
        memory.trim_heap()
        # The nodes live as long as the native session, which a run or an I/O binding may hold.
        weakref.finalize(self._sess, nodes.clear).atexit = False
        return None

    def _load_instead(self, model: StagedModel, options: Any, load: Callable[[], None]) -> None:
        """`SessionOptions` cannot be copied, so the caller's are changed and then put back."""
        given, saved_to = self._sess_options, options.optimized_model_filepath
        source = self._model_path, self._model_bytes
        try:
            self._model_path, self._model_bytes = model.path, model.content
            self._sess_options, options.optimized_model_filepath = options, ""
            if model.data_folder:
                options.add_session_config_entry(_DATA_FOLDER, model.data_folder)
            load()
        except BaseException:
            self._sess_options = given
            raise
        finally:
            self._model_path, self._model_bytes = source
            options.optimized_model_filepath = saved_to
            if model.data_folder and given:
                options.add_session_config_entry(_DATA_FOLDER, "")
        self._sess_options.optimized_model_filepath = saved_to  # now the session's own copy
        self._holds_data_folder = bool(model.data_folder)


def _lock_of(options: Any) -> Any:
    """Sessions that share their options load in turn."""
    return _options_locks.setdefault(options, threading.RLock())


def _only_cpu(options: Any, providers: Sequence[Any] | None) -> bool:
    if not providers:
        return not (hasattr(options, "has_providers") and options.has_providers())
    available = onnxruntime.get_available_providers()
    names = [each[0] if isinstance(each, tuple) else each for each in providers]
    return all(name in _CPU_PROVIDERS for name in names if name in available)


def _config_entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""

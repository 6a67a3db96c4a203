"""`InferenceSession`: ONNX Runtime's, with some nodes handed to jitgen."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnxruntime

import jitgen
from jitgen.interop.onnx.model_file import ModelFile
from jitgen.interop.onnx.selection import NodeSelection
from jitgen.interop.onnx.staging import StagedModel, staged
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
            if not self.jitgen_nodes or replay.allowed():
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

    # The base class's record of what it loads
    _model_path: str | None
    _model_bytes: Any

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
        self.jitgen_nodes: list[str] = []
        self.declined_nodes: dict[str, str] = {}
        self._take = take
        options = sess_options or onnxruntime.SessionOptions()
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)

    run = _hosting(onnxruntime.InferenceSession.run)
    run_with_iobinding = _hosting(onnxruntime.InferenceSession.run_with_iobinding)
    run_with_ort_values = _hosting(onnxruntime.InferenceSession.run_with_ort_values)

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        """The base class loads the model through this, at first and in `set_providers`."""
        load = functools.partial(
            super()._create_inference_session, providers, provider_options, disabled_optimizers
        )
        source, options = self._model_path or self._model_bytes, self._sess_options
        with ModelFile(source) as file:
            selection = NodeSelection(
                file.model, self._take, options, _only_cpu(options, providers)
            )
            obstacle = self._hand_over(file, selection, load) if selection.taken else None
        if obstacle:
            selection.decline_all(obstacle)
        self.jitgen_nodes, self.declined_nodes = list(selection.taken), selection.declined
        if not selection.taken:
            load()
        elif options.optimized_model_filepath:  # what is saved must load without jitgen
            onnxruntime.InferenceSession(
                source,
                options,
                providers,
                provider_options,
                disabled_optimizers=disabled_optimizers,
            )
        if obstacle:
            message = f"every node stays with ONNX Runtime: {obstacle}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _hand_over(
        self, file: ModelFile, selection: NodeSelection, load: Callable[[], None]
    ) -> str | None:
        """Load the model with jitgen's nodes in it, or say why that cannot be done."""
        options = self._sess_options
        try:
            custom_op.check_available()
        except OSError as error:
            return f"jitgen cannot be called here: {error}"
        nodes = selection.rewrite(max(0, options.intra_op_num_threads) or jitgen.get_num_threads())
        try:
            with staged(file) as model, self._loading(model):
                load()
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            custom_op.raise_escaped()
            return f"the model does not load with jitgen's nodes: {error}"
        # The nodes live as long as the native session, which a run or an I/O binding may hold.
        weakref.finalize(self._sess, nodes.clear).atexit = False
        return None

    @contextmanager
    def _loading(self, model: StagedModel) -> Iterator[None]:
        """Point the base class and the caller's options, which cannot be copied, at `model`."""
        options, source = self._sess_options, (self._model_path, self._model_bytes)
        with _options_lock, ExitStack() as undo:
            custom_op.register(options)
            saved_to, folder = (
                options.optimized_model_filepath,
                _config_entry(options, _DATA_FOLDER),
            )

            @undo.callback
            def restore() -> None:
                self._model_path, self._model_bytes = source
                for each in options, self.get_session_options():  # the session has its own copy
                    each.optimized_model_filepath = saved_to
                    if model.data_folder:
                        each.add_session_config_entry(_DATA_FOLDER, folder)

            self._model_path, self._model_bytes = model.path, model.content
            options.optimized_model_filepath = ""
            if model.data_folder:
                options.add_session_config_entry(_DATA_FOLDER, model.data_folder)
            yield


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

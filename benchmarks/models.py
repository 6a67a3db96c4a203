"""A user's ONNX model as a case: its inputs, and the outputs to check against."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from jitgen.benchmarks.cases import Array, Arrays, Model
from jitgen.benchmarks.oracles import relative_error


def model_case(
    path: Path, inputs: Path | None, dims: Mapping[str, int], precision: str = "highest"
) -> Model:
    """Take inputs from the `.npz` file, and make the rest from their declared shapes.

    A dynamic dimension has its size in `dims`, or in a given input, or else is 1. One without a
    name goes by `INPUT:AXIS`.
    """
    declared = {node.name: node for node in _session(path).get_inputs()}
    axes = {
        name: [f"{name}:{axis}" if dim is None else dim for axis, dim in enumerate(node.shape)]
        for name, node in declared.items()
    }
    dynamic = sorted({dim for shape in axes.values() for dim in shape if isinstance(dim, str)})
    for name in dims:
        if name not in dynamic:
            valid = ", ".join(dynamic) or "it has none"
            raise ValueError(f"--dim must name a dynamic dimension ({valid}); got {name!r}")

    given = {} if inputs is None else _load_arrays(inputs)
    sizes: dict[str, int] = {}
    for name, array in given.items():
        if name not in declared:
            raise ValueError(f"--inputs must hold only {', '.join(declared)}; got {name!r}")
        sizes.update(zip(axes[name], array.shape, strict=False))
    sizes.update(dims)

    rng = np.random.default_rng(0)
    feeds = {}
    for name, node in declared.items():
        dtype = _dtype_of(node)
        shape = [sizes.get(dim, 1) if isinstance(dim, str) else dim for dim in axes[name]]
        # 1 is the likeliest integer to be a valid index and a valid length.
        made = rng.uniform(-1, 1, shape) if dtype.kind == "f" else np.ones(shape)
        feeds[name] = np.asarray(given.get(name, made), dtype, order="C")
    return Model(path.stem, path.resolve(), feeds, precision)


def repeatable_outputs(case: Model) -> Arrays:
    """ONNX Runtime's numeric outputs, less those that are random or that hang on a rounding."""
    session, feeds = _session(case.path), case.inputs()
    nudged = {name: _with_last_bit_changed(array) for name, array in feeds.items()}
    try:
        first, second = session.run(None, feeds), session.run(None, nudged)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ValueError(
            f"{case.path.name} does not run on {case.describe()}; "
            f"give inputs with --inputs or sizes with --dim ({_one_line(error)})"
        ) from error
    return {
        node.name: one.astype(np.float64)
        for node, one, other in zip(session.get_outputs(), first, second, strict=True)
        if isinstance(one, np.ndarray)
        and one.dtype.kind in "biuf"
        and relative_error({"": other}, {"": one.astype(np.float64)}) <= case.tolerance
    }


def _with_last_bit_changed(array: Array) -> Array:
    """Whole numbers stay, since they may be counts or scales of a shape."""
    if array.dtype.kind != "f":
        return array
    return np.where(array == np.rint(array), array, np.nextafter(array, 0))


def _session(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is not a file; give the path of an ONNX model")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors come back as exceptions.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"{path} is not a model that loads ({_one_line(error)})") from error


def _load_arrays(path: Path) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"--inputs must be a file written by numpy.savez; got {path}")
    with np.load(path) as archive:
        return dict(archive)


def _dtype_of(node: Any) -> np.dtype[Any]:
    element = node.type.removeprefix("tensor(").removesuffix(")").upper()
    if element == "STRING" or element not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        raise ValueError(f"input {node.name!r} must be a numeric tensor; got {node.type}")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element)))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())

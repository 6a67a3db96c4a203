"""ONNX models on ONNX Runtime, with jitgen's kernels for the nodes that it has."""

from jitgen.interop.onnx.session import InferenceSession

__all__ = ["InferenceSession"]

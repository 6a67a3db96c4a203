"""The ONNX operators that a region may hold, written with a `Program`'s values."""

"""Running inside an ONNX Runtime session, as a custom operator."""

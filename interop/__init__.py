"""Adapters for PyTorch, ONNX and Dask, each an optional extra."""

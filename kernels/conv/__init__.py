"""Kernels for transposed convolution, which is also a convolution's input gradient."""

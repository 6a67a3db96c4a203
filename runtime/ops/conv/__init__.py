"""Transposed convolution and convolution backward-data on NumPy arrays."""

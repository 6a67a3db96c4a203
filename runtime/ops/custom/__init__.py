"""Kernels that users write: one vector body, or a whole function."""

"""From a graph of array operations to runs of loop nests. It calls no Python between kernels."""

"""Planning a network of convolutions, element-wise operations and reductions as one call."""

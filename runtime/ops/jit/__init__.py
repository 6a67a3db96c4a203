"""`jit`: NumPy's meaning, from a user's function to a graph of tensors."""

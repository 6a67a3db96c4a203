"""The reduction kernel: tiles of outputs are accumulated on the stack, finished and stored."""

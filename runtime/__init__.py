"""What runs generated code: the machine, and the NumPy operators on top of it."""

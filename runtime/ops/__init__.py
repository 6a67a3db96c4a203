"""The NumPy operators, which validate, plan and call."""

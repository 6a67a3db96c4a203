"""From instructions to bytes: operands, registers, calling conventions, encoding and listings."""

"""Kernel generators: a frozen config and an ISA level in, machine code out."""

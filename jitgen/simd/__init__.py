"""Vector values that are written once for every ISA level, element type and tail."""

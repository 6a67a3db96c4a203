"""Loops that map and reduce arrays of any shape."""

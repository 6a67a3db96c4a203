"""The loop nest: one kernel that maps and reduces any number of strided arrays."""

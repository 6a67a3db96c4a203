"""The test suite, and what its tests share."""

"""Mathematical functions on vector lanes."""

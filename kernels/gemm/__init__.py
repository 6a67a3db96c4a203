"""Matrix products: the register tile, whole products on it, and packing."""

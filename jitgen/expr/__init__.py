"""Element-wise arithmetic as a graph that can be shared, differentiated and lowered."""

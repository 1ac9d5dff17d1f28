"""Layers, the tensors that wire them together, and the graph that results."""

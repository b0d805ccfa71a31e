"""Per-edge tensors that stay expressions, and the lowering of their reductions to our ops."""

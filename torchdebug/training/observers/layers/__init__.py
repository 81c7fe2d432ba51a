"""Layer health: each layer's output, gradient and update, on a few sampled steps."""

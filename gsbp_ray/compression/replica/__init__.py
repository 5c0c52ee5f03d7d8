"""One replica's own tensors: its weights, gradients and buffers, and what scripts do to them."""

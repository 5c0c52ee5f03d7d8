"""The user's parameters, gradients, buffers and optimizers, as methods see them."""

"""The codec and training on a GPU, with only torch and Triton."""

"""How tensors travel between workers: channels, links for rounds, and who takes part."""

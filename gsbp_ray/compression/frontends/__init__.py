"""What scripts and trainers call: the optimizer, the DDP hook, and what adapters share."""

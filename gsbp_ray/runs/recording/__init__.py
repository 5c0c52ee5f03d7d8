"""How a run's figures and logs reach its folder and its trackers."""

"""The files of runs and hubs."""

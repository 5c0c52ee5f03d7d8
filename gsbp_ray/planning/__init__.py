"""`gsbp plan`: what a run will need, by arithmetic alone. Nothing here imports torch or Ray."""

"""Compresses a script that calls nothing of ours, from hooks on the libraries that it imports."""

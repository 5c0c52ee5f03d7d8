"""The hub, which holds a run and reduces its sites' rounds."""

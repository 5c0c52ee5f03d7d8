"""Quality against wall time, for every method that people choose on a slow link."""

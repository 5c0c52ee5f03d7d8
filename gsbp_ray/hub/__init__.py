"""Where sites meet. It is the only thing that listens."""

"""What keeps replicas in step, and decides when they exchange."""

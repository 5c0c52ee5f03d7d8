"""The exchange between the replicas of one process group."""

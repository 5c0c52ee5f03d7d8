"""How the replicas' rounds meet: over collective calls, or at a hub."""

"""A site: one replica, which exchanges with the others through a hub."""

"""A launch's driver, which runs its attempts through Ray Train."""

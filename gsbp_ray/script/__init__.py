"""What runs inside a user's script and concerns its job. It needs only the standard library."""

"""The embedded Ray head."""

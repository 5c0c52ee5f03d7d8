"""Saved, portable and resized states, and the upgrades of earlier formats."""

"""The exchange between sites that meet at a hub."""

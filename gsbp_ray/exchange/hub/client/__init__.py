"""A site's side of the exchange through a hub."""

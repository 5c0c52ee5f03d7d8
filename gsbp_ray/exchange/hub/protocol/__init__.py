"""What sites and a hub say to each other, and how. Nothing here imports torch."""

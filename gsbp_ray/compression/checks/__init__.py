"""Agreement between the ranks, and mistakes in scripts."""

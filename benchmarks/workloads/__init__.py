"""What is trained and timed: each model with its data, its optimizer and its score."""

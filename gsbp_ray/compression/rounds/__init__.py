"""What a round is, when one starts, and what an exchange of rounds offers."""

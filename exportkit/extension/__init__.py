"""What a backend and an adapter are, and how installed ones are found."""

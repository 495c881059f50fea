"""The user's arguments, turned into a view of the model and its bound methods."""

"""Plumbing that knows nothing of models: the console, patches, source lines and paths."""

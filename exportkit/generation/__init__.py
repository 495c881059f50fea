"""The export of a `generate` method: one step with its cache, checked by generating."""

"""A model's calls: examples, nested arguments, signatures and free dims."""

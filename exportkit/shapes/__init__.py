"""Conditions on input sizes, and the search for sizes that meet them."""

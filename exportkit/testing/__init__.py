"""Tests for your own pytest suite: that a model exports, and that a backend keeps the rules."""

from exportkit.testing.conformance import check_backend
from exportkit.testing.regression import assert_exports

__all__ = ["assert_exports", "check_backend"]

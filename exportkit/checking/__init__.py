"""Probes, the comparator and the accuracy policy."""

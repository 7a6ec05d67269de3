"""Collects the keys that a pipeline delivers."""

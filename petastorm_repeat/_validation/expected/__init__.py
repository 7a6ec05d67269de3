"""Finds the keys that a pipeline should deliver."""

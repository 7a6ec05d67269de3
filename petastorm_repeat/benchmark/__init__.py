"""Measures how fast a dataset of yours is read."""

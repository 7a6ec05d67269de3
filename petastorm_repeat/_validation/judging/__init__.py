"""Compares the delivered keys with the expected ones."""

"""Epochs and batches of any Python sequence, with NumPy alone."""

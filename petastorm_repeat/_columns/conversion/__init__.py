"""Columns as rows, batches and frames, and back."""

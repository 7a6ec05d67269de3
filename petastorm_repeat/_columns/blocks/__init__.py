"""Rows held as columns, and how they are cut, joined and moved."""
